"""Deconvnet projections (Zeiler and Fergus, 2014) of the needle networks' features into their input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monai_ext.networks.needle.layers import FoldedConv

__all__ = ["project_features"]


class _DeconvnetReLU(torch.autograd.Function):
    """A ReLU that rectifies the backward signal, instead of masking it by the sign of the forward input."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor) -> torch.Tensor:
        return values.clamp(min=0)

    @staticmethod
    def backward(context: Any, signal: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return signal.clamp(min=0)


class _DeconvnetMode(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.relu_, functional.relu):
            return _DeconvnetReLU.apply(args[0])
        return function(*args, **(kwargs or {}))


@torch.enable_grad()
def project_features(network: nn.Module, inputs: torch.Tensor) -> list[torch.Tensor]:
    """Project the strongest feature map of each 3 x 3 convolution back to the input, in the order of execution.

    The strongest map has the highest activation. The backward pass is the Deconvnet: transposed filters, unpooling by
    the forward pass's switches, and rectification of the backward signal.

    Args:
        network: a `MultiSliceFCN` or `TriplanarCNN` in evaluation mode.
        inputs: one sample, as a batch of the network's input.

    Returns:
        One tensor per layer, with the shape of `inputs`.
    """
    inputs, activations = inputs.detach().requires_grad_(), list[torch.Tensor]()
    layers = [layer for layer in network.modules() if isinstance(layer, FoldedConv)]
    hooks = [layer.register_forward_hook(lambda _, __, output: activations.append(output)) for layer in layers]
    try:
        with _DeconvnetMode():
            network(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    strongest_maps = [maps[:, maps.amax((0, 2, 3)).argmax()] for maps in activations]
    return [torch.autograd.grad(maps, inputs, maps.detach(), retain_graph=True)[0] for maps in strongest_maps]
