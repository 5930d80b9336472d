"""Resample a volume slab by slab, which `torch.nn.functional.interpolate` cannot, to bound the memory."""

import math
from collections.abc import Sequence

import torch

__all__ = ["SlabResampler"]


class SlabResampler:
    """Resample (C, *source) to (C, *target) over the same extent: linear upsampling, area downsampling.

    A slab is a range of rows along the first spatial axis. Each slab equals the same rows of the whole result.

    Example:
        >>> SlabResampler([4], [2])(torch.tensor([[0.0, 2, 4, 8]]))
        tensor([[1., 6.]])
    """

    def __init__(self, source: Sequence[int], target: Sequence[int]) -> None:
        self.source, self.target = list(source), list(target)
        self._taps = [_compute_taps(*lengths) for lengths in zip(source, target, strict=True)]

    def rows_needed(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of source rows that the target rows `start` to `stop` depend on."""
        indices = self._taps[0][0]
        return int(indices[start, 0]), int(indices[stop - 1, -1]) + 1

    def rows_ready(self, available: int) -> int:
        """Count the target rows that can be computed from the first `available` source rows."""
        return int((self._taps[0][0][:, -1] < available).sum())

    def find_affected_range(self, axis: int, is_marked: torch.Tensor) -> slice:
        """Return the range of target indices along `axis` that depend on a source index in the mask `is_marked`."""
        affected = is_marked.cpu()[self._taps[axis][0]].any(1).nonzero()
        return slice(int(affected[0]), int(affected[-1]) + 1) if len(affected) else slice(0, 0)

    def __call__(
        self, slab: torch.Tensor, start: int = 0, stop: int | None = None, region: Sequence[slice] = ()
    ) -> torch.Tensor:
        """Compute the target rows `start` to `stop` from `slab`, the source rows given by `rows_needed`.

        `region` limits the result to a range of target indices along each further axis.
        """
        for axis, (indices, weights) in enumerate(self._taps):
            bounds = region[axis - 1] if axis and region else slice(None)
            if self.source[axis] == self.target[axis]:
                slab = slab[(slice(None),) * (axis + 1) + (bounds,)]
                continue
            indices, weights = indices[bounds], weights[bounds]
            if axis == 0:
                indices, weights = indices[start:stop] - indices[start, 0], weights[start:stop]
            shape = (-1, *[1] * (slab.ndim - axis - 2))
            taps = zip(indices.T.to(slab.device), weights.T.to(slab), strict=True)
            terms = (slab.index_select(axis + 1, index).mul_(weight.reshape(shape)) for index, weight in taps)
            total = next(terms)
            for term in terms:
                total += term
            slab = total
        return slab


def _compute_taps(source: int, target: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute source indices and weights of a box filter as wide as a target or source cell, whichever is wider."""
    ratio = source / target
    width = max(ratio, 1.0)
    low = (torch.arange(target, dtype=torch.float64)[:, None] + 0.5) * ratio - width / 2
    cells = low.floor() + torch.arange(1 if source == target else math.ceil(width) + 1)
    overlap = ((low + width).minimum(cells + 1) - low.maximum(cells)).clamp_min(0)
    return cells.long().clamp(0, source - 1), overlap / width
