"""Apply a function to the tensors of a network's outputs."""

from collections.abc import Callable
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], outputs: Any) -> Any:
    """Apply `function` to each tensor in `outputs`, which may be nested in dictionaries, lists and tuples."""
    if isinstance(outputs, torch.Tensor):
        return function(outputs)
    if isinstance(outputs, dict):
        return {key: map_tensors(function, value) for key, value in outputs.items()}
    if isinstance(outputs, list | tuple):
        constructor = getattr(outputs, "_make", type(outputs))  # a named tuple is built from an iterable by _make
        return constructor([map_tensors(function, value) for value in outputs])
    return outputs
