"""A fully convolutional network for a slice and its neighbors."""

from collections.abc import Sequence

import torch
from torch import nn

from monai_ext.networks.blocks import crop_to_size
from monai_ext.networks.needle.layers import FoldedConv, initialize_for_relu

__all__ = ["MultiSliceFCN"]

FOREGROUND_BIAS = -4.0


class MultiSliceFCN(nn.Module):
    """The 2.5D FCN of *Deep Learning Techniques for Multi-Dimensional Medical Image Analysis*, 4.2.3.

    The input channels are parallel slices, and it segments the center slice; `MultiSliceInferer` applies it to volumes.
    Shapes: (N, in_channels, H, W) of any size to logits (N, out_channels, H, W).

    The defaults are three narrow stages with strides instead of pooling. They use nine adjacent slices instead of
    three, because only the neighboring slices distinguish the center of a thin needle from its blurred boundary.
    The ``paper`` preset has the thesis's VGG-19, upsampling by 2, 2 and 8, three slices 2 mm apart, 0.2 mm voxels, and
    Adam at 1e-4 on single samples without bootstrapping. It departs from the thesis as follows:

    - Our copy specifies neither the kernels of layers 17 and 18, which are 1 x 1 here, nor the sources of the skip
      connections, which are the stage outputs here. The thesis's dropout of 0.85 is taken as the fraction kept.
    - Transposed convolutions replace the unpooling, and a sub-pixel convolution the last upsampling.
    - The receptive field is that of VGG-19, which is larger than the 96 pixels that the thesis states.
    - Samples are 96 x 96 crops instead of whole cross-sections, and about 42% instead of 50% are at the needle.
    - Each sample has a new random rotation, instead of one of ten, and random flips, gain and gamma.
    - Intensities are normalized and log-compressed, and labels are interpolated instead of binary.
    - The learning rate warms up and decays linearly.
    - Without a ``beam_axis``, rotations are about any axis, and three slice directions are averaged instead of two.
    - The fit differs as described for `TriplanarCNN`.

    Args:
        in_channels: number of slices.
        out_channels: number of classes.
        channels: channel count of each encoder stage. Each stage after the first halves the size.
        convolutions: number of 3 x 3 convolutions in each stage.
        dense: channel counts of an additional stage of 1 x 1 convolutions.
        decoder: channel counts of the 2x upsampling steps. The last layer does the remaining upsampling.
        pooled: downsample by max pooling instead of a stride.
        dropout: dropout probability after each `dense` layer.
        normalized: add a batch norm after each 3 x 3 convolution, which the thesis does not have.
        first_stride: stride of the first convolution; the thesis uses 1.
    """

    def __init__(
        self,
        in_channels: int = 9,
        out_channels: int = 2,
        channels: Sequence[int] = (32, 48, 64),
        convolutions: Sequence[int] = (2, 2, 2),
        dense: Sequence[int] = (),
        decoder: Sequence[int] = (48, 32),
        pooled: bool = False,
        dropout: float = 0.0,
        normalized: bool = True,
        first_stride: int = 2,
    ) -> None:
        super().__init__()
        downsampling_count = len(channels) - 1 + bool(dense)
        if len(channels) != len(convolutions) or min(convolutions) < 1 or not 1 <= len(decoder) <= downsampling_count:
            actual = f"channels={channels}, convolutions={convolutions}, decoder={decoder}"
            raise ValueError(
                f"expected positive convolutions per stage and 1 to {downsampling_count} decoder steps; got {actual}"
            )
        self.out_channels = out_channels
        self.stages, width = nn.ModuleList(), in_channels
        for level, (next_width, count) in enumerate(zip(channels, convolutions, strict=True)):
            layers: list[nn.Module] = [nn.MaxPool2d(2, ceil_mode=True)] if level and pooled else []
            for index in range(count):
                stride = 1 if index or (level and pooled) else 2 if level else first_stride
                layers.append(FoldedConv(width, next_width, stride, 1, normalized))
                width = next_width
            self.stages.append(nn.Sequential(*layers))
        if dense:
            layers = [nn.MaxPool2d(2, ceil_mode=True)]
            for next_width in dense:
                layers += [nn.Conv2d(width, next_width, 1), nn.ReLU(), nn.Dropout(dropout)]
                width = next_width
            self.stages.append(nn.Sequential(*layers))
        self.steps = nn.ModuleList()
        for level, next_width in zip(range(downsampling_count - 1, -1, -1), decoder, strict=False):
            # Skip the convolution at full resolution, where it is most expensive and the last layer follows.
            self.steps.append(
                _UpsamplingBlock(width, channels[level], next_width, level > 0 or first_stride > 1, normalized)
            )
            width = next_width
        shuffle_factor = first_stride * 2 ** (downsampling_count - len(decoder))
        self.last = nn.Conv2d(width, out_channels * shuffle_factor**2, 3, padding=1)
        self.unfold = nn.PixelShuffle(shuffle_factor)
        initialize_for_relu(self)
        with torch.no_grad():  # start at the low foreground prior instead of learning it in the first steps
            self.last.weight *= 0.1
            self.last.bias[shuffle_factor**2 :] = FOREGROUND_BIAS  # type: ignore[index]

    def forward(self, slices: torch.Tensor) -> torch.Tensor:
        features, skips = slices, []
        for stage in self.stages:
            features = stage(features)
            skips.append(features)
        for index, step in enumerate(self.steps):
            features = step(features, skips[-2 - index])
        return crop_to_size(self.unfold(self.last(features)), list(slices.shape[2:]))


class _UpsamplingBlock(nn.Module):
    def __init__(
        self, in_channels: int, skip_channels: int, out_channels: int, convolve: bool, normalized: bool
    ) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_channels, out_channels, 2, 2)
        self.skip = nn.Identity() if skip_channels == out_channels else nn.Conv2d(skip_channels, out_channels, 1)
        layers = [FoldedConv(out_channels, out_channels, 1, 1, normalized)] if convolve else []
        self.after = nn.Sequential(nn.ReLU(inplace=True), *layers)

    def forward(self, features: torch.Tensor, skip_features: torch.Tensor) -> torch.Tensor:
        upsampled = crop_to_size(self.up(features), list(skip_features.shape[2:]))
        return self.after(upsampled + self.skip(skip_features))
