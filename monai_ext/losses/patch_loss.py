"""The loss of a patch classifier, and the difficulty measure for mining its false positives."""

import torch
from torch import nn
from torch.nn import functional

__all__ = ["PatchLoss", "false_positive_margin"]


class PatchLoss(nn.Module):
    """Cross-entropy of (B, classes) logits, or of (B, classes, heads) from an auxiliary classifier or an ensemble.

    Args:
        label_smoothing: keeps probabilities from saturating at 0 and 1, so that they still rank lesions.
        auxiliary_weight: the loss weight of every head except the first.
    """

    def __init__(self, label_smoothing: float = 0.05, auxiliary_weight: float = 0.4) -> None:
        super().__init__()
        self.label_smoothing, self.auxiliary_weight = label_smoothing, auxiliary_weight

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        main_loss, *auxiliary_losses = (
            functional.cross_entropy(head, labels, label_smoothing=self.label_smoothing)
            for head in _split_heads(logits)
        )
        return main_loss + self.auxiliary_weight * sum(auxiliary_losses)


def false_positive_margin(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return, for `HardExampleMining`, how far the probability of class 0 is below 0.5; 0 for other labels."""
    return (0.5 - _split_heads(logits)[0].softmax(1)[:, 0]).clamp(min=0) * (labels == 0)


def _split_heads(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return logits.unbind(-1) if logits.ndim == 3 else (logits,)
