"""The hue-saturation-density (HSD) color space of van der Laak et al. (2000), for (..., 3, H, W) images."""

import torch

from monai_ext.ops.stain.class_formulas import convert_density_to_hsd, convert_hsd_to_density
from monai_ext.ops.stain.pixels import compute_optical_density

__all__ = ["hsd_to_rgb", "rgb_to_hsd"]


def rgb_to_hsd(rgb: torch.Tensor) -> torch.Tensor:
    """Convert RGB to (cx, cy, D): two density-invariant chroma channels and the mean optical density D."""
    return torch.stack(convert_density_to_hsd(*compute_optical_density(rgb).unbind(-3)), -3)


def hsd_to_rgb(hsd: torch.Tensor) -> torch.Tensor:
    """Convert (cx, cy, D) to floating-point RGB, clipped to [0, 1]."""
    densities = torch.stack(convert_hsd_to_density(*hsd.unbind(-3)), -3)
    return ((torch.exp(-densities) * 256 - 1) / 255).clamp(0, 1)
