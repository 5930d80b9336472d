"""The V-Net of Sengupta (2019), section 18, with the additions that section 19 proposes."""

import math
from collections.abc import Sequence

import torch
from monai.utils import ensure_tuple_rep
from torch import nn
from torch.nn import functional

from monai_ext.networks.blocks import BottleneckDenseBlock, ConvUnit, DilatedPyramid, crop_to_size

__all__ = ["DilatedDenseVNet"]

PerAxis = int | Sequence[int]


class DilatedDenseVNet(nn.Module):
    """A V-Net of any width, depth and kernel size, with optional dense blocks, dilation and deep supervision.

    Maps (B, in_channels, X, Y, Z) to logits (B, out_channels, X, Y, Z), for any size. Each stage is a residual block.
    Strided convolutions downsample and transposed convolutions upsample (Milletari et al. 2016).

    `strides` sets the depth. The other sequences have one entry per level, finest first; extra entries are ignored.

    The defaults depart from the paper for speed: the kernel size is 3, not 5; the finest level has few convolutions;
    skip connections are added, not concatenated; and ReLU replaces PReLU. In every configuration, batch norm follows
    each convolution, and a convolution projects the input, so it may have any number of channels.

    The bundle's ``paper`` preset fills in what the thesis omits: it trains with Adam, a warmup and a linear decay, on
    rotated, zoomed and intensity-shifted patches of the planned size. It also windows and resamples by the plan, where
    the thesis rescales to a fixed range, and blends overlapping windows, where the thesis smooths the seams.

    Args:
        in_channels: number of image channels.
        out_channels: number of classes, including the background.
        strides: the stride from each level to the next, as one number or one per axis.
        kernel_sizes: odd sizes: one number for all levels, or for each level one number or one per axis.
        channels: the width of each level.
        encoder_convs: convolutions in each encoder stage.
        decoder_convs: convolutions in each decoder stage.
        dense_layers: layers of a dense block after each encoder stage; 0 or an empty sequence for none.
        growth_rate: number of feature maps that each dense layer adds.
        dilations: dilation rates of parallel convolutions at the coarsest level; empty for none.
        deep_supervision: in training mode, return a list that also has the logits of up to this many coarser levels.
        concatenate: concatenate skip connections as in the paper, which doubles the decoder's width.
        prelu: use PReLU, as in the paper, instead of ReLU.

    Example:
        >>> DilatedDenseVNet(3, 2, strides=[(2, 2, 1), 2]).eval()(torch.zeros(1, 3, 21, 30, 5)).shape
        torch.Size([1, 2, 21, 30, 5])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        strides: Sequence[PerAxis] = (2, 2, 2),
        kernel_sizes: int | Sequence[PerAxis] = 3,
        channels: Sequence[int] = (16, 32, 64, 96, 128, 128),
        encoder_convs: Sequence[int] = (0, 2, 2, 1, 1, 1),
        decoder_convs: Sequence[int] = (1, 1, 1, 1, 1),
        dense_layers: Sequence[int] = (0, 0, 0, 2, 2, 2),
        growth_rate: int = 16,
        dilations: Sequence[int] = (1, 2, 3),
        deep_supervision: int = 1,
        concatenate: bool = False,
        prelu: bool = False,
    ) -> None:
        super().__init__()
        levels = len(strides) + 1
        axis_strides = [ensure_tuple_rep(stride, 3) for stride in strides]
        kernel_sizes = [kernel_sizes] * levels if isinstance(kernel_sizes, int) else kernel_sizes
        kernels = [ensure_tuple_rep(kernel, 3) for kernel in kernel_sizes]
        dense_layers = dense_layers or [0] * levels
        per_level = {"kernel_sizes": kernels, "channels": channels, "encoder_convs": encoder_convs}
        for name, values in (per_level | {"decoder_convs": decoder_convs, "dense_layers": dense_layers}).items():
            if len(values) < levels - (name == "decoder_convs"):
                raise ValueError(f"{name} has too few entries for {levels} levels: {list(values)}")
        if not strides or any(length % 2 == 0 for kernel in kernels for length in kernel):
            raise ValueError(f"expected at least one stride and odd kernel sizes, got {strides} and {kernel_sizes}")
        self.level_strides = [
            [math.prod(stride[axis] for stride in axis_strides[:level]) for axis in range(3)] for level in range(levels)
        ]

        def build_stage(width: int, level: int, count: int) -> nn.Module:
            convs = [ConvUnit(3, width, width, kernels[level], prelu=prelu) for _ in range(count)]
            return _Residual(*convs) if convs else nn.Identity()

        self.encoder = nn.ModuleList()
        for level, width in enumerate(channels[:levels]):
            kernel, stride = (axis_strides[level - 1], axis_strides[level - 1]) if level else (kernels[0], (1, 1, 1))
            input_layer = ConvUnit(3, channels[level - 1] if level else in_channels, width, kernel, stride, prelu=prelu)
            layers = [input_layer, build_stage(width, level, encoder_convs[level])]
            if dense_layers[level]:
                block = BottleneckDenseBlock(3, width, dense_layers[level], growth_rate, 2 * growth_rate, False)
                layers.append(_Residual(block, ConvUnit(3, block.out_channels, width, kernel_size=1)))
            self.encoder.append(nn.Sequential(*layers))
        coarse_width = channels[levels - 1]
        self.bottom = (
            _Residual(DilatedPyramid(3, coarse_width, coarse_width, dilations)) if dilations else nn.Identity()
        )
        self.decoder = nn.ModuleList()
        for level in reversed(range(levels - 1)):
            skip_width, width = channels[level], channels[level] * (1 + concatenate)
            up = nn.Sequential(
                nn.ConvTranspose3d(coarse_width, skip_width, axis_strides[level], axis_strides[level], bias=False),
                nn.BatchNorm3d(skip_width),
                nn.PReLU(skip_width) if prelu else nn.ReLU(inplace=True),
            )
            convs = build_stage(width, level, decoder_convs[level])
            head = _build_head(width, out_channels) if level <= deep_supervision else None
            self.decoder.append(_DecoderStage(up, convs, head, concatenate))
            coarse_width = width
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm3d):
                norm.momentum = 0.05  # a batch has few volumes, so its statistics are noisy
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, image: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        size = image.shape[2:]
        padding = [-size[axis] % self.level_strides[-1][axis] for axis in range(3)]
        features = functional.pad(image, [0, padding[2], 0, padding[1], 0, padding[0]])
        skips: list[torch.Tensor] = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        features = self.bottom(skips.pop())
        outputs: list[torch.Tensor] = []
        for stage in self.decoder:
            features = stage(features, skips.pop())
            if stage.head is not None and (self.training or len(skips) == 0):
                logits = stage.head(features).float().contiguous()  # type: ignore[operator]
                strides = self.level_strides[len(skips)]
                outputs.insert(0, crop_to_size(logits, [-(-size[axis] // strides[axis]) for axis in range(3)]))
        if len(outputs) == 1:
            return outputs[0]
        return outputs


class _Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return _add_residual(self.layers(features), features)


class _DecoderStage(nn.Module):
    def __init__(self, up: nn.Module, convs: nn.Module, head: nn.Module | None, concatenate: bool) -> None:
        super().__init__()
        self.up, self.convs, self.head, self.concatenate = up, convs, head, concatenate

    def forward(self, coarse: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        upsampled = self.up(coarse)
        return self.convs(torch.cat([upsampled, skip], dim=1) if self.concatenate else _add_residual(upsampled, skip))


def _add_residual(output: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return output + residual if torch.is_grad_enabled() else output.add_(residual)  # in place saves an allocation


def _build_head(width: int, class_count: int) -> nn.Module:
    head = nn.Conv3d(width, class_count, kernel_size=1)
    assert head.bias is not None
    with torch.no_grad():  # most voxels are background
        head.bias[1:] -= 3
    return head
