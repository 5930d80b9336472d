"""The geometry that the slice and volume views share: orientation, voxel size and the limits of resampling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nibabel import orientations

from monai_ext.utils.errors import InputError

SPACING_TOLERANCE = 1.35  # the largest spacing ratio that the zoom augmentation covers
MAX_RESAMPLING_FACTOR = 16


def decompose_affine(affine: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `affine` as an array (the identity for None), its nibabel orientation, and the spacing of each axis."""
    affine = np.eye(4) if affine is None else np.asarray(affine)
    return affine, orientations.io_orientation(affine), np.linalg.norm(affine[:3, :3], axis=0)


def round_size(lengths: np.ndarray) -> list[int]:
    """Round resampled `lengths` to a size of at least one pixel per axis."""
    return [max(1, round(length)) for length in lengths]


def make_spacing_error(actual_mm: Sequence[float] | np.ndarray, model_mm: Sequence[float] | np.ndarray) -> InputError:
    """Build the error for an image whose spacing would require an implausible resampling."""
    actual, expected = (" x ".join(f"{mm:.3g}" for mm in spacing) for spacing in (actual_mm, model_mm))
    return InputError(f"spacing {actual} mm is too far from the model's {expected} mm; check the unit in the header")
