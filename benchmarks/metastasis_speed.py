"""From a slide file to its heatmap: dense, patch by patch, and with the paper's network. Peak memory, on Linux."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks import _metastasis_peer
from benchmarks._harness import print_table, time_interleaved
from benchmarks._metastasis_data import BUNDLE, write_large_slide, write_round_node
from benchmarks.stain_slide import get_peak_memory_mb
from monai_ext.bundle import infer_bundle, load_network
from monai_ext.data.writers.slide_heatmaps import read_heatmap_summary
from monai_ext.inferers import SlideHeatmapInferer
from monai_ext.networks import (
    InceptionPatchNet,
    OrientedPatchNet,
    PatchClassifier,
    PatchDescription,
)


class PatchByPatch(PatchClassifier):
    """Evaluates `network` on batches of patches, with the dense pass's grid, reading and background skipping."""

    def __init__(self, network: PatchClassifier) -> None:
        super().__init__(network.patch_size, network.stride)
        self.network = network

    def describe(self, patches: torch.Tensor) -> PatchDescription:
        return self.network.describe(patches)


def measure_speed(directory: Path, repeats: int, is_short: bool) -> None:
    large = write_large_slide(directory / "large.tif", (16384, 32768), (8192, 8192))
    small = write_large_slide(directory / "small.tif", (4096, 4096), (1280, 1280))  # for the slow paths
    default = load_network(BUNDLE)
    outputs = (directory / str(number) for number in count())
    areas, maps = {}, {}

    def compute_heatmap(name: str, slide: Path, network: PatchClassifier, mpp: float = 0.97) -> None:
        result = SlideHeatmapInferer(mpp)(slide, network)
        areas[name], maps[name] = result.tissue.sum() * result.cell_um.prod() / 1e6, result.tumor

    def run_inference(name: str, slide: Path) -> None:
        infer_bundle(BUNDLE, [slide], output := next(outputs), {"use_crf": True})
        areas[name] = read_heatmap_summary(output / f"{slide.stem}_heatmap.tif")["tissue_mm2"]

    without_cucim = patch("monai_ext.data.readers.slides.lookup.can_import_cucim", lambda: False)
    # OpenSlide is the slowest backend.
    by_openslide = patch("monai_ext.data.readers.slides.lookup._select_backend", lambda _: "openslide")
    paths: dict[str, tuple] = {
        "paper": (compute_heatmap, small, InceptionPatchNet(), 0.49),
        "infer with the CRF, plain install": (without_cucim(run_inference), large),
    }
    if not is_short:
        paths |= {
            "infer with the CRF, OpenSlide": (by_openslide(run_inference), large),
            "infer with the CRF, OpenSlide, a round node": (
                by_openslide(run_inference),
                write_round_node(directory / "node.tif"),
            ),
            "heatmap": (compute_heatmap, large, default),
            "heatmap, OpenSlide": (by_openslide(compute_heatmap), large, default),
            "heatmap, small slide": (compute_heatmap, small, default),
            "patch by patch": (compute_heatmap, small, PatchByPatch(default)),
            "compact": (compute_heatmap, large, OrientedPatchNet()),
        }
    jobs = {name: partial(job, name, *arguments) for name, (job, *arguments) in paths.items()}
    per_mm2 = {name: seconds / areas[name] for name, seconds in time_interleaved(jobs, repeats).items()}
    print_table(
        [
            {"path": name, "s per mm² of tissue": seconds, "times faster than paper": per_mm2["paper"] / seconds}
            for name, seconds in per_mm2.items()
        ]
    )
    if not is_short:
        difference = maps["heatmap, small slide"] - maps["patch by patch"]
        print(f"Largest difference from patch by patch: {abs(difference).max():.1e}")


def compare_with_tiatoolbox(directory: Path, repeats: int) -> None:
    """Time a 40x slide with 4 mm² of tissue. The peer's default stride gives 36 times fewer cells than ours."""
    slide = write_large_slide(directory / "slide.tif", (12288, 12288), (8192, 8192))
    network, outputs = load_network(BUNDLE), (directory / str(number) for number in count())
    heatmap = SlideHeatmapInferer(0.97)(slide, network)
    area = heatmap.tissue.sum() * heatmap.cell_um.prod() / 1e6
    command = [os.environ["MONAI_EXT_PEERS"], _metastasis_peer.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def run_peer(stride: int) -> None:
            print(json.dumps([str(slide), stride]), file=peer.stdin, flush=True)
            if not peer.stdout.readline():
                sys.exit("TIAToolbox failed")

        jobs = {
            "heatmap, stride 16": partial(SlideHeatmapInferer(0.97), slide, network),
            "infer, stride 16": lambda: infer_bundle(BUNDLE, [slide], next(outputs)),
            **{f"TIAToolbox, stride {stride}": partial(run_peer, stride) for stride in (96, 48)},
        }
        seconds = time_interleaved(jobs, repeats)
    baseline = seconds["TIAToolbox, stride 96"]
    print_table(
        [{"path": name, "s per mm²": value / area, "peer / this": baseline / value} for name, value in seconds.items()]
    )


def measure_memory(slide: Path) -> dict[str, object]:
    before, start = get_peak_memory_mb(), time.perf_counter()
    infer_bundle(BUNDLE, [slide], slide.parent / "out", {"use_crf": True})
    area = read_heatmap_summary(slide.parent / "out" / f"{slide.stem}_heatmap.tif")["tissue_mm2"]
    return {
        "mm² of tissue": area,
        "seconds": time.perf_counter() - start,
        "MB after imports": before,
        "peak MB": get_peak_memory_mb(),
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks metastasis_speed", description=__doc__)
    parser.add_argument("task", choices=["speed", "short", "peer", "memory"], nargs="?", default="speed")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--mpp", type=float, default=0.243, help="of the 100,000 x 50,000 px slide")
    parser.add_argument("--tissue", type=int, default=32768, help="the side of its tissue, in px")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.task == "peer":
            return compare_with_tiatoolbox(Path(temporary_directory), options.repeats)
        if options.task != "memory":
            return measure_speed(Path(temporary_directory), options.repeats, options.task == "short")
        slide = write_large_slide(
            Path(temporary_directory, "slide.tif"), (50_000, 100_000), (options.tissue,) * 2, options.mpp
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            print_table([fresh_process.submit(measure_memory, slide).result()])
