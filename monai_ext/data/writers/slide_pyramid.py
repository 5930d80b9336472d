"""Write a pyramidal TIFF block by block, in bounded memory."""

import math
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from monai_ext.data.readers.slides.slide import downsample_rgb
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath, atomic_write
from monai_ext.utils.prefetch import prefetch_results
from monai_ext.utils.threads import get_thread_count

__all__ = ["write_pyramid"]

TILE_SIZE = 256
BLOCK_SIZE = 4 * TILE_SIZE
MAX_THREAD_COUNT = 8
JPEG_QUALITY = 90
Pair = tuple[int, int]


def write_pyramid(
    path: StrPath,
    shape: Pair,
    read: Callable[[Pair, Pair], np.ndarray],
    mpp: tuple[float, float] | None = None,
    quality: int | None = JPEG_QUALITY,
    on_progress: Callable[[float], None] | None = None,
    icc_profile: bytes | None = None,
) -> None:
    """Write a tiled BigTIFF that OpenSlide opens, halving each level until it fits one tile.

    Only a few blocks are in memory at once. Compressed tiles are buffered in a temporary file next to `path`, so the
    directory needs twice the final size.

    Args:
        path: the output file, which is written atomically.
        shape: (height, width) of level 0.
        read: returns the (3, H, W) uint8 pixels for a (y, x) location and an (H, W) size. It must be thread-safe.
        mpp: µm per pixel of level 0, as (y, x).
        quality: the JPEG quality, from 1 to 100; None selects lossless compression.
        on_progress: called with the completed fraction, from 0 to 1.
        icc_profile: the ICC profile of the pixels.
    """
    if quality is not None and not 1 <= quality <= 100:
        raise InputError(f"quality must be from 1 to 100, or None for lossless compression; got {quality}")
    with atomic_write(path) as temporary_path, tempfile.TemporaryFile(dir=temporary_path.parent) as spool:
        pyramid = _Pyramid(shape, spool, quality)
        top_level = len(pyramid.shapes) - 1
        block_count = math.prod(math.ceil(side / BLOCK_SIZE) for side in shape)
        thread_count = min(get_thread_count(), MAX_THREAD_COUNT)

        def store_base_block(corner: Pair) -> np.ndarray:
            return pyramid.store_block(0, corner, read(corner, pyramid.get_block_size(0, corner)))

        def report_progress(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            for completed_count, block in enumerate(blocks, 1):
                if on_progress:
                    on_progress(completed_count / block_count)
                yield block

        with ThreadPoolExecutor(thread_count) as pool:
            corners = pyramid.iterate_base_corners(top_level, (0, 0))
            blocks = prefetch_results(pool, store_base_block, corners, 2 * thread_count - 1)
            pyramid.build_block(top_level, (0, 0), report_progress(blocks))
        pyramid.write_tiff(temporary_path, mpp, icc_profile)


class _Pyramid:
    """Levels as a quadtree of blocks, built depth first, so that each level has one unfinished block at most."""

    def __init__(self, shape: Pair, spool: IO[bytes], quality: int | None) -> None:
        self.shapes = [shape]
        while max(self.shapes[-1]) > TILE_SIZE:
            height, width = self.shapes[-1]
            self.shapes.append(((height + 1) // 2, (width + 1) // 2))
        # The offset and length of each tile in the spool.
        self._byte_ranges = [
            np.zeros((*(math.ceil(side / TILE_SIZE) for side in shape), 2), np.int64) for shape in self.shapes
        ]
        self._spool, self._quality, self._lock = spool, quality, threading.Lock()

    def get_block_size(self, level: int, corner: Pair) -> Pair:
        height, width = self.shapes[level]
        return min(BLOCK_SIZE, height - corner[0]), min(BLOCK_SIZE, width - corner[1])

    def iterate_children(self, level: int, corner: Pair) -> Iterator[Pair]:
        height, width = self.shapes[level - 1]
        candidates = product(*((2 * start, 2 * start + BLOCK_SIZE) for start in corner))
        return ((top, left) for top, left in candidates if top < height and left < width)

    def iterate_base_corners(self, level: int, corner: Pair) -> Iterator[Pair]:
        """Yield the corners of the level-0 blocks below a block, in the order in which `build_block` consumes them."""
        if level == 0:
            yield corner
        else:
            for child in self.iterate_children(level, corner):
                yield from self.iterate_base_corners(level - 1, child)

    def build_block(self, level: int, corner: Pair, halved_base_blocks: Iterator[np.ndarray]) -> np.ndarray:
        """Store a block and its descendants, and return it downsampled by 2."""
        if level == 0:
            return next(halved_base_blocks)
        block = np.empty((3, *self.get_block_size(level, corner)), np.uint8)
        for child in self.iterate_children(level, corner):
            top, left = child[0] // 2 - corner[0], child[1] // 2 - corner[1]
            quadrant = self.build_block(level - 1, child, halved_base_blocks)
            block[:, top : top + BLOCK_SIZE // 2, left : left + BLOCK_SIZE // 2] = quadrant
        return self.store_block(level, corner, block)

    def store_block(self, level: int, corner: Pair, block: np.ndarray) -> np.ndarray:
        """Compress the tiles of `block` into the spool file, and return it downsampled by 2."""
        size = self.get_block_size(level, corner)
        if block.shape != (3, *size) or block.dtype != np.uint8:
            raise ValueError(f"expected uint8 pixels of shape {(3, *size)}, got {block.dtype} {block.shape}")
        for top, left in product(range(0, size[0], TILE_SIZE), range(0, size[1], TILE_SIZE)):
            encoded = self._encode_tile(block[:, top : top + TILE_SIZE, left : left + TILE_SIZE])
            with self._lock:
                byte_range = self._spool.tell(), self._spool.write(encoded)
            self._byte_ranges[level][(corner[0] + top) // TILE_SIZE, (corner[1] + left) // TILE_SIZE] = byte_range
        return downsample_rgb(block, 2)

    def write_tiff(self, path: Path, mpp: tuple[float, float] | None, icc_profile: bytes | None) -> None:
        options: dict[str, Any] = {"tile": (TILE_SIZE, TILE_SIZE), "dtype": np.uint8, "metadata": None}
        if self._quality is None:
            options.update(compression="zlib", photometric="rgb")
        else:
            options.update(compression="jpeg", photometric="ycbcr", subsampling=(1, 1))
        with tifffile.TiffWriter(path, bigtiff=True) as file:
            for level, shape in enumerate(self.shapes):
                if mpp:
                    pixels_per_cm = [1e4 / (microns * 2**level) for microns in mpp[::-1]]
                    options.update(resolution=pixels_per_cm, resolutionunit="CENTIMETER")
                options["iccprofile"] = None if level else icc_profile  # a scanner's profile can take 13 MB
                # OpenSlide treats a later page as a level only if its subfile type is "reduced image".
                file.write(self._read_tiles(level), shape=(*shape, 3), subfiletype=int(level > 0), **options)

    def _encode_tile(self, tile: np.ndarray) -> bytes:
        import imagecodecs

        if tile.shape[1:] != (TILE_SIZE, TILE_SIZE):  # edge padding avoids JPEG ringing at the border
            tile = np.pad(tile, [(0, 0), (0, TILE_SIZE - tile.shape[1]), (0, TILE_SIZE - tile.shape[2])], "edge")
        pixels = np.stack(list(tile), axis=-1)
        if self._quality is None:
            return bytes(imagecodecs.deflate_encode(pixels.tobytes(), level=1))
        return bytes(imagecodecs.jpeg8_encode(pixels, level=self._quality, subsampling="444"))

    def _read_tiles(self, level: int) -> Iterator[bytes]:
        for offset, length in self._byte_ranges[level].reshape(-1, 2):
            self._spool.seek(offset)
            yield self._spool.read(length)
