"""Slice-by-slice segmentation of a volume along several axes."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.inferers import Inferer
from torch.nn import functional

from monai_ext.data import InputError
from monai_ext.inferers.needle.triplanar import prepare_inference
from monai_ext.ops.needle.grids import VIEW_AXES, find_bounding_box

__all__ = ["MultiSliceInferer"]

BATCH_PIXELS = 2**17


class MultiSliceInferer(Inferer):
    """Predict logits (B, K, X, Y, Z) for volumes (B, C, X, Y, Z) with a 2D network on stacks of parallel slices.

    The logits of the slicing axes are averaged, so their softmax is the normalized geometric mean of the probabilities.

    Args:
        slices: number of slices in a stack; must be odd.
        gap: distance between the slices, in voxels. With 0, the center slice is repeated.
        axes: the normal axes of the slices.
        fill: padding value outside the volume.
        context: margin around the requested voxels, in pixels.
    """

    def __init__(
        self, slices: int = 9, gap: int = 1, axes: Sequence[int] = (0, 1, 2), fill: float = 0.0, context: int = 12
    ) -> None:
        if slices < 1 or slices % 2 == 0 or gap < 0 or not axes or set(axes) - {0, 1, 2}:
            actual = f"slices={slices}, gap={gap}, axes={axes}"
            raise InputError(f"slices must be odd, gap non-negative, and axes a subset of (0, 1, 2); got {actual}")
        self.slices, self.gap, self.axes, self.fill, self.context = slices, gap, axes, fill, context

    @torch.no_grad()
    def __call__(self, inputs: torch.Tensor, network: Any, wanted: torch.Tensor | None = None) -> torch.Tensor:  # type: ignore[override]
        """Predict only the voxels of the boolean (X, Y, Z) mask `wanted`, if given. The others are set to class 0."""
        volumes, wanted, logits = prepare_inference(inputs, network.out_channels, wanted)
        for volume, result in zip(volumes, logits, strict=True):
            total = torch.zeros_like(result)
            for axis in self.axes if wanted.any() else ():
                order = [0, *(index + 1 for index in VIEW_AXES[axis])]
                self._accumulate_logits(
                    volume.permute(order), network, wanted.permute(VIEW_AXES[axis]), total.permute(order)
                )
            torch.where(wanted, total.div_(len(self.axes)), result, out=result)
        return logits

    def _accumulate_logits(
        self, volume: torch.Tensor, network: Any, requested: torch.Tensor, total: torch.Tensor
    ) -> None:
        padding = self.slices // 2 * self.gap
        padded = functional.pad(volume, [0, 0, 0, 0, padding, padding], value=self.fill).contiguous()
        occupied, batch_size = find_bounding_box(requested)[0], max(1, BATCH_PIXELS // requested[0].numel())
        for start in range(occupied.start, occupied.stop, batch_size):
            stop = min(start + batch_size, occupied.stop)
            if requested[start:stop].any():
                rows, columns = find_bounding_box(requested[start:stop].any(0), self.context, multiple=16)
                shifts = (n * self.gap for n in range(self.slices))
                slices = [padded[:, start + shift : stop + shift, rows, columns] for shift in shifts]
                batch = torch.cat(slices).transpose(0, 1).contiguous(memory_format=torch.channels_last)
                total[:, start:stop, rows, columns] += network(batch).transpose(0, 1)
