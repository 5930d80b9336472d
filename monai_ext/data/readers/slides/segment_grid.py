"""Assemble regions of an image that is stored as tiles or strips."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from itertools import product

import numpy as np

from monai_ext.data.readers.slides.slide import intersect_region

MAX_TILE_SIDE = 8192
MAX_CACHED_SEGMENT_PIXELS, CACHED_SEGMENT_COUNT = 1024**2, 64


class SegmentGrid(ABC):
    """An image of `shape` in segments of `segment_shape`, numbered by sample plane, row and column.

    It holds no file handle, so it is safe across threads and forks.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        segment_shape: tuple[int, int],
        sample_count: int,
        dtype: np.dtype,
        plane_count: int = 1,
    ) -> None:
        self.shape, self.segment_shape, self.sample_count, self.dtype = shape, segment_shape, sample_count, dtype
        self.plane_count = plane_count
        self.grid_shape = tuple(-(-side // step) for side, step in zip(shape, segment_shape, strict=True))
        self.segment_count = math.prod(self.grid_shape)  # per plane

    @abstractmethod
    def decode_segment(self, index: int) -> np.ndarray | None:
        """Return the (H, W, samples) pixels of a segment, or None if the file omits it."""

    def read(self, rows: slice, columns: slice, fill_value: int) -> np.ndarray:
        """Return (H, W, samples). Sparse files omit the segments of the background, which get `fill_value`."""
        (height, width), size = self.segment_shape, (rows.stop - rows.start, columns.stop - columns.start)
        region = np.full((*size, self.sample_count), fill_value, self.dtype)
        is_cached = height * width <= MAX_CACHED_SEGMENT_PIXELS
        row_range, column_range = (
            range(axis.start // step, -(-axis.stop // step)) for axis, step in ((rows, height), (columns, width))
        )
        for plane, row, column in product(range(self.plane_count), row_range, column_range):
            index = plane * self.segment_count + row * self.grid_shape[1] + column
            if (pixels := _decode_cached(self, index) if is_cached else self.decode_segment(index)) is not None:
                corner = row * height - rows.start, column * width - columns.start
                if windows := intersect_region(corner, pixels.shape[:2], size):
                    region[*windows[1], plane : plane + pixels.shape[2]] = pixels[windows[0]]
        return region


@lru_cache(CACHED_SEGMENT_COUNT)
def _decode_cached(grid: SegmentGrid, index: int) -> np.ndarray | None:
    """Use one cache for all slides, as training keeps hundreds open. Adjacent regions share tiles."""
    return grid.decode_segment(index)
