"""Cross-entropy with a regularization term provided by the network."""

from typing import Any

import torch
from torch.nn import functional

__all__ = ["PenalizedCrossEntropy"]


class PenalizedCrossEntropy:
    """Cross-entropy of logits (B, classes) and class indices (B,), plus ``network.penalty()``, such as an L1 norm.

    For a network without a ``penalty`` method, such as MONAI's, the loss is the cross-entropy alone.
    """

    def __init__(self, network: Any) -> None:
        self.network = network

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        penalty = self.network.penalty() if hasattr(self.network, "penalty") else 0.0
        return functional.cross_entropy(logits, labels) + penalty
