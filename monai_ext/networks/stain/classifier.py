"""The fully convolutional network that predicts tissue classes from one gray channel."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from monai_ext.networks.blocks import ConvUnit, crop_to_size

__all__ = ["TissueClassifier"]


class TissueClassifier(nn.Module):
    """Soft tissue classes, (B, K, H, W), from a centered gray image, (B, 1, H, W), of any size.

    The generator of the thesis's Table 3.1 is ``encoder=((16, 32), (64,), (128, 256)), decoder=((128,), (32,)),
    shrink=1, ordered=False``. The default computes context at a low resolution, and gets edges from a
    shortcut connection.

    Args:
        classes: the number of classes, K.
        encoder: channel counts of the 3x3 convolutions of each stage. Max-pooling halves the size between stages.
        decoder: channel counts of each decoder stage, which first upsamples by 2. The output is then interpolated.
        shrink: kernel size of the average pooling before the first convolution.
        ordered: add a multiple of the input to each class logit, so that the classes are ordered from high to low
            input at initialization, for any seed.
        batch_norm: normalize between each hidden convolution and its ReLU.
        pointwise: channel counts of 1x1 convolutions before the output layer.

    Attributes:
        stride: the network is equivariant to translations by multiples of this value.
        margin: the receptive field radius, rounded up to a multiple of `stride`.
    """

    def __init__(
        self,
        classes: int = 3,
        encoder: Sequence[Sequence[int]] = ((8,), (16, 16)),
        decoder: Sequence[Sequence[int]] = (),
        shrink: int = 2,
        ordered: bool = True,
        batch_norm: bool = True,
        pointwise: Sequence[int] = (),
    ) -> None:
        super().__init__()
        if classes < 2 or shrink < 1 or len(decoder) >= len(encoder):
            raise ValueError(
                "expected classes >= 2, shrink >= 1 and fewer decoder than encoder stages; "
                f"got classes={classes}, shrink={shrink}, {len(decoder)} decoder and {len(encoder)} encoder stages"
            )
        self.classes, self.ordered = classes, ordered
        self.stride = shrink * 2 ** (len(encoder) - 1)
        layers: list[nn.Module] = [nn.AvgPool2d(shrink)]
        channels, current_stride, receptive_radius = 1, shrink, 0
        for index, widths in enumerate([*encoder, *decoder]):
            if index >= len(encoder):
                layers.append(nn.Upsample(scale_factor=2))
                current_stride //= 2
            elif index:
                layers.append(nn.MaxPool2d(2))
                current_stride *= 2
            for width in widths:
                layers.append(_create_convolution(channels, width, 3, batch_norm))
                channels, receptive_radius = width, receptive_radius + current_stride
        for width in pointwise:
            layers.append(_create_convolution(channels, width, 1, batch_norm))
            channels = width
        self.features = nn.Sequential(*layers)
        self.head = nn.Conv2d(channels, classes, 3, padding=1)
        self.margin = self.stride * (math.ceil((receptive_radius + current_stride) / self.stride) + 2)
        slopes = torch.linspace(1.5, -1.5, classes).view(-1, 1, 1)
        self.shortcut = nn.Parameter(torch.stack([slopes, -slopes.square() / 3])) if ordered else None  # slope, offset
        if ordered:
            self.head.weight.data *= 0.1  # the shortcut dominates at initialization

    def forward(self, gray: torch.Tensor) -> torch.Tensor:
        height, width = gray.shape[-2], gray.shape[-1]
        padded = functional.pad(gray, [0, -width % self.stride, 0, -height % self.stride], mode="replicate")
        coarse = self.head(self.features(padded)).contiguous()
        logits = functional.interpolate(coarse, padded.shape[2:], mode="bilinear")
        logits = crop_to_size(logits, [height, width])
        if self.shortcut is not None:
            logits = torch.addcmul(logits, gray, self.shortcut[0]) + self.shortcut[1]
        return logits.softmax(1)


def _create_convolution(in_channels: int, out_channels: int, kernel_size: int, batch_norm: bool) -> nn.Module:
    if batch_norm:
        return ConvUnit(2, in_channels, out_channels, kernel_size)
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    nn.init.kaiming_normal_(convolution.weight)  # without normalization, the default makes activations vanish
    return nn.Sequential(convolution, nn.ReLU(inplace=True))
