"""Backends for TIFF and SVS files of JPEG tiles.

Decoding the tiles directly skips OpenSlide's compositing, and is 2 to 4 times as fast as MONAI's `WSIReader`.
"""

import os
import struct
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from monai_ext.data.readers.slides.backends import OpenSlideFile
from monai_ext.data.readers.slides.slide import ArraySlide, intersect_region
from monai_ext.utils.errors import InputError

FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
KERNEL_MODULE_LIST = Path("/proc/modules")
_STDOUT_LOCK = threading.Lock()


class _TileIndex(NamedTuple):
    tile: tuple[int, int]
    byte_ranges: np.ndarray  # (rows, columns, 2): each tile's offset and length
    jpeg_tables: bytes | None
    color_space: str


class JPEGTilesFile(ArraySlide):
    """Decodes tiles directly, with OpenSlide's levels and µm per pixel so that all backends share one geometry."""

    def __init__(self, path: Path) -> None:
        with OpenSlideFile(path) as slide:
            super().__init__(path, slide.levels, slide.mpp)
            self.icc_profile = slide.icc_profile
        with tifffile.TiffFile(path) as file:
            pages = {page.shape[:2]: page for page in reversed(list_tiled_pages(file))}
            self._tile_indices = [
                _TileIndex(
                    page.tile,
                    np.column_stack([page.dataoffsets, page.databytecounts]).reshape(*page.chunked[:2], 2),
                    page.jpegtables,
                    page.photometric.name,
                )
                for page in (pages[level.shape] for level in self.levels)
            ]

    @staticmethod
    def supports_file(path: Path) -> bool:
        """Return whether a TIFF has only complete, non-overlapping JPEG tiles. cuCIM crashes on other layouts."""
        from openslide import OpenSlide

        with tifffile.TiffFile(path) as file:
            pages = list_tiled_pages(file)
            return (
                OpenSlide.detect_format(path) in ("aperio", "generic-tiff")  # Trestle's tiles overlap
                and bool(pages)
                and pages[0].index == 0
                and file.flags <= {"svs", "bigtiff", "shaped", "uniform"}
                and all(
                    page.compression == tifffile.COMPRESSION.JPEG
                    and page.photometric == (tifffile.PHOTOMETRIC.RGB if file.is_svs else tifffile.PHOTOMETRIC.YCBCR)
                    and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, 1)
                    and min(page.databytecounts) > 0
                    for page in pages
                )
            )

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        from imagecodecs import jpeg8_decode

        index, size = self._tile_indices[level], (rows.stop - rows.start, columns.stop - columns.start)
        region = np.empty((*size, 3), np.uint8)
        for (top, left), jpeg in self._read_tiles(rows, columns, level):
            tile = jpeg8_decode(jpeg, tables=index.jpeg_tables, colorspace=index.color_space, outcolorspace="RGB")
            if windows := intersect_region((top - rows.start, left - columns.start), index.tile, size):
                region[windows[1]] = tile[windows[0]]
        return region

    def _read_tiles(self, rows: slice, columns: slice, level: int) -> Iterator[tuple[tuple[int, int], bytes]]:
        """Yield the (y, x) corner and the validated JPEG stream of each tile that intersects a region."""
        (height, width), byte_ranges, *_ = self._tile_indices[level]
        axes = (rows, height), (columns, width)
        starts = (range(axis.start - axis.start % side, axis.stop, side) for axis, side in axes)
        with self.path.open("rb", buffering=0) as file:
            for top, left in product(*starts):
                offset, length = byte_ranges[top // height, left // width].tolist()
                file.seek(offset)
                if parse_frame_size(jpeg := file.read(length)) != (height, width):
                    raise InputError(f"{self.path}: cannot be read as a slide (corrupt tile at y={top}, x={left})")
                yield (top, left), jpeg


class CuCIMFile(JPEGTilesFile):
    """A file that `JPEGTilesFile` supports, decoded by cuCIM."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = _open_with_cucim(str(path))
        resolutions = self._file.resolutions
        by_size = dict(zip(resolutions["level_dimensions"], enumerate(resolutions["level_downsamples"]), strict=True))
        self._levels = [by_size[level.shape[::-1]] for level in self.levels]

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        for _ in self._read_tiles(rows, columns, level):
            pass  # validates the headers: on a corrupt tile, cuCIM crashes or returns uninitialized memory
        index, downsample = self._levels[level]
        # cuCIM rounds the location down, so pass the center of the first pixel.
        location = [round(part.start * downsample + (downsample - 1) / 2 + 0.25) for part in (columns, rows)]
        size = [part.stop - part.start for part in (columns, rows)]
        return np.asarray(self._file.read_region(location, size, index))

    def close(self) -> None:
        self._file.close()


def list_tiled_pages(file: tifffile.TiffFile) -> list[Any]:
    return [page for page in (page.aspage() for page in file.pages) if page.is_tiled]


def parse_frame_size(jpeg: bytes) -> tuple[int, int] | None:
    """Return the (height, width) in a JPEG's frame header, or None if `jpeg` has no valid header."""
    offset = 2 if jpeg.startswith(b"\xff\xd8") else len(jpeg)
    while offset + 9 <= len(jpeg) and jpeg[offset] == 0xFF:
        marker, length, _, height, width = struct.unpack_from(">HHBHH", jpeg, offset)
        if marker in FRAME_MARKERS:
            return height, width
        offset += 1 if marker == 0xFFFF else 2 + length  # any marker may follow fill bytes
    return None


def can_import_cucim() -> bool:
    """Return whether cuCIM is installed and safe to import: its cuFile library loops forever without /proc/modules."""
    return find_spec("cucim") is not None and KERNEL_MODULE_LIST.exists()


def _open_with_cucim(path: str) -> Any:
    """Open `path` with stdout redirected: without a GPU, cuCIM's C++ code prints CUDA notices on startup."""
    if not can_import_cucim():
        raise InputError(f"{path}: backend 'cucim' requires the package cucim and the file {KERNEL_MODULE_LIST}")
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # otherwise it logs to the working directory
    with _STDOUT_LOCK, Path(os.devnull).open("wb") as null_device:
        stdout = os.dup(1)
        try:
            os.dup2(null_device.fileno(), 1)
            from cucim.clara import CuImage

            return CuImage(path)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
