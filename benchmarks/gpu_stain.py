"""Stain normalisation on a GPU. Needs stainx, with its CUDA extension, and torch-staintools in this environment."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count, islice, product
from pathlib import Path

import torch
from PIL import Image

from benchmarks._harness import get_data_directory, print_table, time_interleaved
from monai_ext.data import read_picture
from monai_ext.inferers import make_normalizer

BATCH_SHAPES = ((1, 1024), (32, 256), (256, 256), (16, 1024))


def cut_tiles(tile_count: int, side: int) -> torch.Tensor:
    """(tile_count, 3, side, side) uint8 tiles of four Camelyon17 centres."""
    paths = sorted((get_data_directory() / "pathology" / "camelyon-centres").glob("centre_*"))
    regions = [torch.from_numpy(read_picture(path)) for path in paths]
    starts = range(0, regions[0].shape[1] - side + 1, side // 2 if side > 256 else side)
    corners = islice(product(starts, starts, regions), tile_count)
    return torch.stack([region[:, top : top + side, left : left + side] for top, left, region in corners])


def build_peers(method: str, reference: torch.Tensor) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    """Each takes floats from 0 to 1 on the GPU."""
    from torch_staintools.normalizer import NormalizerBuilder

    staintools = NormalizerBuilder.build(method).cuda()
    staintools.fit(reference)
    peers = {"torch-staintools": staintools}
    if method != "vahadane":
        import stainx

        model = partial(getattr(stainx, method.title()), device="cuda", backend="torch_cuda")
        peers["stainx"] = model().fit(reference).transform
        if method == "macenko":
            peers["stainx, fast"] = model(precision="fast").fit(reference).transform
    return peers


def run_and_synchronize(normalize: Callable[[torch.Tensor], object], tiles: torch.Tensor) -> None:
    with torch.no_grad():
        normalize(tiles)
    torch.cuda.synchronize()


def time_batches(method: str) -> list[dict[str, object]]:
    reference = torch.from_numpy(read_picture(get_data_directory() / "pathology" / "camelyon-centres" / "Uni_1.png"))[
        :3
    ]
    ours, peers = make_normalizer(method, reference), build_peers(method, reference[None].cuda() / 255)
    rows = []
    for tile_count, side in BATCH_SHAPES:
        levels = cut_tiles(tile_count, side).cuda()
        jobs = {"ours": (ours, levels / 255), "ours, uint8": (ours, levels)}
        jobs |= {name: (peer, levels / 255) for name, peer in peers.items()}
        if "stainx" in peers:
            jobs["stainx, uint8"] = peers["stainx"], levels
        seconds = time_interleaved({name: partial(run_and_synchronize, *job) for name, job in jobs.items()}, 11)
        fastest_peer = min(value for name, value in seconds.items() if not name.startswith("ours"))
        rows.append(
            {"method": method, "batch": f"{len(levels)} x {side} px"}
            | {f"{name}, ms": 1000 * value for name, value in seconds.items()}
            | {"times faster": fastest_peer / seconds["ours"]}
        )
    return rows


def time_commands(method: str, scratch: Path) -> dict[str, object]:
    """``monai-ext normalize`` on 32 PNGs of 1024 px, imports included."""
    source, outputs = scratch / "tiles", (scratch / f"{method}_{index}" for index in count())
    if not source.exists():
        source.mkdir()
        for index, tile in enumerate(cut_tiles(32, 1024)):
            Image.fromarray(tile.permute(1, 2, 0).numpy()).save(source / f"{index}.png", compress_level=1)

    def normalize(device: str) -> None:
        options = [source, "-o", next(outputs), "--method", method, "--device", device]
        subprocess.run([sys.executable, "-m", "monai_ext.cli", "normalize", *options], check=True, capture_output=True)

    seconds = time_interleaved({device: partial(normalize, device) for device in ("cpu", "cuda")}, 1)
    return {"method": method} | {f"{device}, s": value for device, value in seconds.items()}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks gpu_stain", description=__doc__)
    parser.add_argument("part", choices=["batches", "command"], nargs="?", default="batches")
    parser.add_argument("--methods", nargs="+", default=["macenko", "reinhard"])
    options = parser.parse_args(arguments)
    if options.part == "batches":
        print_table([row for method in options.methods for row in time_batches(method)])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print_table([time_commands(method, Path(scratch)) for method in options.methods])
