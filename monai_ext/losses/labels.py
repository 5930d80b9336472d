"""Prepare a segmentation label for a loss: its class-index and one-hot forms, and its ignored voxels."""

import torch
from torch.nn import functional

from monai_ext.data.class_table import IGNORE_INDEX

CERTAIN_LOGIT = 20.0


def convert_to_class_indices(label: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Convert a class-index or one-hot `label` to (B, 1, *size) class indices, checking its shape against `logits`."""
    class_count = logits.shape[1]
    if class_count < 2:
        raise ValueError(f"logits need one channel per class, background included, got shape {tuple(logits.shape)}")
    if label.ndim != logits.ndim or label.shape[1] not in (1, class_count) or label.shape[2:] != logits.shape[2:]:
        raise ValueError(
            f"label must hold class indices (B, 1, *size) or be one-hot like the logits {tuple(logits.shape)}, "
            f"got shape {tuple(label.shape)}"
        )
    return label if label.shape[1] == 1 else label.float().argmax(1, keepdim=True)


def mask_ignored_voxels(logits: torch.Tensor, label: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Replace the ignored voxels of `label` (B, 1, *size) by background that `logits` predict with certainty.

    They then add no error and get no gradient in any loss, and the shapes that spatial losses need are kept.
    """
    is_ignored, background = label == IGNORE_INDEX, logits.new_full(logits.shape[1:2], -CERTAIN_LOGIT)
    if len(background) > 1:  # a single channel is the foreground of a sigmoid
        background[:1].fill_(CERTAIN_LOGIT)
    background = background.reshape(-1, *[1] * (logits.ndim - 2))
    return torch.where(is_ignored, background, logits), label.masked_fill(is_ignored, 0)


def compute_cross_entropy(
    log_probabilities: torch.Tensor, label: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Compute the mean cross-entropy of the voxels of `label` (B, 1, *size) that are not ignored; 0 without any."""
    loss = functional.nll_loss(log_probabilities, label[:, 0].long(), weights, ignore_index=IGNORE_INDEX)
    return torch.where((label < 0).all(), 0, loss)
