"""A two-class loss for soft labels in [0, 1], which locate a boundary with sub-voxel precision."""

import torch
from torch import nn
from torch.nn import functional

__all__ = ["SoftLabelLoss"]


class SoftLabelLoss(nn.Module):
    """Cross-entropy of logits (B, 2, ...) and foreground fractions (B, ...), plus a Dice loss over the whole batch.

    The label has no channel axis. The Dice term has a squared denominator, so it is also minimal where the prediction
    equals the label.

    Args:
        dice_weight: weight of the Dice term.
    """

    def __init__(self, dice_weight: float = 0.0) -> None:
        super().__init__()
        self.dice_weight = dice_weight

    def forward(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        log_odds = logits[:, 1] - logits[:, 0]
        if label.shape != log_odds.shape:
            raise ValueError(
                f"label must have shape {tuple(log_odds.shape)}, that of logits {tuple(logits.shape)} without the "
                f"channel axis; got {tuple(label.shape)}"
            )
        loss = functional.binary_cross_entropy_with_logits(log_odds, label)
        if self.dice_weight:
            pred = log_odds.sigmoid()
            denominator = 1 + (pred.square() + label.square()).sum()
            loss = loss + self.dice_weight * (pred - label).square().sum() / denominator
        return loss
