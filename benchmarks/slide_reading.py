"""Compare region reads with MONAI's WSIReader on the same library; for ``tiles``, with WSIReader on OpenSlide."""

import tempfile
from pathlib import Path

import numpy as np
from monai.data import WSIReader

from benchmarks._harness import print_table, time_interleaved
from benchmarks._metastasis_data import write_large_slide
from monai_ext.data import open_slide
from monai_ext.data.readers.slides.jpeg_tiles import can_import_cucim

SIDE = 16384  # far more than OpenSlide's caches hold


def compare_readers(path: Path, backend: str, side: int, count: int) -> dict[str, object]:
    rng, reader = np.random.default_rng(0), WSIReader("openslide" if backend == "tiles" else backend)
    monai_slide = reader.read(str(path))

    def sample_corners() -> list[tuple[int, int]]:
        return [(y, x) for y, x in rng.integers(0, SIDE - side, (count, 2)).tolist()]

    with open_slide(path, backend) as slide:
        jobs = {
            "ours, ms": lambda: [slide.read(corner, (side, side)).shape for corner in sample_corners()],
            "MONAI, ms": lambda: [
                reader.get_data(monai_slide, corner, (side, side), 0)[0].shape for corner in sample_corners()
            ],
        }
        ms = {name: 1000 * seconds / count for name, seconds in time_interleaved(jobs).items()}
    return {"library": backend, "px": side, **ms, "times faster": ms["MONAI, ms"] / ms["ours, ms"]}


def main(arguments: list[str]) -> None:
    backends = ["tiles", "openslide", *(["cucim"] if can_import_cucim() else [])]
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = write_large_slide(Path(temporary_directory, "slide.tif"), (SIDE, SIDE), (SIDE, SIDE))
        print_table([compare_readers(path, backend, *size) for backend in backends for size in ((256, 60), (2048, 2))])
