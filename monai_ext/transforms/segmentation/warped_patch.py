"""Crop, flip, rotate, zoom and deform a 2D patch in one resampling, about 5 times as fast as ``RandAffine``."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Randomizable, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor

from monai_ext.ops.warping import interpolate_knots, sample_grid
from monai_ext.transforms.dictionary import RandDictionaryTransform

__all__ = ["RandWarpedPatch", "RandWarpedPatchd"]


class RandWarpedPatch(Randomizable, Transform):
    """Extract a random training patch from a (C, H, W) image. The affine in its metadata is not updated.

    Args:
        size: the side length of the patch in pixels. Outside the image, the border is replicated.
        rotation: the maximum angle, in radians.
        zoom: the maximum zoom, as a natural logarithm.
        elastic: the maximum standard deviation of the elastic displacement, as a fraction of `size`.
        flip: flip each axis at random.
        lesion_prob: the probability of centering the patch near a lesion, if the dictionary form has a label.
    """

    def __init__(
        self,
        size: int,
        rotation: float = 0.5,
        zoom: float = 0.3,
        elastic: float = 0.03,
        flip: bool = True,
        lesion_prob: float = 0.5,
    ) -> None:
        self.size, self.rotation, self.zoom, self.elastic = size, rotation, zoom, elastic
        self.flip, self.lesion_prob = flip, lesion_prob
        steps = np.linspace(-1, 1, 5) * (size - 1) / 2
        self._knots = np.stack(np.meshgrid(steps, steps), axis=-1)

    def randomize(self, data: NdarrayOrTensor, label: NdarrayOrTensor | None = None) -> None:
        if data.ndim != 3:
            raise ValueError(f"expected an image shaped (C, H, W), got {tuple(data.shape)}")
        random, extent = self.R, np.array(data.shape[:0:-1])
        max_offset = np.maximum(extent / 2 - 3 * self.size / 8, extent / 16)
        center = extent / 2 + random.uniform(-max_offset, max_offset)
        if label is not None and random.rand() < self.lesion_prob:
            lesion_indices = np.flatnonzero(convert_to_tensor(label, track_meta=False)[0].cpu().numpy() > 0)
            if len(lesion_indices):
                pixel = np.divmod(lesion_indices[random.randint(len(lesion_indices))], extent[0])
                center = pixel[::-1] + random.uniform(-1, 1, 2) * self.size / 3
                center = center.clip(extent / 2 - max_offset, extent / 2 + max_offset)
        angle = random.uniform(-1, 1) * self.rotation
        scale = np.exp(self.zoom * (random.uniform(-1, 1) + random.uniform(-1, 1, 2) / 3))
        if self.flip:
            scale *= random.choice([-1, 1], 2)
        matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scale
        shifts = random.randn(2, 5, 5).transpose(1, 2, 0) * (self.elastic * self.size * random.rand())
        # Whole or half pixels, so that an unwarped patch is an exact crop.
        center = np.round(center - self.size / 2) + self.size / 2
        # Transforming only the knots suffices, because linear interpolation preserves an affine map.
        knots = (self._knots @ matrix + shifts + center) * (2 / extent) - 1
        self._grid = interpolate_knots(knots.transpose(2, 0, 1), (self.size, self.size)).permute(1, 2, 0).contiguous()

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True, is_label: bool = False) -> NdarrayOrTensor:
        if randomize:
            self.randomize(img)
        patch = sample_grid(convert_to_tensor(img, torch.float32, track_meta=False), self._grid, is_label, "border")
        return convert_to_dst_type(patch, img, dtype=None if is_label else torch.float32)[0]


class RandWarpedPatchd(RandDictionaryTransform):
    """Dictionary form of `RandWarpedPatch`. ``label_key``, if among the keys, holds class indices."""

    def __init__(
        self,
        keys: KeysCollection,
        size: int,
        label_key: str = "label",
        rotation: float = 0.5,
        zoom: float = 0.3,
        elastic: float = 0.03,
        flip: bool = True,
        lesion_prob: float = 0.5,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, RandWarpedPatch(size, rotation, zoom, elastic, flip, lesion_prob), allow_missing_keys)
        self.label_key = label_key

    def draw(self, data: Mapping[Hashable, Any], first_key: Hashable) -> None:
        self.transform.randomize(data[first_key], data.get(self.label_key) if self.label_key in self.keys else None)

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> Any:
        return self.transform(data[key], randomize=False, is_label=key == self.label_key)
