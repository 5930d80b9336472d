"""Read a slide at a requested resolution."""

import math

import numpy as np
from PIL import Image

from monai_ext.data.readers.slides.slide import MAX_MPP, MIN_MPP, Slide
from monai_ext.utils.errors import InputError

__all__ = ["ScaledSlide"]

LEVEL_TOLERANCE = 0.05
MAX_UPSAMPLING_FACTOR = 4.2
FILTER_RADIUS = 2  # of the bicubic filter


class ScaledSlide:
    """A view of a slide at approximately `mpp` µm per pixel.

    A level within 5% of `mpp` is read without resampling. Otherwise the next finer level is resampled, without seams
    between regions. The attributes hold the actual scale.

    Args:
        slide: an open slide.
        mpp: the requested µm per pixel.
        slide_mpp: µm per pixel of level 0, used only if the file does not state it.

    Attributes:
        base_mpp: µm per pixel of level 0, as (y, x).
        scale: level-0 pixels per pixel of this view, as (y, x).
        shape: (height, width) of this view.
        slide_shape: (height, width) of level 0.
        origin: the slide's `Slide.origin`.
    """

    def __init__(self, slide: Slide, mpp: float, slide_mpp: float | None = None) -> None:
        check_mpp(slide_mpp)
        if slide.mpp is None and slide_mpp is None:
            raise InputError(
                f"{slide.path}: file has no resolution metadata; specify µm per pixel with --set mpp=VALUE "
                "(about 0.25 for a 40x scan, 0.5 for 20x)"
            )
        self.slide, self.base_mpp = slide, np.array(slide.mpp or (slide_mpp, slide_mpp), float)
        self.slide_shape, self.origin, self.scale = slide.shape, slide.origin, mpp / self.base_mpp
        if self.scale.min() * MAX_UPSAMPLING_FACTOR < 1:
            raise InputError(f"{slide.path}: {self.base_mpp.max():.3g} µm per pixel is too coarse for mpp={mpp:g}")
        self._level = slide.level_for(self.scale.min() * (1 + LEVEL_TOLERANCE) / 1.01)
        downsample = slide.levels[self._level].downsample
        if np.abs(downsample / self.scale - 1).max() <= LEVEL_TOLERANCE:
            self.scale = np.full(2, float(downsample))
        self._zoom = self.scale / downsample
        self.shape = (math.ceil(slide.shape[0] / self.scale[0]), math.ceil(slide.shape[1] / self.scale[1]))

    def read(self, corner: tuple[int, int], size: tuple[int, int], seamless: bool = True) -> np.ndarray:
        """Like `Slide.read_level`, in this view's pixels. Return (3, H, W) uint8, white outside the slide."""
        if (self._zoom == 1).all():
            return self.slide.read_level(corner, size, self._level, seamless)
        start, stop = corner * self._zoom, np.add(corner, size) * self._zoom
        margin = FILTER_RADIUS * np.maximum(self._zoom, 1) + 1
        first, last = np.floor(start - margin).astype(int), np.ceil(stop + margin).astype(int)
        region = self.slide.read_level(tuple(first.tolist()), tuple((last - first).tolist()), self._level, seamless)
        return resize_rgb(region, size, (*(start - first)[::-1], *(stop - first)[::-1]))


def resize_rgb(rgb: np.ndarray, size: tuple[int, int], box: tuple | None = None) -> np.ndarray:
    """Resample (3, H, W) uint8, or its (left, top, right, bottom) `box`, with an anti-aliasing filter."""
    resized = (Image.fromarray(channel).resize(size[::-1], Image.Resampling.BICUBIC, box) for channel in rgb)
    return np.stack([np.asarray(channel) for channel in resized])


def check_mpp(mpp: object) -> None:
    """Raise `InputError` unless `mpp` is None or a plausible scanner resolution in µm per pixel."""
    if mpp is not None and not (isinstance(mpp, int | float) and MIN_MPP <= mpp < MAX_MPP):
        raise InputError(
            f"mpp must be µm per pixel, from {MIN_MPP} to below {MAX_MPP}, not a magnification; got {mpp!r}"
        )
