"""The parameters of one Gaussian kernel of the pairwise potential."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

__all__ = ["GaussianKernel"]

MAX_WEIGHT = 1e12  # above any practical weight, and below float32 overflow


@dataclass(frozen=True, eq=False)
class GaussianKernel:
    """``weight * exp(-|p_i - p_j|^2 / 2 sigma^2 - |f_i - f_j|^2 / 2 feature_sigma^2)`` between cells i and j.

    Args:
        weight: the strength of the Potts penalty, as pydensecrf's ``compat``. A tensor receives gradients.
        sigma: the width in cells: a number, or one for each spatial axis.
        features: (channels, *spatial). Without them the kernel only smooths.
        feature_sigma: the width in the features' units: a number, or one for each channel.
    """

    weight: float | torch.Tensor
    sigma: float | Sequence[float]
    features: np.ndarray | torch.Tensor | None = None
    feature_sigma: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        weight = _to_floats(self.weight)
        if len(weight) != 1 or not 0 <= weight[0] <= MAX_WEIGHT:
            raise ValueError(f"weight must be a number from 0 to {MAX_WEIGHT:g}, got {self.weight!r}")
        for name in ("sigma", "feature_sigma"):
            widths = _to_floats(getattr(self, name))
            if not widths or not all(0 < width < math.inf for width in widths):
                raise ValueError(f"{name} must be one or more finite numbers above 0, got {getattr(self, name)!r}")


def broadcast_widths(widths: float | Sequence[float], count: int, name: str, item: str) -> tuple[float, ...]:
    """Broadcast `widths` to `count` values. An error names the parameter `name` and the axis type `item`."""
    numbers = _to_floats(widths)
    if len(numbers) not in (1, count):
        raise ValueError(f"{name} must be one number or one for each {item} ({count}), got {len(numbers)}")
    return numbers * (count // len(numbers))


def _to_floats(value: Any) -> tuple[float, ...]:
    """Convert a number or a flat sequence of numbers to a tuple. Return an empty tuple for any other `value`."""
    array = np.asarray(value.tolist() if isinstance(value, torch.Tensor) else value)
    return tuple(map(float, array.flat)) if array.dtype.kind in "iuf" and array.ndim < 2 else ()
