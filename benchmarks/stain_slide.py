"""Time and peak memory of whole-slide normalization as the slide grows. Linux only."""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks._harness import get_data_directory, print_table
from monai_ext.data import read_picture, write_pyramid
from monai_ext.inferers import make_normalizer, normalize_slide


def write_slide(path: Path, side: int) -> None:
    """Write a square slide whose left half repeats a real lymph-node region and whose right half is background."""
    region = read_picture(get_data_directory() / "pathology/camelyon-centres/centre_0_patient_006_node_1.jpeg")

    def read_block(location: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
        if location[1] >= side // 2:
            return np.full((3, *size), 240, np.uint8)
        return region[:, location[0] % 2048 :, location[1] % 2048 :][:, : size[0], : size[1]]

    write_pyramid(path, (side, side), read_block, (0.25, 0.25))


def get_peak_memory_mb() -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def measure_normalization(method: str, path: Path) -> dict[str, object]:
    normalizer, before, start = make_normalizer(method), get_peak_memory_mb(), time.perf_counter()
    normalize_slide(normalizer, path, path.with_name("normalized.tif"))
    return {"seconds": time.perf_counter() - start, "MB after imports": before, "peak MB": get_peak_memory_mb()}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks stain_slide", description=__doc__)
    parser.add_argument("--sides", nargs="+", type=int, default=[8192, 16384, 49152])
    parser.add_argument("--method", default="macenko")
    options = parser.parse_args(arguments)
    rows = []
    for side in options.sides:
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as temporary_dir, executor:
            write_slide(path := Path(temporary_dir, "slide.tif"), side)
            result = executor.submit(measure_normalization, options.method, path).result()
        rows.append({"side, px": side, "Gpx": side**2 / 1e9, **result})
    print_table(rows)
