"""IsotopeNet, its dilated variants, and a sparse variant for small datasets."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
import torch
from torch import nn
from torch.nn import functional

__all__ = ["IsotopeNet", "dilations_for_field"]

DILATIONNET1 = ((1, 3), (9, 27), (16, 5), (2, 1))
LOCAL_LAYERS = ("unshared", "shared", None)
LOG_OFFSET = 0.1  # 10% of a normalized spectrum's mean; lower values are mostly noise


class IsotopeNet(nn.Module):
    """Residual blocks with kernel size 3, a locally connected layer of width 5, dropout and a dense layer.

    This is IsotopeNet (Behrmann et al. 2018) as described in "Deep Learning Techniques for Multi-Dimensional Medical
    Image Analysis", section 2.4.3; with `dilations`, it is that section's DilationNet. The input is (B, 1, length),
    and the output logits (B, out_channels).

    The presets ``isotopenet``, ``dilationnet1`` and ``dilationnet2`` depart from the thesis in these ways:

    - It does not specify the blocks. Here, each has two convolutions with batch normalization, and a shortcut that is
      a convolution of width 1 if the shape changes. That gives 15,787 parameters at 27,286 bins, not 15,806.
    - The receptive fields are 77, 321 and 2,641 bins, where it reports 81, 273 and 2,275. The DilationNets have the
      dilations of its Table 2.4, which give those two fields for no position of the strides. Each preset strides the
      convolution that comes closest. `dilations_for_field` matches the reported fields instead of the table.
    - They have the dropout, weight decay and learning rate of its bladder data (Table 2.2), and the strides of its
      lung data (Table 2.4).
    - They train for 1,000 steps with a warmup and a linear decay, not for hundreds of epochs with early stopping.
    - It does not specify its preprocessing. The bundle recalibrates, removes the baseline, normalizes the total ion
      count, and samples the classes equally.

    `peak_width` and `l1` are not in the thesis, and those presets do not use them.

    Args:
        length: the number of bins in a spectrum.
        out_channels: the number of classes.
        channels: the output channels of each residual block. May be empty.
        strides: the stride of each block. For high-resolution axes, the thesis uses stride 3 in the third block.
        dilations: the dilations of each block's two convolutions. Defaults to 1.
        local: ``unshared`` for the locally connected layer, ``shared`` for a standard convolution, or None.
        dropout: the dropout probability before the dense layer.
        peak_width: the peak width in bins. If given, the first layer is `LogPeaks`.
        l1: the weight of the dense layer's L1 norm in `penalty`.
        strided_conv: the index of the convolution of each block that has its stride, 0 or 1.

    Attributes:
        receptive_field: the number of input bins that one output of the last residual block depends on.
        max_channels: the maximum channel count of any layer, from which inference derives its batch size.
    """

    def __init__(
        self,
        length: int,
        out_channels: int = 2,
        channels: Sequence[int] = (8, 8, 8, 1),
        strides: Sequence[int] = (1, 5, 1, 3),
        dilations: Sequence[Sequence[int]] | None = None,
        local: str | None = "unshared",
        dropout: float = 0.3,
        peak_width: int | None = None,
        l1: float = 0.0,
        strided_conv: int = 0,
    ) -> None:
        super().__init__()
        if strided_conv not in (0, 1):
            raise ValueError(f"strided_conv must be 0 or 1, got {strided_conv!r}")
        dilations = [(1, 1)] * len(channels) if dilations is None else dilations
        if not len(channels) == len(strides) == len(dilations) or any(len(pair) != 2 for pair in dilations):
            raise ValueError(
                f"each block requires one stride and two dilations, got channels={channels}, strides={strides}, "
                f"dilations={dilations}"
            )
        if local not in LOCAL_LAYERS or min(length, out_channels, *channels, *strides, *np.ravel(dilations)) < 1:
            raise ValueError(f"local must be one of {LOCAL_LAYERS} and all sizes positive, got {local!r}")
        peaks = LogPeaks(length, peak_width) if peak_width else None
        self.peaks = peaks or nn.Identity()
        length, step, field = (len(peaks.mean), peaks.step, peaks.span) if peaks else (length, 1, 1)
        self.receptive_field = field + step * (_compute_receptive_field(strides, dilations, strided_conv) - 1)
        widths = [1, *channels]
        self.max_channels = max(widths)
        self.blocks = nn.Sequential(*map(_ResidualBlock, widths, channels, strides, dilations, repeat(strided_conv)))
        for stride in strides:
            length = -(-length // stride)
        self.local = nn.Sequential()
        if local:
            layer = (
                _LocallyConnected(widths[-1], length) if local == "unshared" else nn.Conv1d(widths[-1], 1, 5, padding=2)
            )
            self.local.extend([layer, nn.ReLU()])
        self.dropout, self.l1 = nn.Dropout(float(dropout)), l1
        self.classifier = nn.Linear(length * (1 if local else widths[-1]), out_channels)
        for module in self.modules():
            if isinstance(module, nn.Conv1d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
        if l1:
            nn.init.zeros_(self.classifier.weight)
            nn.init.zeros_(self.classifier.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.dropout(self.local(self.blocks(self.peaks(x))).flatten(1)))

    def penalty(self) -> torch.Tensor | float:
        """Return the L1 regularization term to add to the loss."""
        return self.l1 * self.classifier.weight.abs().sum() if self.l1 else 0.0

    def calibrate(self, spectra: torch.Tensor) -> None:
        """Estimate the statistics of `LogPeaks` from training `spectra` (N, 1, length). Call this before training."""
        if isinstance(self.peaks, LogPeaks):
            self.peaks.calibrate(spectra)


class LogPeaks(nn.Module):
    """Standardized logarithms of the means over overlapping windows of two peak widths.

    The windows make a peak's value invariant to small mass drifts. The logarithm gives a fold change equal weight in
    weak and strong peaks. The median variance is added to each window's, so constant ranges are not amplified.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, length: int, peak_width: int) -> None:
        super().__init__()
        if not 1 <= peak_width <= length:
            raise ValueError(f"peak_width must be from 1 to the length, {length}, got {peak_width}")
        self.step = min(peak_width, max(1, length // 2))
        self.span, self.offset = 2 * self.step if self.step > 1 else 1, LOG_OFFSET
        count = (length - self.span) // self.step + 1
        self.register_buffer("mean", torch.zeros(count))
        self.register_buffer("scale", torch.ones(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self._compute_log_means(x) - self.mean) * self.scale

    def _compute_log_means(self, x: torch.Tensor) -> torch.Tensor:
        if self.step > 1:
            # Sums of short blocks; avg_pool1d takes four times as long on a CPU.
            end = (self.mean.shape[0] + 1) * self.step
            if self.step > 8:
                sums = x[:, :, :end].unflatten(2, (-1, self.step)).sum(3)
            else:
                sums = x[:, :, 0 : end : self.step].clone()
                for start in range(1, self.step):
                    sums += x[:, :, start : end : self.step]
            x = (sums[:, :, :-1] + sums[:, :, 1:]).div_(self.span)
        return x.clamp(min=0).add_(self.offset).log_()

    @torch.no_grad()
    def calibrate(self, spectra: torch.Tensor) -> None:
        """Estimate each window's mean and scale from `spectra` (N, 1, length)."""
        values = torch.cat([self._compute_log_means(part.to(self.mean.device)) for part in spectra.split(64)])[:, 0]
        variance = values.var(0, correction=0)
        median_variance = variance[variance > 1e-8].median().nan_to_num(1.0)
        self.mean.copy_(values.mean(0))
        self.scale.copy_((variance + median_variance).rsqrt())


class _ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, channels: int, stride: int, dilations: Sequence[int], strided_conv: int
    ) -> None:
        super().__init__()
        self.stride, (first, second) = stride, dilations
        first_stride, second_stride = (1, stride) if strided_conv else (stride, 1)
        self.path = nn.Sequential(
            nn.Conv1d(in_channels, channels, 3, first_stride, first, first, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(inplace=True),
            nn.Conv1d(channels, channels, 3, second_stride, second, second, bias=False),
            nn.BatchNorm1d(channels),
        )
        self.shortcut = nn.Sequential()
        if in_channels != channels or stride > 1:
            self.shortcut.extend([nn.Conv1d(in_channels, channels, 1, bias=False), nn.BatchNorm1d(channels)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.path(x).add_(self.shortcut(x[:, :, :: self.stride])).relu_()


class _LocallyConnected(nn.Module):
    """A convolution of width 5 to one channel, with separate weights and bias at each position."""

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        self.length = length
        self.weight = nn.Parameter(torch.randn(5, channels, length) * (2 / (5 * channels)) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(length))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        padded = functional.pad(x, (2, 2))
        taps = torch.stack([padded[:, :, start : start + self.length] for start in range(5)], 1)
        return ((taps * self.weight).sum((1, 2)) + self.bias)[:, None]


def _compute_receptive_field(strides: Sequence[int], dilations: Sequence[Sequence[int]], strided_conv: int) -> int:
    field = step = 1
    for stride, (first, second) in zip(strides, dilations, strict=True):
        field += 2 * step * (first + (1 if strided_conv else stride) * second)
        step *= stride
    return field


def dilations_for_field(field: int, strides: Sequence[int] = (1, 5, 1, 3), strided_conv: int = 0) -> list[list[int]]:
    """Return dilations with the pattern of DilationNet 1 and a receptive field close to `field` bins.

    Table 2.3 of the thesis sweeps the field without listing dilations. These are DilationNet 1's, raised to a power.
    `strides` and `strided_conv` are those of the `IsotopeNet`.

    >>> dilations_for_field(321, strided_conv=1)
    [[1, 3], [9, 27], [16, 5], [2, 1]]
    """
    options = ((np.array(DILATIONNET1) ** power).round().astype(int).tolist() for power in np.linspace(0, 3, 601))
    return min(options, key=lambda dilations: abs(_compute_receptive_field(strides, dilations, strided_conv) - field))
