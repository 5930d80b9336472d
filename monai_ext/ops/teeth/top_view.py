"""Render a jaw as a small depth image."""

import torch
from torch import Tensor
from torch.nn import functional

VIEW_PIXELS = 64
VIEW_MM = 96.0
VIEW_SPACING = 0.7  # point spacing in mm at which a surface leaves no pixel empty
MAX_DEPTH = 30.0


def render_top_view(points: Tensor) -> tuple[Tensor, Tensor]:
    """Project `points` (N, 3), spaced `VIEW_SPACING` mm apart, along the z axis into an image centered on their mean.

    Returns:
        The image (3, 64, 64) of occupancy, height and height relative to the neighboring pixels; and, at half that
        resolution, the index of each pixel's highest point, or -1.
    """
    x, y, z = points.T.contiguous()
    column, row = (((axis - axis.mean()) * (VIEW_PIXELS / VIEW_MM) + VIEW_PIXELS / 2).floor_() for axis in (x, y))
    is_in_view = (torch.minimum(column, row) >= 0) & (torch.maximum(column, row) < VIEW_PIXELS)
    pixel = torch.where(is_in_view, row * VIEW_PIXELS + column, VIEW_PIXELS**2).long()
    height = points.new_full((VIEW_PIXELS**2 + 1,), -torch.inf).scatter_reduce_(0, pixel, z, "amax")
    top_indices = (z == height.index_select(0, pixel)).nonzero()[:, 0]
    highest = pixel.new_full(height.shape, -1).scatter_reduce_(0, pixel[top_indices], top_indices, "amax")
    height = height[:-1].view(1, VIEW_PIXELS, VIEW_PIXELS)
    coarse_pixels = functional.max_pool2d(height, 2, return_indices=True)[1][0]
    is_occupied = height.isfinite()
    peak_height = height.flatten().topk(20).values[-1].nan_to_num(neginf=0)  # the maximum may be an outlier
    normalized_height = torch.where(is_occupied, 1 + (height - peak_height).clamp(-MAX_DEPTH, 5) / MAX_DEPTH, 0)
    sums = functional.avg_pool2d(torch.cat([normalized_height, is_occupied]), 3, 1, 1)
    local_contrast = ((normalized_height - sums[:1] / sums[1:].clamp_min(1e-6)) * MAX_DEPTH).tanh() * is_occupied
    return torch.cat([is_occupied, 3 * normalized_height, 2 * local_contrast]), highest[coarse_pixels]


def compute_normal_sign(points: Tensor, normals: Tensor) -> int:
    """Return 1 if the `normals` of a surface in the arch frame point outward (up, where visible), otherwise -1."""
    visible_indices = render_top_view(points)[1]
    return -1 if normals[visible_indices[visible_indices >= 0], 2].sum() < 0 else 1
