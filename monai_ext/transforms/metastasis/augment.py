"""Augmentation of small H&E patches.

`RandOrientedCrop` is about 7 times as fast as MONAI's `RandAffine`.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Randomizable, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.ops.stain.pixels import convert_to_unit_range
from monai_ext.transforms.dictionary import RandDictionaryTransform
from monai_ext.transforms.stain.augment import RandColorTransform
from monai_ext.transforms.stain.rgb import BACKENDS

__all__ = ["RandOrientedCrop", "RandOrientedCropd", "RandScannerJitter", "RandScannerJitterd"]

BICUBIC_RADIUS = 2
# Ruifrok and Johnston's optical densities of hematoxylin, eosin and DAB, as columns.
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
UNMIX = np.linalg.inv(STAINS)
LOG_LEVELS = np.log(np.arange(256) / 255 + 1 / 256)
# The maximum change per stain, of all stains, per channel, of channel mixing, of illumination and of blur.
MAX_CHANGES = np.repeat([0.3, 0.3, 0.15, 0.08, 0.06, 1.0], [3, 1, 3, 9, 3, 1])


class RandOrientedCrop(Randomizable, Transform):
    """Crop a square near the center of a (C, H, W) patch, and apply one of the eight rotations and reflections.

    A patch that is too small is padded by reflection. One call replaces several of MONAI's transforms, which
    together would take longer than the network. It does not update a MetaTensor's affine.

    Args:
        size: the output size in pixels.
        shift: the maximum offset from the center in pixels, limited by the patch size.
        warp: if above 0, the square is also rotated by any angle, and each axis is scaled by up to this fraction.

    Attributes:
        span: the size of the central square from which pixels can be sampled.
    """

    backend = BACKENDS

    def __init__(self, size: int, shift: int = 0, warp: float = 0.0) -> None:
        if size < 1 or shift < 0 or not 0 <= warp < 1:
            raise InputError(f"expected size >= 1, shift >= 0 and 0 <= warp < 1, got {size}, {shift} and {warp}")
        self.size, self.shift, self.warp = size, shift, warp
        self.span = 2 * shift + (2 * math.ceil(size * (1 + warp) / 2**0.5 + BICUBIC_RADIUS) if warp else size)
        self._offsets, self._flips, self._matrix = np.zeros(2), np.zeros(3, bool), np.eye(2)

    def randomize(self, data: Any = None) -> None:
        self._offsets, self._flips = self.R.uniform(-1, 1, 2), self.R.rand(3) < 0.5
        angle, (common_scale, *axis_scales) = (
            self.R.uniform(0, np.pi / 2),
            self.R.uniform(-self.warp / 2, self.warp / 2, 3),
        )
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        self._matrix = rotation * (1 + common_scale + np.array(axis_scales))

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize()
        tile = convert_to_tensor(img, track_meta=False)
        margins = (np.array(tile.shape[1:]) - self.size) // 2
        offsets = self._offsets * margins.clip(0, self.shift)
        corner = margins + offsets.round().astype(int)
        tile = self._warp_tile(tile, offsets) if self.warp else self._crop_tile(tile, corner)
        tile = tile.flip([axis for axis in (1, 2) if self._flips[axis]])
        tile = tile.transpose(1, 2).contiguous() if self._flips[0] else tile
        return tile if type(img) is torch.Tensor else convert_to_dst_type(tile, img)[0]

    def _crop_tile(self, tile: torch.Tensor, corner: np.ndarray) -> torch.Tensor:
        for axis, start in enumerate(corner, 1):
            if 0 <= start <= tile.shape[axis] - self.size:
                tile = tile.narrow(axis, int(start), self.size)
                continue
            mirrored = np.pad(np.arange(tile.shape[axis]), self.size, "symmetric")[self.size + start :][: self.size]
            tile = tile.index_select(axis, torch.as_tensor(mirrored, device=tile.device))
        return tile

    def _warp_tile(self, tile: torch.Tensor, offsets: np.ndarray) -> torch.Tensor:
        extent = np.abs(self._matrix).sum(1)[::-1] * self.size / 2 + np.abs(offsets) + BICUBIC_RADIUS
        top, left = (np.array(tile.shape[1:]) / 2 - extent).astype(int).clip(0)
        pixels = tile[None, :, top : tile.shape[1] - top, left : tile.shape[2] - left]
        affine = np.column_stack([self._matrix * self.size, 2 * offsets[::-1]]) / np.array(pixels.shape[:1:-1])[:, None]
        if _supports_numba(tile):
            from monai_ext.ops.stain.patch_loops import warp_patch_bicubic

            array = np.ascontiguousarray(pixels.numpy()[0])
            return torch.from_numpy(warp_patch_bicubic(array, affine, self.size, array.min(), array.max()))
        pixels = pixels.float()
        grid = (_create_grid(self.size, pixels.device) @ pixels.new_tensor(affine.T)).view(1, self.size, self.size, 2)
        warped = functional.grid_sample(pixels, grid, "bicubic", "reflection", False)[0].clamp_(*pixels.aminmax())
        return (warped if tile.is_floating_point() else warped.round_()).to(tile.dtype)


def _supports_numba(tile: torch.Tensor) -> bool:
    return tile.is_cpu and tile.dtype == torch.uint8 and len(tile) == 3


@lru_cache(maxsize=8)
def _create_grid(size: int, device: torch.device) -> torch.Tensor:
    """Return the (size², 3) homogeneous coordinates (x, y, 1) of each pixel, with x and y from -1 to 1."""
    grid = functional.affine_grid(torch.eye(2, 3, device=device)[None], [1, 1, size, size], False)
    return functional.pad(grid.view(-1, 2), (0, 1), value=1.0)


class RandScannerJitter(RandColorTransform):
    """Simulate another laboratory by perturbing stain intensities, scanner colors and focus.

    The colors pass through one random matrix in optical density. Unlike `RandStainJitter` it estimates nothing,
    so it suits patches too small for that. It takes the same input as `StainNormalizer`.

    Args:
        prob: the probability that an image is changed.
        strength: from 0 to 1. At 1, each stain changes by up to 35%, and all of them by as much again.
        max_value: see `StainNormalizer`.
    """

    def __init__(self, prob: float = 1.0, strength: float = 0.7, max_value: float | None = None) -> None:
        super().__init__(prob, max_value, {"strength": strength}, repeats=len(MAX_CHANGES))

    def apply_draw(self, tile: torch.Tensor, draw: np.ndarray) -> torch.Tensor:
        stains, overall, channels, mixing, illumination, blur = np.split(draw * MAX_CHANGES, [3, 4, 7, 16, 19])
        matrix = (STAINS * np.exp(stains)) @ UNMIX * np.exp(overall + channels[:, None]) + mixing.reshape(3, 3)
        if _supports_numba(tile):
            from monai_ext.ops.stain.patch_loops import mix_and_blur

            tables = np.exp(matrix[..., None] * LOG_LEVELS + illumination[:, None, None] / 3, dtype=np.float32)
            return torch.from_numpy(mix_and_blur(tile.contiguous().numpy(), tables, blur[0]))
        logs = (convert_to_unit_range(tile) + 1 / 256).log_().flatten(1)
        logs = torch.addmm(logs.new_tensor(illumination[:, None]), logs.new_tensor(matrix), logs)
        transmittance = logs.exp_().view(tile.shape)
        padded = functional.pad(transmittance, (1, 1, 1, 1), "replicate")
        rows = padded[:, :-1] + padded[:, 1:]
        rows = rows[:, :-1] + rows[:, 1:]
        sums = rows[..., :-1] + rows[..., 1:]
        # A negative weight of the blurred image sharpens.
        return transmittance.lerp((sums[..., :-1] + sums[..., 1:]) / 16, float(blur[0])).clamp_(0, 1)


class RandOrientedCropd(RandDictionaryTransform):
    """Dictionary form of `RandOrientedCrop`. All keys get the same draw."""

    def __init__(
        self, keys: KeysCollection, size: int, shift: int = 0, warp: float = 0.0, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, RandOrientedCrop(size, shift, warp), allow_missing_keys)


class RandScannerJitterd(RandDictionaryTransform):
    """Dictionary form of `RandScannerJitter`. All keys get the same draw."""

    def __init__(
        self,
        keys: KeysCollection,
        prob: float = 1.0,
        strength: float = 0.7,
        max_value: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandScannerJitter(prob, strength, max_value), allow_missing_keys)
