"""Layers and initialization shared by the needle networks."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from monai_ext.networks.blocks import fold_norm


class FoldedConv(nn.Module):
    """A 3 x 3 convolution, a batch norm if `normalized`, and a ReLU. In eval mode, the norm is folded in."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, padding: int, normalized: bool) -> None:
        super().__init__()
        self.stride, self.padding = stride, padding
        self.conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding, bias=not normalized)
        self.norm: Any = nn.BatchNorm2d(out_channels) if normalized else None

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if self.norm is not None:  # noqa: SIM102 (TorchScript drops the branch only for a separate condition)
            if self.training:
                return self.norm(self.conv(maps)).relu_()
        return self.convolve_folded(maps, self.stride, 1)

    def convolve_folded(self, maps: torch.Tensor, stride: int, dilation: int) -> torch.Tensor:
        """Apply the layer as in eval mode, with the given `stride` and `dilation`."""
        weight, bias = self.conv.weight, self.conv.bias
        if self.norm is not None:
            norm = self.norm
            weight, bias = fold_norm(weight, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)
        return functional.conv2d(maps, weight, bias, stride, self.padding, dilation).relu_()


def convert_to_channels_last(maps: torch.Tensor) -> torch.Tensor:
    """Force channels-last strides. ``contiguous`` is a no-op for one channel, which selects a slower convolution."""
    count, channels, height, width = maps.shape
    return maps.permute(0, 2, 3, 1).reshape(-1).reshape(count, height, width, channels).permute(0, 3, 1, 2)


def initialize_for_relu(network: nn.Module) -> None:
    """Apply He initialization, which a deep network without norms needs to train, and the channels-last layout."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
