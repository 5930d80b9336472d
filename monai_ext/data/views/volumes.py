"""View a volume in RAS order and at a model's spacing, regardless of how it is stored."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from nibabel import orientations

from monai_ext.data.readers.integrity import MAX_VALUES
from monai_ext.data.views.geometry import MAX_RESAMPLING_FACTOR, decompose_affine, make_spacing_error, round_size
from monai_ext.ops import SlabResampler
from monai_ext.utils.errors import InputError

__all__ = ["VolumeView"]

SLAB_VALUES = 2**23


class VolumeView:
    """Reorient a volume's axes to the nearest of right, anterior and superior. An oblique grid stays oblique.

    The view reads and writes slabs along the first of these axes, so a large volume is never copied whole.

    Args:
        size: the stored size, (X, Y, Z).
        affine: the affine from stored voxels to RAS.
        mm_per_unit: the length of the affine's unit in mm, or None if the voxel size is unknown.

    Attributes:
        size: the size in RAS order.
        spacing: the voxel size in mm, in RAS order, or None.
    """

    def __init__(self, size: Sequence[int], affine: Any = None, mm_per_unit: float | None = None) -> None:
        if len(size) != 3:
            raise InputError(f"the model requires a 3D volume, got an image of size {tuple(size)}")
        stored_affine, orientation, stored_spacing = decompose_affine(affine)
        self._order = np.argsort(orientation[:, 0]).tolist()
        self._flips = [int(axis) + 1 for axis, direction in orientation if direction < 0]
        self._affine = stored_affine @ orientations.inv_ornt_aff(orientation, size)
        self.size = [int(size[axis]) for axis in self._order]
        self.spacing = stored_spacing[self._order] * mm_per_unit if mm_per_unit else None

    @classmethod
    def of(cls, image: torch.Tensor) -> "VolumeView":
        """Create the view of a channel-first `image`. A MetaTensor from another loader is assumed to be in mm."""
        meta = getattr(image, "meta", {})
        return cls(image.shape[1:], meta.get("affine"), meta.get("mm_per_unit", 1.0 if meta else None))

    def working_size(self, spacing: Sequence[Sequence[float]] | None) -> list[int]:
        """Compute the size at which the model receives this volume.

        `spacing` gives the minimum, target and maximum voxel size in mm for each axis. An axis within its range is not
        resampled, because resampling blurs; any other is resampled to the target.
        """
        return compute_size_at_spacing(self.size, self.spacing, spacing)

    def working_affine(self, size: Sequence[int]) -> np.ndarray:
        """Compute the affine of this volume after reorienting to RAS and resampling to `size`."""
        ratios = np.divide(self.size, size)
        scaling = np.diag([*ratios, 1.0])
        scaling[:3, 3] = (ratios - 1) / 2
        return self._affine @ scaling

    def read(self, tensor: torch.Tensor, start: int = 0, stop: int | None = None) -> torch.Tensor:
        """Read the rows `start` to `stop` of a channel-first `tensor` on this grid, in RAS order."""
        rows = self._select_rows(tensor, start, self.size[0] if stop is None else stop)
        return rows.flip(self._flips) if self._flips else rows

    def to_stored_order(self, values: Sequence[Any] | np.ndarray) -> list[Any]:
        """Reorder one value per RAS axis to the order of the stored axes."""
        return [values[axis] for axis in np.argsort(self._order)]

    def turned(self, values: np.ndarray) -> np.ndarray:
        """Reorient a channel-first array on this grid to RAS order, without copying it."""
        return np.flip(values.transpose(0, *(axis + 1 for axis in self._order)), tuple(self._flips))

    def write(self, tensor: torch.Tensor, start: int, slab: torch.Tensor) -> None:
        """Write `slab` into `tensor` from the row `start`; the inverse of `read`."""
        self._select_rows(tensor, start, start + slab.shape[1]).copy_(slab.flip(self._flips) if self._flips else slab)

    def resampled(
        self, tensor: torch.Tensor, size: Sequence[int], rows: slice, prepare: Callable = torch.Tensor.float
    ) -> torch.Tensor:
        """Read `rows` of `tensor` in RAS order, resampled to `size`. `prepare` converts stored values to floats."""
        resampler, stop = SlabResampler(self.size, size), min(rows.stop, size[0])
        slab = self.read(tensor, *resampler.rows_needed(rows.start, stop))
        return resampler(prepare(slab.contiguous()), rows.start, stop)

    def _select_rows(self, tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        permuted = tensor.as_subclass(torch.Tensor).permute(0, *(axis + 1 for axis in self._order))
        return permuted[:, self.size[0] - stop : self.size[0] - start] if 1 in self._flips else permuted[:, start:stop]


def compute_size_at_spacing(size: Sequence[int], voxel_mm: Any, spacing: Sequence[Sequence[float]] | None) -> list[int]:
    """Compute `VolumeView.working_size` for a volume of `size` with the voxel size `voxel_mm`, which may be None."""
    if spacing is None or voxel_mm is None:
        return list(size)
    (minimum, target, maximum), voxel_mm = np.transpose(spacing), np.asarray(voxel_mm)
    ratios = np.where((voxel_mm >= minimum) & (voxel_mm <= maximum), 1, voxel_mm / target)
    resampled_size = round_size(np.multiply(size, ratios))
    if np.abs(np.log(ratios)).mean() > np.log(MAX_RESAMPLING_FACTOR) or math.prod(resampled_size) > MAX_VALUES:
        raise make_spacing_error(voxel_mm, target)
    return resampled_size


def split_into_slabs(start: int, stop: int, values_per_row: float) -> Iterator[slice]:
    """Split the rows `start` to `stop` into slabs of at most `SLAB_VALUES` values, or of one row."""
    step = max(1, int(SLAB_VALUES / values_per_row))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))
