"""CIELAB (D65) conversion of (..., 3, H, W) images. Unlike scikit-image's, it is differentiable and runs on GPUs."""

import numpy as np
import torch

from monai_ext.ops.stain.formulas import (
    LAB_TO_ROOTS,
    ROOTS_TO_LAB,
    apply_affine,
    convert_lab_roots_to_rgb,
    convert_rgb_to_lab_roots,
)
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.pixels import convert_to_unit_range

__all__ = ["lab_to_rgb", "rgb_to_lab"]

_NO_PARAMETERS = np.zeros(1)


def rgb_to_lab(rgb: torch.Tensor) -> torch.Tensor:
    """Convert sRGB to CIELAB, with L in [0, 100]."""
    roots = map_pixels(convert_rgb_to_lab_roots, convert_to_unit_range(rgb).movedim(-3, 0), _NO_PARAMETERS)
    return torch.stack(apply_affine(roots.unbind(), ROOTS_TO_LAB.ravel().tolist()), -3)


def lab_to_rgb(lab: torch.Tensor) -> torch.Tensor:
    """Convert CIELAB to floating-point sRGB, clipped to [0, 1]."""
    roots = torch.stack(apply_affine(lab.unbind(-3), LAB_TO_ROOTS.ravel().tolist()))
    return map_pixels(convert_lab_roots_to_rgb, roots, _NO_PARAMETERS).movedim(0, -3).clamp(0, 1)
