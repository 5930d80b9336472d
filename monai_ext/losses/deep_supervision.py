"""Apply any loss to every output of a deeply supervised network."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.losses import DeepSupervisionLoss
from torch.nn import functional

from monai_ext.losses.labels import mask_ignored_voxels

__all__ = ["MultiLevelLoss"]


class MultiLevelLoss(DeepSupervisionLoss):
    """MONAI's `DeepSupervisionLoss`, for each form in which networks return their levels; see `split_levels`.

    Voxels with the class index -1 are ignored, with any loss. Unlike the base class, it copies nothing from the host,
    so a CUDA graph can capture it.
    """

    handles_ignored_voxels = True

    def get_loss(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if input.shape[2:] != target.shape[2:]:
            target = functional.interpolate(target.float(), input.shape[2:], mode=self.interp_mode).to(target.dtype)
        if target.dtype.is_signed and target.shape[1] == 1 and not hasattr(self.loss, "handles_ignored_voxels"):
            input, target = mask_ignored_voxels(input, target)
        return self.loss(input, target)

    def forward(self, input: Any, target: torch.Tensor) -> torch.Tensor:
        levels = split_levels(input, target)
        weighted = zip(self.get_weights(len(levels)), levels, strict=True)
        return torch.stack([weight * self.get_loss(logits.float(), target) for weight, logits in weighted]).sum(0)


def split_levels(outputs: torch.Tensor | Sequence[torch.Tensor], label: torch.Tensor) -> Sequence[torch.Tensor]:
    """Split a tensor, a list or DynUNet's (B, levels, K, *size) stack into the logits of each level, finest first."""
    if not isinstance(outputs, torch.Tensor):
        return outputs
    return outputs.unbind(1) if outputs.ndim == label.ndim + 1 else [outputs]
