"""View a 2D image or a volume as a stack of 2D slices."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from monai_ext.data.views.geometry import (
    MAX_RESAMPLING_FACTOR,
    SPACING_TOLERANCE,
    decompose_affine,
    make_spacing_error,
    round_size,
)

__all__ = ["SliceView"]

THICK_SLICE_RATIO = 1.5


class SliceView:
    """Slice a volume in its acquisition plane, or axially if it is isotropic, regardless of the stored axis order.

    Args:
        size: the spatial size: (H, W) or (X, Y, Z).
        affine: the voxel-to-RAS affine of a volume.
        mm_per_unit: the length of the affine's unit in mm, or None if the pixel size is unknown.

    Attributes:
        voxel_mm: the voxel size along each stored axis, or None.
        pixel_mm: the pixel size along the rows and columns of a slice, or None.
    """

    def __init__(self, size: tuple[int, ...], affine: Any = None, mm_per_unit: float | None = None) -> None:
        self.order: list[int] = []
        self.flips: list[int] = []
        self.voxel_mm: np.ndarray | None = None
        self.pixel_mm: np.ndarray | None = None
        if len(size) == 2:
            return
        _, orientation, spacing = decompose_affine(affine)
        world_axis, direction = orientation.T
        if 1 in size:
            slice_axis = size.index(1)
        elif spacing.max() > THICK_SLICE_RATIO * np.median(spacing):
            slice_axis = int(spacing.argmax())
        else:
            slice_axis = int(world_axis.argmax())
        plane_axes = sorted({0, 1, 2} - {slice_axis}, key=lambda axis: -world_axis[axis])
        self.order = [slice_axis + 1, 0, plane_axes[0] + 1, plane_axes[1] + 1]
        self.flips = [position - 2 for position, axis in enumerate(plane_axes) if direction[axis] > 0]
        if mm_per_unit:
            self.voxel_mm = spacing * mm_per_unit
            self.pixel_mm = self.voxel_mm[plane_axes]

    @classmethod
    def of(cls, image: torch.Tensor) -> "SliceView":
        """Create the view of a channel-first `image`, using its metadata if present."""
        meta = getattr(image, "meta", {})
        return cls(tuple(image.shape[1:]), meta.get("affine"), meta.get("mm_per_unit"))

    def slices(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a writable (N, C, rows, columns) view of a channel-first `tensor` on this grid."""
        values = tensor.as_subclass(torch.Tensor)
        return values.permute(self.order) if self.order else values[None]

    def upright(self, slices: torch.Tensor) -> torch.Tensor:
        """Flip `slices` to the radiological display convention. The operation is its own inverse."""
        return slices.flip(self.flips) if self.flips else slices

    def working_size(
        self, size: tuple[int, ...], zoom: float = 1.0, spacing: float | None = None, side: int | None = None
    ) -> list[int]:
        """Compute the size at which the model receives slices of `size`.

        Slices are scaled by `zoom`, and resampled to `spacing` in mm if theirs differs by more than
        `SPACING_TOLERANCE`. If `side` is given, every slice is resized to a square of that length instead.
        """
        if side:
            return [side, side]
        factors = np.ones(2)
        if spacing and self.pixel_mm is not None:
            ratios = self.pixel_mm / spacing
            if (log_ratio := np.abs(np.log(ratios)).max()) > np.log(MAX_RESAMPLING_FACTOR):
                raise make_spacing_error(self.pixel_mm, [spacing, spacing])
            factors = ratios if log_ratio > np.log(SPACING_TOLERANCE) else factors
        return round_size(np.multiply(size, factors) * zoom)


def resize_slices(slices: torch.Tensor, size: list[int]) -> torch.Tensor:
    """Resize (N, C, H, W) `slices` bilinearly, with antialiasing when downsampling."""
    if list(slices.shape[2:]) == size:
        return slices
    return functional.interpolate(slices, size, mode="bilinear", antialias=size[0] < slices.shape[2])


def add_context(slices: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Concatenate `slices` with the minimum and maximum of their neighbors, which is invariant to the slice order."""
    return torch.cat([slices, before.minimum(after), before.maximum(after)], dim=-3)
