"""The isotropic grid on which the needle networks process a volume."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nibabel.affines import voxel_sizes

from monai_ext.data.views.volumes import VolumeView
from monai_ext.ops import SlabResampler
from monai_ext.ops.needle.grids import VIEW_AXES
from monai_ext.ops.needle.shape import BeamAxis, get_beam_index
from monai_ext.utils.errors import InputError

MAX_WORKING_VOXELS = 2**27
MIN_SIDE_MM, MAX_VOXEL_MM = 4.0, 2.5
SPACING_TOLERANCE = 0.04


def get_affine_in_mm(image: Any, spacing: float | None = None) -> np.ndarray:
    """Return the affine from the voxels of `image` to RAS in mm. An isotropic `spacing` in mm overrides it."""
    if spacing is not None:
        return np.diag([spacing, spacing, spacing, 1.0])
    scale = getattr(image, "meta", {}).get("mm_per_unit", 1.0)
    if not scale or not hasattr(image, "affine"):
        raise InputError("image has no voxel size; expected a NIfTI, NRRD, MHA or DICOM volume")
    affine = image.affine.cpu().numpy().reshape(-1, 4, 4)[0]
    if image.meta.get("unit") == "unknown" and (abs(affine[:3, :3]) == np.eye(3)).all():
        raise InputError("voxel size is missing (exactly 1, with no unit); set it in the file header")
    return np.diag([float(scale)] * 3 + [1.0]) @ affine


def check_beam_axis(beam_axis: Any) -> BeamAxis:
    """Return `beam_axis`, or raise `InputError` unless it is a voxel axis or None."""
    if beam_axis is not None and str(beam_axis) not in ("0", "1", "2", "0-", "1-", "2-"):
        raise InputError(
            f"beam_axis must be 0, 1 or 2, or 0-, 1- or 2- if depth decreases with the index; got {beam_axis!r}"
        )
    return beam_axis


def check_max_needles(max_needles: Any) -> int:
    """Return `max_needles`, or raise `InputError` unless it is a positive integer."""
    if not isinstance(max_needles, int) or max_needles < 1:
        raise InputError(f"max_needles must be a positive integer, got {max_needles!r}")
    return max_needles


class WorkingGrid:
    """An isotropic grid with a volume's extent and axes, permuted so that the beam axis, if any, is first.

    Args:
        shape: the (X, Y, Z) shape of the volume.
        affine: the affine from the volume's voxels to mm.
        spacing: the working voxel size, in mm. An axis within 4% of it is not resampled.
        beam_axis: voxel axis of the ultrasound beam, or None.

    Attributes:
        affine: the affine from working voxels to mm.
    """

    def __init__(self, shape: Sequence[int], affine: np.ndarray, spacing: float, beam_axis: BeamAxis = None) -> None:
        if not 0.05 <= spacing <= MAX_VOXEL_MM:
            raise InputError(f"spacing must be from 0.05 to {MAX_VOXEL_MM} mm, got {spacing!r}")
        # Without an affine, the view keeps the stored axis order, in which `beam_axis` is defined.
        view, sizes = VolumeView(shape), voxel_sizes(affine)
        self.shape, extent = list(shape), sizes * shape
        size = np.where(abs(sizes / spacing - 1) < SPACING_TOLERANCE, shape, np.rint(extent / spacing))
        self.size = [int(side) for side in size]
        description = f"volume extent is {' x '.join(f'{side:.3g}' for side in extent)} mm"
        if extent.min() < MIN_SIDE_MM:
            raise InputError(f"{description}; expected at least {MIN_SIDE_MM:g} mm per axis. Check the voxel size")
        if sizes.max() > MAX_VOXEL_MM:
            raise InputError(f"voxel size {sizes.max():.3g} mm is too coarse; the maximum is {MAX_VOXEL_MM} mm")
        if math.prod(self.size) > MAX_WORKING_VOXELS:
            raise InputError(f"{description}, over 2^27 voxels at spacing {spacing:g} mm. Check the voxel size")
        self.order = VIEW_AXES[get_beam_index(check_beam_axis(beam_axis))]
        self.affine = (affine @ view.working_affine(self.size))[:, [*self.order, 3]]

    def resample_to_working_grid(self, volume: torch.Tensor) -> torch.Tensor:
        """Resample an (X, Y, Z) `volume` to the working grid."""
        return SlabResampler(self.shape, self.size)(volume[None])[0].permute(self.order).contiguous()

    def resample_to_original_grid(self, values: torch.Tensor) -> torch.Tensor:
        """Resample `values` from the working grid to the volume's original grid."""
        return SlabResampler(self.size, self.shape)(values.permute(np.argsort(self.order).tolist())[None])[0]
