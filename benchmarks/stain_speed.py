"""Speed of stain normalization compared with the peers: uint8 input and output, including the per-tile fit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from monai.data import DataLoader, Dataset
from monai.transforms import ForegroundMask
from PIL import Image

from benchmarks import _stain_peers
from benchmarks._harness import get_data_directory, print_table, time_interleaved
from monai_ext import transforms
from monai_ext.data import open_slide, read_picture
from monai_ext.inferers import make_normalizer
from monai_ext.inferers.stain.files import METHODS
from monai_ext.ops import tissue_mask

CLASSICAL = ("macenko", "reinhard", "vahadane")
PARTS = ("array", "loader", "command", "dcgmm", "tissue")
# The fastest peer of the "array" part is the baseline of the slower parts.
FASTEST_PEERS = {"macenko": "torchstain", "reinhard": "tiatoolbox", "vahadane": "tiatoolbox"}
SLOW_PEERS = {("torch-staintools", "vahadane")}  # several seconds per tile on a CPU
Row = dict[str, object]


class StainBenchmark:
    """Tiles of four Camelyon17 centers on disk, and a subprocess that runs the peers in their environment."""

    def __init__(self, temporary_dir: Path, peers_python: str, repeats: int, all_peers: bool, file_count: int) -> None:
        self.temporary_dir, self.repeats, self.all_peers, self.file_count = (
            temporary_dir,
            repeats,
            all_peers,
            file_count,
        )
        self.source_dir = get_data_directory() / "pathology" / "camelyon-centres"
        self.reference = str(self.source_dir / "Uni_1.png")
        self.peer_command = [peers_python, _stain_peers.__file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.peers = subprocess.Popen([*self.peer_command, "serve", self.reference], **pipes)

    def write_tiles(self, width: int, height: int, count: int) -> Path:
        directory = self.temporary_dir / f"{width}x{height}x{count}"
        if not directory.exists():
            directory.mkdir()
            regions = [Image.open(path) for path in sorted(self.source_dir.glob("centre_*"))]
            for index in range(count):
                start = index * (2048 - max(width, height)) // count
                tile = regions[index % len(regions)].crop((start, start, start + width, start + height))
                tile.save(directory / f"{index:03}.png", compress_level=1)
        return directory

    def run_peer(self, library: str, method: str, directory: Path, loader_copies: int = 0) -> None:
        print(json.dumps([library, method, str(directory), loader_copies]), file=self.peers.stdin, flush=True)
        if not self.peers.stdout.readline():
            sys.exit(f"{library} failed on {method}")

    def compare_jobs(self, label: Row, jobs: dict[str, Callable[[], object]], tile_count: int, repeats: int = 0) -> Row:
        ms = {
            name: seconds * 1000 / tile_count
            for name, seconds in time_interleaved(jobs, repeats or self.repeats).items()
        }
        best = min(time for name, time in ms.items() if name != "ours")
        return {**label, "best peer / ours": best / ms["ours"], **{f"{name}, ms": time for name, time in ms.items()}}

    def create_array_job(self, method: str, directory: Path) -> Callable[[], object]:
        normalizer = make_normalizer(method, self.reference)
        tiles = [read_picture(path) for path in sorted(directory.iterdir())]
        return lambda: [normalizer(tile) for tile in tiles]

    def time_array(self, method: str) -> Iterator[Row]:
        for side, count in ((256, 16), (1024, 4)):
            directory = self.write_tiles(side, side, count)
            libraries = [library for library, methods in _stain_peers.METHODS.items() if method in methods]
            jobs = {
                library: partial(self.run_peer, library, method, directory)
                for library in libraries
                if self.all_peers or (library, method) not in SLOW_PEERS
            }
            label: Row = {"method": method, "through": "array", "px": side}
            yield self.compare_jobs(label, {"ours": self.create_array_job(method, directory), **jobs}, count)

    def time_loader(self, method: str) -> Iterator[Row]:
        transform = getattr(transforms, METHODS[method] + "d")("image", self.reference)
        for side, count, copies in ((256, 16, 8), (1024, 4, 4)):
            directory = self.write_tiles(side, side, count)
            items = [{"image": read_picture(path)} for path in sorted(directory.iterdir())] * copies
            loader = DataLoader(Dataset(items, transform), batch_size=count, **_stain_peers.LOADER_OPTIONS)
            jobs = {
                "ours": lambda loader=loader: sum(1 for _ in loader),
                FASTEST_PEERS[method]: partial(self.run_peer, FASTEST_PEERS[method], method, directory, copies),
            }
            yield self.compare_jobs({"method": method, "through": "DataLoader", "px": side}, jobs, len(items))

    def time_command(self, method: str) -> Iterator[Row]:
        def run_command(*command: object) -> None:
            with tempfile.TemporaryDirectory() as output:
                subprocess.run([*map(str, command), output], check=True, capture_output=True)

        count = self.file_count
        directory, program = self.write_tiles(1024, 1024, count), Path(sys.executable).with_name("monai-ext")
        jobs = {
            "ours": partial(
                run_command, program, "normalize", directory, "--method", method, "--reference", self.reference, "-o"
            ),
            FASTEST_PEERS[method]: partial(
                run_command, *self.peer_command, "files", self.reference, FASTEST_PEERS[method], method, directory
            ),
        }
        yield self.compare_jobs(
            {"method": method, "through": f"command, {count} PNGs", "px": 1024}, jobs, count, repeats=1
        )

    def time_dcgmm(self) -> Row:
        directory = self.write_tiles(1388, 1040, 4)
        jobs = {
            "ours": self.create_array_job("dcgmm", directory),
            "torchstain": partial(self.run_peer, "torchstain", "macenko", directory),
        }
        return self.compare_jobs({"method": "dcgmm, beside macenko", "through": "array", "px": "1388 x 1040"}, jobs, 4)

    def time_tissue(self) -> Row:
        (directory := self.temporary_dir / "overview").mkdir()
        with open_slide(get_data_directory() / "pathology/slides/cmu-1-small-region.svs") as slide:
            overview = np.ascontiguousarray(slide.overview()[0])
        Image.fromarray(np.moveaxis(overview, 0, -1)).save(directory / "overview.png")
        jobs = {
            "ours": partial(tissue_mask, overview),
            "MONAI": partial(ForegroundMask(), overview),
            "tiatoolbox": partial(self.run_peer, "tiatoolbox", "OtsuTissueMasker", directory),
        }
        return self.compare_jobs({"method": "tissue mask", "through": "array", "px": "1110 x 1484"}, jobs, 1)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks stain_speed", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--methods", nargs="+", choices=CLASSICAL, default=CLASSICAL)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--files", type=int, default=32, help="number of input files for the command")
    parser.add_argument(
        "--all-peers", action="store_true", help="also the Vahadane of torch-staintools, which takes minutes"
    )
    options = parser.parse_args(arguments)
    if not os.environ.get("MONAI_EXT_PEERS"):
        sys.exit("Set MONAI_EXT_PEERS to the python of an environment that has benchmarks/requirements.txt.")
    with tempfile.TemporaryDirectory() as temporary_dir:
        benchmark = StainBenchmark(
            Path(temporary_dir), os.environ["MONAI_EXT_PEERS"], options.repeats, options.all_peers, options.files
        )
        with benchmark.peers:
            standalone_parts = [part for part in options.parts if part in ("dcgmm", "tissue")]
            parts = [getattr(benchmark, f"time_{part}") for part in options.parts if part not in standalone_parts]
            rows = [row for part in parts for method in options.methods for row in part(method)]
            print_table(rows + [getattr(benchmark, f"time_{part}")() for part in standalone_parts])
