"""Smooth random fields and grid sampling, for spatial and intensity augmentation."""

from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional


def sample_smooth_noise(
    random: np.random.RandomState, channels: int, knot_count: int, size: tuple[int, ...]
) -> torch.Tensor:
    """Sample a (channels, *size) field that interpolates standard normal values at `knot_count` knots per axis."""
    return interpolate_knots(random.randn(channels, *[knot_count] * len(size)), size)


def interpolate_knots(knots: np.ndarray, size: tuple[int, ...]) -> torch.Tensor:
    """Interpolate channel-first `knots` linearly to `size`, with aligned corners."""
    values = torch.from_numpy(knots).float()
    for length in size:  # one axis at a time, which in 3D is many times faster than `interpolate`
        values = values.movedim(1, -1) @ _compute_knot_weights(values.shape[1], length)
    return values


@lru_cache
def _compute_knot_weights(knot_count: int, length: int) -> torch.Tensor:
    return functional.interpolate(torch.eye(knot_count)[None], length, mode="linear", align_corners=True)[0]


def sample_grid(values: torch.Tensor, grid: torch.Tensor, is_label: bool, padding: str = "zeros") -> torch.Tensor:
    """Interpolate a channel-first image, or class indices if `is_label`, at the positions of a `grid_sample` grid."""
    grid = grid.to(values.device)
    if not is_label:
        return functional.grid_sample(values[None], grid[None], padding_mode=padding, align_corners=False)[0]
    # Interpolating one-hot channels gives smooth boundaries, unlike nearest-neighbor sampling.
    min_class, max_class = map(int, values.aminmax())  # an ignored pixel has a negative index
    if min_class >= 0 and max_class <= 1:
        foreground = sample_grid(values, grid, False, padding) if max_class else grid.new_zeros(1, *grid.shape[:-1])
        return (foreground > 0.5).long()
    classes = (values.flatten().long() - min_class).bincount().nonzero()[:, 0] + min_class
    classes = classes[classes != 0]
    fractions = sample_grid((values == classes.reshape(-1, *[1] * (values.ndim - 1))).float(), grid, False, padding)
    max_fraction, result = 1 - fractions.sum(0), classes.new_zeros(fractions.shape[1:])
    for index, fraction in zip(classes, fractions, strict=True):
        result.masked_fill_(fraction > max_fraction, index)
        max_fraction = max_fraction.maximum(fraction)
    return result[None]
