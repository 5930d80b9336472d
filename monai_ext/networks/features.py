"""Read the features of any classifier."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

__all__ = ["extract_features", "record_linear_input"]


@contextmanager
def record_linear_input(network: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yield a list that holds the input of the linear layer that ran last, or is empty if none has run."""
    recorded: list[torch.Tensor] = []

    def record_input(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        recorded[:] = inputs[:1]

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record_input) for layer in layers]
    try:
        yield recorded
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def extract_features(network: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Return the (B, channels) input of a classifier's last linear layer, or its output if it has no such layer.

    If that layer is applied to each element of a sequence, its inputs are averaged over the sequence.

    Args:
        network: any classifier, in evaluation mode.
        inputs: a batch.

    Example:
        >>> extract_features(nn.Sequential(nn.Linear(4, 7), nn.ReLU(), nn.Linear(7, 2)), torch.zeros(3, 4)).shape
        torch.Size([3, 7])
    """
    with record_linear_input(network) as recorded:
        logits = network(inputs)
    features = recorded[0] if recorded else logits.flatten(1)
    return features.reshape(len(inputs), -1, features.shape[-1]).mean(1)
