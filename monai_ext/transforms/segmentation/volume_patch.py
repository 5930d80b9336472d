"""Class-balanced, warped training patches of a volume, at least 2.5 times as fast as ``RandAffine``."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Randomizable, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor, ensure_tuple_rep
from scipy.spatial.transform import Rotation
from torch.nn import functional

from monai_ext.data.datasets.volumes import sample_class_locations
from monai_ext.ops.warping import sample_grid, sample_smooth_noise
from monai_ext.transforms.dictionary import RandDictionaryTransform

__all__ = ["RandVolumePatch", "RandVolumePatchd"]

COARSE_PROB = 0.1


class RandVolumePatch(Randomizable, Transform):
    """Crop, flip, rotate, zoom and deform a random patch of a (C, X, Y, Z) volume in one resampling.

    Only the voxels that the patch covers are read, so the volume may be a memory map. A volume thinner than the patch
    gets a random position within it. The affine in its metadata is not updated.

    Args:
        size: the patch size in voxels.
        spacing: the voxel size, so that rotations preserve shapes.
        rotation: the maximum angle about each axis, in radians. If only one is nonzero, the slices along that axis are
            never interpolated.
        zoom: the maximum zoom, as a natural logarithm.
        elastic: the maximum standard deviation of the elastic displacement, as a fraction of `size`.
        warp_prob: the probability of rotating, zooming and deforming. Other patches are not interpolated.
        flip_axes: the axes that are flipped at random.
        foreground_prob: the probability of centering the patch near a class, chosen uniformly among those present. This
            requires the label of the dictionary form. With an empty label, the position is uniform.
        fill: the image value outside the volume. The label is padded with 0.
        mirror_pairs: pairs of class indices that are each other's left and right. Axis 0 is then flipped at random, and
            the label's classes are exchanged with it.
        coarse_factors: a tenth of the patches cover this many times `size` along each axis and are downsampled, which
            trains the coarse pass of `LocatingVolumeInferer`.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        spacing: Sequence[float] = (1.0, 1.0, 1.0),
        rotation: float | Sequence[float] = 0.25,
        zoom: float = 0.15,
        elastic: float = 0.03,
        warp_prob: float = 0.6,
        flip_axes: Sequence[int] = (),
        foreground_prob: float = 0.5,
        fill: float = 0.0,
        mirror_pairs: Sequence[Sequence[int]] = (),
        coarse_factors: Sequence[int] | None = None,
    ) -> None:
        self.size, self.spacing = np.array(ensure_tuple_rep(size, 3)), np.array(spacing, float)
        self.rotation = np.array(ensure_tuple_rep(rotation, 3))
        self.zoom, self.elastic, self.warp_prob = zoom, elastic, warp_prob
        self.flip_axes = sorted({0, *flip_axes}) if mirror_pairs else flip_axes
        self.foreground_prob, self.fill = foreground_prob, fill
        self.mirror_pairs, self.coarse_factors = mirror_pairs, coarse_factors

    def randomize(self, data: NdarrayOrTensor, locations: Sequence[np.ndarray] = ()) -> None:
        """Sample the patch parameters. `locations` holds (N, 3) voxel indices of each class present in the volume."""
        if data.ndim != 4:
            raise ValueError(f"expected a volume shaped (C, X, Y, Z), got {tuple(data.shape)}")
        random = self.R
        self._is_coarse = bool(self.coarse_factors) and random.rand() < COARSE_PROB
        self._size = size = self.size * self.coarse_factors if self._is_coarse else self.size
        size_difference, margin = np.array(data.shape[1:]) - size, size // 16
        min_start, max_start = np.minimum(size_difference, 0) - margin, np.maximum(size_difference, 0) + margin
        self._start = random.randint(min_start, max_start + 1)
        if len(locations) and random.rand() < self.foreground_prob:
            voxels = locations[random.randint(len(locations))]
            start = voxels[random.randint(len(voxels))] - size * random.uniform(0.2, 0.8, 3)
            # On an axis that the patch nearly spans, clipping would concentrate the start at its limits.
            start = start.round().clip(min_start, max_start).astype(int)
            self._start = np.where(size_difference > size / 4, start, self._start)
        self._flips = [axis + 1 for axis in self.flip_axes if random.rand() < 0.5]
        self._grid = None
        if random.rand() < self.warp_prob and not self._is_coarse:
            positions = self._sample_positions()
            low, high = (bound.numpy() for bound in positions.flatten(1).aminmax(dim=1))
            self._box = low, high = np.floor(low).astype(int), np.ceil(high).astype(int) + 1
            axes = zip(positions, (0.5 - low).tolist(), (2 / (high - low)).tolist(), strict=True)
            self._grid = torch.stack([axis.add_(shift).mul_(scale).sub_(1) for axis, shift, scale in axes][::-1], -1)

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True, is_label: bool = False) -> NdarrayOrTensor:
        if randomize:
            self.randomize(img)
        fill = 0.0 if is_label else self.fill
        if self._grid is None:
            patch = _crop_and_pad(img, self._start, self._start + self._size, fill)
        else:
            patch = sample_grid(_crop_and_pad(img, *self._box, fill), self._grid, is_label)
        if self._is_coarse:  # the maximum keeps a class that is thinner than a coarse voxel
            pool = functional.max_pool3d if is_label else functional.avg_pool3d
            patch = pool(patch, (self._size // self.size).tolist())
        patch = patch.flip(self._flips) if self._flips else patch
        if is_label and 1 in self._flips:
            for left, right in self.mirror_pairs:
                patch = torch.where((patch == left) | (patch == right), left + right - patch, patch)
        return convert_to_dst_type(patch, img, dtype=None if is_label else torch.float32)[0]

    def _sample_positions(self) -> torch.Tensor:
        """Sample the (3, *size) position in the volume of each voxel of the patch."""
        random, size = self.R, self.size
        # An axis that no rotation affects, such as a thick-slice axis, is not resampled.
        is_warped = (self.rotation.sum() > self.rotation) | ~self.rotation.any()
        rotation_matrix = Rotation.from_euler("xyz", random.uniform(-1, 1, 3) * self.rotation).as_matrix()
        scale = np.exp(self.zoom * is_warped * (random.uniform(-1, 1) + random.uniform(-1, 1, 3) / 2))
        matrix = torch.tensor(rotation_matrix * scale * self.spacing / self.spacing[:, None]).float()
        amplitude = torch.tensor(self.elastic * is_warped * size * random.rand()).float()
        positions = sample_smooth_noise(random, 3, 4, tuple(size.tolist())) * amplitude[:, None, None, None]
        x, y, z = (
            matrix[:, axis, None] * (torch.arange(length) - (length - 1) / 2) for axis, length in enumerate(size)
        )
        x = x + torch.tensor(self._start + (size - 1) / 2).float()[:, None]
        return positions.add_(x[:, :, None, None] + y[:, None, :, None]).add_(z[:, None, None, :])


def _crop_and_pad(volume: NdarrayOrTensor, start: np.ndarray, stop: np.ndarray, fill: float) -> torch.Tensor:
    low, high = (bound.clip(0, volume.shape[1:]) for bound in (start, stop))
    region = volume[(slice(None), *map(slice, low.tolist(), high.tolist()))]
    region = region.copy() if isinstance(region, np.ndarray) else region
    values = convert_to_tensor(region, torch.float32, track_meta=False)
    leading_padding = (low - start).clip(0, stop - start)
    padding = np.stack([leading_padding, stop - start - leading_padding - (high - low)], axis=1)
    return functional.pad(values, padding[::-1].ravel().tolist(), value=fill)


class RandVolumePatchd(RandDictionaryTransform):
    """Dictionary form of `RandVolumePatch`. ``label_key``, if among the keys, holds class indices.

    Class voxels come from the item's ``locations``, as `VolumeCacheDataset` provides them, or else from the label.
    """

    def __init__(
        self,
        keys: KeysCollection,
        size: int | Sequence[int],
        label_key: str = "label",
        spacing: Sequence[float] = (1.0, 1.0, 1.0),
        rotation: float | Sequence[float] = 0.25,
        zoom: float = 0.15,
        elastic: float = 0.03,
        warp_prob: float = 0.6,
        flip_axes: Sequence[int] = (),
        foreground_prob: float = 0.5,
        fill: float = 0.0,
        allow_missing_keys: bool = False,
        mirror_pairs: Sequence[Sequence[int]] = (),
        coarse_factors: Sequence[int] | None = None,
    ) -> None:
        warping = spacing, rotation, zoom, elastic, warp_prob
        transform = RandVolumePatch(size, *warping, flip_axes, foreground_prob, fill, mirror_pairs, coarse_factors)
        super().__init__(keys, transform, allow_missing_keys)
        self.label_key = label_key

    def draw(self, data: Mapping[Hashable, Any], first_key: Hashable) -> None:
        locations = data.get("locations")
        if locations is None and self.label_key in self.keys and self.label_key in data:
            label = convert_to_tensor(data[self.label_key]).cpu().numpy()[0]
            locations = sample_class_locations(label.astype(np.int16))
        self.transform.randomize(data[first_key], list((locations or {}).values()))

    def apply(self, data: Mapping[Hashable, Any], key: Hashable) -> Any:
        return self.transform(data[key], randomize=False, is_label=key == self.label_key)
