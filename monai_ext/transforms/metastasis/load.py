"""Load a patch at a network's resolution, from an image or a slide."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.transforms import Transform

from monai_ext.data import InputError, ScaledSlide, Slide, find_tissue, open_slide
from monai_ext.data.readers.slides.resolution import read_image_mpp
from monai_ext.data.readers.slides.scaled import LEVEL_TOLERANCE, MAX_UPSAMPLING_FACTOR, resize_rgb
from monai_ext.ops.stain.pixels import convert_to_uint8
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.stain.base import StainNormalizer
from monai_ext.transforms.stain.load import LoadRGB
from monai_ext.utils.files import StrPath

__all__ = ["LoadPatch", "LoadPatchd"]

MAX_OPEN_SLIDES = 512
MIN_SIDE_UM = 25
STAIN_TILE_COUNT, STAIN_TILE_SIZE = 32, 128


class NormalizedSlide(ScaledSlide):
    """A `ScaledSlide` whose regions pass through `normalizer`, if there is one.

    The stains are estimated once for the slide or, with `tile_size`, for each tile of a grid, as for patch files.
    """

    def __init__(
        self,
        slide: Slide,
        mpp: float,
        slide_mpp: float | None,
        normalizer: StainNormalizer | None,
        tile_size: int | None = None,
    ) -> None:
        super().__init__(slide, mpp, slide_mpp)
        self.normalizer, self.tile_size, self._statistics = normalizer, tile_size, None
        if normalizer is not None and tile_size is None:
            corners = find_tissue(slide).spread_points(STAIN_TILE_COUNT) / self.scale - STAIN_TILE_SIZE / 2
            size = STAIN_TILE_SIZE, STAIN_TILE_SIZE
            tiles = [self.read((top, left), size, seamless=False) for top, left in corners.astype(int).tolist()]
            self._statistics = normalizer.estimate(tiles)

    def read(self, corner: tuple[int, int], size: tuple[int, int], seamless: bool = True) -> np.ndarray:
        if self.normalizer is None or not (side := self.tile_size):
            region = super().read(corner, size, seamless)
            if self.normalizer is None or self._statistics is None:
                return region
            return np.asarray(self.normalizer.apply(region, self._statistics))
        top, left = corner[0] % side, corner[1] % side
        rows, columns = math.ceil((top + size[0]) / side), math.ceil((left + size[1]) / side)
        region = super().read((corner[0] - top, corner[1] - left), (rows * side, columns * side), seamless)
        tiles = region.reshape(3, rows, side, columns, side).transpose(1, 3, 0, 2, 4)
        normalized = np.asarray(self.normalizer(tiles.reshape(-1, 3, side, side))).reshape(tiles.shape)
        return normalized.transpose(2, 0, 3, 1, 4).reshape(region.shape)[:, top : top + size[0], left : left + size[1]]


class LoadPatch(Transform):
    """Read (3, H, W) uint8 at `mpp` µm per pixel: a whole image, or a square around a point of a slide.

    Args:
        mpp: the network's resolution. An image is resampled from the resolution that it states, or else `file_mpp`.
        size: the size in pixels of a patch from a slide.
        unscaled_shapes: the (height, width) of the images that are assumed to have `mpp` if their resolution is
            unknown. Any other such image raises `InputError`. None accepts every shape.
        normalizer: normalizes an image by its own stains, and a patch from a slide by those of the whole slide.
    """

    def __init__(
        self,
        mpp: float,
        size: int,
        unscaled_shapes: Sequence[Sequence[int]] | None = None,
        normalizer: StainNormalizer | None = None,
    ) -> None:
        self.mpp, self.size, self.normalizer = mpp, size, normalizer
        self.unscaled_shapes = None if unscaled_shapes is None else list(map(tuple, unscaled_shapes))

    def __call__(
        self, path: StrPath, centre: tuple[float, float] | None = None, file_mpp: float | None = None
    ) -> torch.Tensor:
        """`centre` is in level-0 (y, x) pixels. `file_mpp` is used only if the file states no resolution."""
        if centre is not None:
            cache_key = os.getpid(), Path(path).stat().st_mtime_ns
            slide = _open_cached_slide(Path(path), self.mpp, file_mpp, self.normalizer, cache_key)
            top, left = (round(position - self.size / 2) for position in centre / slide.scale)
            region = slide.read((top, left), (self.size, self.size), seamless=False)
            return torch.from_numpy(np.ascontiguousarray(region))
        patch = self._load_image(path, file_mpp)
        return patch if self.normalizer is None else convert_to_uint8(torch.as_tensor(self.normalizer(patch)))

    def _load_image(self, path: StrPath, file_mpp: float | None) -> torch.Tensor:
        patch, image_mpp = LoadRGB()(path), read_image_mpp(path) or file_mpp
        if image_mpp and np.max(image_mpp) > MAX_UPSAMPLING_FACTOR * self.mpp:
            image_mpp = file_mpp  # more likely a print resolution, such as 2400 dpi
        shape, zoom = tuple(patch.shape[1:]), np.broadcast_to(image_mpp or self.mpp, 2) / self.mpp
        height, width = (shape * zoom).round().astype(int).tolist()
        if min(height, width) * self.mpp < MIN_SIDE_UM:
            raise InputError(f"{path}: {shape[1]} x {shape[0]} px is too small; the minimum side is {MIN_SIDE_UM} µm")
        if image_mpp is None and self.unscaled_shapes is not None and shape not in self.unscaled_shapes:
            raise InputError(
                f"{path}: the scale is unknown: the file states no resolution, and {shape[1]} x {shape[0]} px is not "
                "a size of the training patches; specify µm per pixel with --set mpp=VALUE "
                "(about 0.25 for a 40x scan, 0.5 for 20x, 1 for 10x)"
            )
        if zoom.max() > MAX_UPSAMPLING_FACTOR:
            raise InputError(f"{path}: {zoom.max() * self.mpp:.3g} µm per pixel is too coarse for mpp={self.mpp:g}")
        if np.abs(zoom - 1).max() <= LEVEL_TOLERANCE:
            return patch
        return torch.from_numpy(resize_rgb(patch.numpy(), (height, width)))


class LoadPatchd(DictionaryTransform):
    """Dictionary form of `LoadPatch`. It uses the item's ``centre`` and ``mpp``, where it has them."""

    def __init__(
        self,
        keys: KeysCollection,
        mpp: float,
        size: int,
        allow_missing_keys: bool = False,
        unscaled_shapes: Sequence[Sequence[int]] | None = None,
        normalizer: StainNormalizer | None = None,
    ) -> None:
        super().__init__(keys, LoadPatch(mpp, size, unscaled_shapes, normalizer), allow_missing_keys)

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> torch.Tensor:
        return self.transform(data[key], data.get("centre"), data.get("mpp"))


@lru_cache(maxsize=MAX_OPEN_SLIDES)
def _open_cached_slide(
    path: Path, mpp: float, slide_mpp: float | None, normalizer: StainNormalizer | None, cache_key: tuple[int, int]
) -> ScaledSlide:
    """Cache open slides, as opening is slower than reading a patch. `cache_key` is the process ID and the mtime."""
    return NormalizedSlide(open_slide(path), mpp, slide_mpp, normalizer)
