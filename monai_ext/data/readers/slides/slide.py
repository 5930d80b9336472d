"""The interface and the shared logic of all slide backends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from monai_ext.utils.errors import InputError, reading

__all__ = ["Slide", "SlideLevel"]

MAX_SIDE = 1_000_000
MAX_PIXELS = 2 * 10**11
MIN_MPP = 0.02
MAX_MPP = 20  # larger values come from an image editor's default DPI, not from a scanner
OVERVIEW_BLOCK_SIZE = 1024
Window = tuple[slice, slice]


class SlideLevel(NamedTuple):
    """One pyramid level. `downsample` is the exact factor relative to level 0, and is rarely an integer."""

    shape: tuple[int, int]
    downsample: float


class Slide(ABC):
    """An open slide, as `open_slide` returns it. Coordinates are (y, x), as in MONAI. Reading is thread-safe.

    Attributes:
        levels: the pyramid levels, from the finest to the coarsest.
        mpp: µm per pixel of level 0, or None if the file has no resolution metadata.
        origin: the corner of the scanned area, which is QuPath's origin. Nonzero only for formats such as MRXS.
        icc_profile: the ICC profile of the pixels, or None. It is not applied to them.
        scene_corners: the level-0 position of each scene, if the file has several; see `SceneMosaic`.
    """

    origin: tuple[int, int] = (0, 0)
    icc_profile: bytes | None = None
    scene_corners: Sequence[tuple[int, int]] = ()

    def __init__(self, path: Path, levels: list[SlideLevel], mpp: tuple[float, float] | None) -> None:
        self.path, self.levels, self.mpp = path, levels, mpp
        height, width = self.shape = levels[0].shape
        if max(height, width) > MAX_SIDE or height * width > MAX_PIXELS:
            raise InputError(f"{path}: {width} x {height} px exceeds the limit of {MAX_SIDE:,} px per side or 200 Gpx")

    @abstractmethod
    def decode(self, location: tuple[int, int], size: tuple[int, int], level: int) -> np.ndarray:
        """Decode the region that `read` returns. `level` has been validated."""

    @abstractmethod
    def close(self) -> None:
        """Release the file."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, location: tuple[int, int], size: tuple[int, int], level: int = 0) -> np.ndarray:
        """Return (3, H, W) uint8, white where transparent. `location` is in level-0 pixels, `size` in the level's."""
        if not 0 <= level < len(self.levels):
            raise InputError(f"{self.path}: level must be from 0 to {len(self.levels) - 1}, got {level}")
        with reading(self.path, "a slide"):
            return self.decode(location, size, level)

    def read_level(
        self, corner: tuple[int, int], size: tuple[int, int], level: int, seamless: bool = True
    ) -> np.ndarray:
        """Like `read`, with `corner` in the level's own pixels.

        With `seamless`, overlapping regions have identical pixels. Disabling it is faster for an isolated patch.
        """
        downsample = self.levels[level].downsample
        return self.read((round(corner[0] * downsample), round(corner[1] * downsample)), size, level)

    def level_for(self, downsample: float) -> int:
        """Return the index of the coarsest level whose factor is at most `downsample`, with a tolerance of 1%."""
        indices = (index for index, level in enumerate(self.levels) if level.downsample <= downsample * 1.01)
        return max(indices, default=0)

    def overview(self, max_side: int = 2048) -> tuple[np.ndarray, float]:
        """Return a (3, H, W) uint8 thumbnail of at most `max_side` pixels per side, and its downsample factor.

        The slide is read in blocks, so memory stays bounded even if it has no coarse levels.
        """
        level = self.level_for(max(self.shape) / max_side)
        (height, width), downsample = self.levels[level]
        factor = math.ceil(max(height, width) / max_side)
        step = factor * math.ceil(OVERVIEW_BLOCK_SIZE / factor)
        overview = np.empty((3, math.ceil(height / factor), math.ceil(width / factor)), np.uint8)
        for top, left in product(range(0, height, step), range(0, width, step)):
            block = self.read_level((top, left), (min(step, height - top), min(step, width - left)), level, False)
            rows, columns = (slice(start // factor, (start + step) // factor) for start in (top, left))
            overview[:, rows, columns] = downsample_rgb(block, factor)
        return overview, downsample * factor


class ArraySlide(Slide):
    """A slide whose backend decodes only regions that lie inside a level. This class pads the rest with white."""

    @abstractmethod
    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        """Return a writable (H, W, 3) uint8 array of the `rows` and `columns` of `level`."""

    def close(self) -> None:
        """Do nothing: by default a backend holds no file handle between reads."""

    def decode(self, location: tuple[int, int], size: tuple[int, int], level: int) -> np.ndarray:
        shape, downsample = self.levels[level]
        corner = [round(start / downsample) for start in location]
        if not (windows := intersect_region(corner, size, shape)):
            return np.full((3, *size), 255, np.uint8)
        pixels = self.read_pixels(*windows[1], level)
        if pixels.shape[:2] != tuple(size):
            padding = [(axis.start, side - axis.stop) for axis, side in zip(windows[0], size, strict=True)]
            pixels = np.pad(pixels, [*padding, (0, 0)], constant_values=255)
        return np.moveaxis(pixels, -1, 0)


def intersect_region(corner: Sequence[int], size: Sequence[int], shape: Sequence[int]) -> tuple[Window, Window] | None:
    """Intersect a region with an image of `shape`. Return slices into the region and the image, or None if disjoint."""
    axes = zip(corner, size, shape, strict=True)
    rows, columns = (slice(max(start, 0), min(start + length, side)) for start, length, side in axes)
    if rows.start >= rows.stop or columns.start >= columns.stop:
        return None
    top, left = corner
    return (slice(rows.start - top, rows.stop - top), slice(columns.start - left, columns.stop - left)), (rows, columns)


def build_levels(shapes: Sequence[tuple[int, int]]) -> list[SlideLevel]:
    """Build the levels of a pyramid whose file states only their `shapes`, the finest first."""
    return [SlideLevel(shape, _compute_downsample(shapes[0], shape)) for shape in shapes]


def _compute_downsample(base_shape: tuple[int, int], shape: tuple[int, int]) -> float:
    """Return the integer factor that gives `shape` after rounding, or else the mean ratio of the sides."""
    ratio = float(np.divide(base_shape, shape).mean())
    for factor in (2 ** round(np.log2(ratio)), round(ratio)):
        if np.abs(np.divide(base_shape, factor) - shape).max() < 1:
            return float(factor)
    return ratio


def validate_mpp(mpp_y: float, mpp_x: float) -> tuple[float, float] | None:
    """Return (`mpp_y`, `mpp_x`), or None if either is outside the range of slide scanners."""
    return (mpp_y, mpp_x) if MIN_MPP <= mpp_y <= MAX_MPP and MIN_MPP <= mpp_x <= MAX_MPP else None


def downsample_rgb(rgb: np.ndarray, factor: int) -> np.ndarray:
    """Average (3, H, W) uint8 pixels over blocks of `factor` x `factor`. The output size is rounded up."""
    return np.stack([np.asarray(Image.fromarray(channel).reduce(factor)) for channel in rgb])
