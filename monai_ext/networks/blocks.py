"""Building blocks of the dense encoder-decoders, in two or three dimensions."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from monai.networks.layers import Conv, Norm
from monai.utils import ensure_tuple_rep
from torch import nn
from torch.nn import functional

__all__ = ["BottleneckDenseBlock", "ConvUnit", "DilatedPyramid"]


def crop_to_size(maps: torch.Tensor, size: list[int]) -> torch.Tensor:
    """Crop (B, C, *spatial) `maps` to `size` by negative padding; slicing would specialize `torch.export` shapes."""
    padding: list[int] = []
    for axis, length in enumerate(size):
        padding = [0, length - maps.shape[axis + 2]] + padding  # noqa: RUF005 (TorchScript cannot unpack lists)
    return functional.pad(maps, padding)


def fold_norm(
    weight: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute the weight and bias of one convolution equal to a bias-free convolution followed by a batch norm."""
    scale = gain * (variance + eps).rsqrt()
    return weight * scale.reshape([-1] + [1] * (weight.ndim - 1)), bias - mean * scale


class ConvUnit(nn.Sequential):
    """Convolution, batch norm and (P)ReLU. With ``norm_first``, the norm precedes the convolution.

    With ``separable``, the convolution is a depthwise convolution followed by a pointwise one.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int | Sequence[int] = 1,
        dilation: int = 1,
        norm_first: bool = False,
        separable: bool = False,
        prelu: bool = False,
    ) -> None:
        axes = zip(*(ensure_tuple_rep(size, spatial_dims) for size in (kernel_size, stride)), strict=True)
        padding = [(dilation * (length - 1) + 2 - step) // 2 for length, step in axes]
        conv_type, geometry = Conv["conv", spatial_dims], (kernel_size, stride, padding, dilation)
        if separable:
            depthwise = conv_type(in_channels, in_channels, *geometry, groups=in_channels, bias=False)
            conv = nn.Sequential(depthwise, conv_type(in_channels, out_channels, 1, bias=norm_first))
        else:
            conv = conv_type(in_channels, out_channels, *geometry, bias=norm_first)
        norm = Norm["batch", spatial_dims](in_channels if norm_first else out_channels)
        activation = nn.PReLU(out_channels) if prelu else nn.ReLU(inplace=True)
        super().__init__(*((norm, conv) if norm_first else (conv, norm)), activation)
        self.is_foldable = not (norm_first or separable)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # A shape is a list in TorchScript, which evaluates this condition statically and does not compile the branch.
        if isinstance(input.shape, tuple):  # noqa: SIM102
            if self._should_fold_norm(input):
                return self._forward_folded(input)
        for layer in self:
            input = layer(input)
        return input

    def _should_fold_norm(self, features: torch.Tensor) -> bool:
        if not self.is_foldable or self[1].training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        element_count = features.numel()  # a tensor during tracing, whose graph must not depend on the input size
        return isinstance(element_count, int) and element_count > cast(Any, self[0]).weight.numel()

    def _forward_folded(self, features: torch.Tensor) -> torch.Tensor:
        """Fold the norm into the convolution's weights, which saves a pass over the feature maps and a copy."""
        conv, norm, activation = cast(Any, self)
        weight, bias = fold_norm(conv.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[len(conv.kernel_size) - 1]
        return activation(convolve(features, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups))


class BottleneckDenseBlock(nn.Module):
    """Layers that each reduce all previous feature maps to ``bottleneck`` channels and append ``growth_rate`` more."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        layers: int,
        growth_rate: int,
        bottleneck: int,
        norm_first: bool,
        separable: bool = False,
    ) -> None:
        super().__init__()
        self.out_channels = in_channels + layers * growth_rate
        self.layers = nn.ModuleList(
            nn.Sequential(
                ConvUnit(spatial_dims, channels, bottleneck, kernel_size=1, norm_first=norm_first),
                ConvUnit(spatial_dims, bottleneck, growth_rate, norm_first=norm_first, separable=separable),
            )
            for channels in range(in_channels, self.out_channels, growth_rate)
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        return features


class DilatedPyramid(nn.Module):
    """Parallel dilated convolutions, concatenated to ``out_channels`` maps."""

    def __init__(
        self, spatial_dims: int, in_channels: int, out_channels: int, dilations: Sequence[int], separable: bool = False
    ) -> None:
        super().__init__()
        width, remainder = divmod(out_channels, len(dilations))
        self.branches = nn.ModuleList(
            ConvUnit(spatial_dims, in_channels, width + (index < remainder), dilation=dilation, separable=separable)
            for index, dilation in enumerate(dilations)
        )
        # On small training patches the outer taps cover only padding and get no gradient. Initialized to zero,
        # they add no untrained noise on a large image.
        with torch.no_grad():
            for conv in self.modules():
                if isinstance(conv, nn.Conv2d | nn.Conv3d):
                    taps = conv.weight.flatten(2)
                    taps *= torch.arange(taps.shape[2]) == taps.shape[2] // 2

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(features) for branch in self.branches], dim=1)
