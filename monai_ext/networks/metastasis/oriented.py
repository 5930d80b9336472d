"""A compact patch classifier that is invariant to 90° rotations and reflections."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from monai_ext.networks.metastasis.base import LOW_CHANNELS, pad_by_mirroring
from monai_ext.networks.metastasis.pooled import PooledPatchNet, Stage, apply_max_pool

__all__ = ["OrientedPatchNet"]

ORIENTATION_COUNT = 8


class OrientedPatchNet(PooledPatchNet):
    """Four unpadded convolutions describe the texture within 48 px. A 96 px patch gives 7 x 7 features, 8 px apart.

    Each filter is used in all eight rotations and reflections, so the output is invariant to them. Patches of 64 and 80
    px are accepted too, which makes training cheaper.

    Args:
        channels: the output channels of the four convolutions, each a multiple of 8.
        stride: the distance between the patches of a heatmap, a multiple of 8.
        num_classes: the number of logits.

    Example:
        >>> logits, low, high = OrientedPatchNet().eval().describe_region(torch.zeros(3, 112, 128))
        >>> logits.shape, low.shape, high.shape
        (torch.Size([6, 2]), torch.Size([6, 768]), torch.Size([6, 32]))
    """

    def __init__(self, channels: Sequence[int] = (64, 64, 96, 256), stride: int = 16, num_classes: int = 2) -> None:
        if len(channels) != 4 or any(count < 1 or count % ORIENTATION_COUNT for count in channels):
            raise ValueError(f"channels must be four multiples of 8, got {channels}")
        super().__init__(96, stride, 8, (7, 3), num_classes)
        self.orientation_count = ORIENTATION_COUNT
        self.convolutions = nn.Sequential(
            _OrientedConv(3, channels[0], 6, stride=2, pool_size=2, is_first=True),
            _OrientedConv(channels[0], channels[1], 3),
            _OrientedConv(channels[1], channels[2], 3, pool_size=3),
            _OrientedConv(channels[2], channels[3], 3),
        )
        self.textures = nn.Sequential(
            nn.Linear(2 * channels[3] // ORIENTATION_COUNT, LOW_CHANNELS // 2, bias=False),
            nn.BatchNorm1d(LOW_CHANNELS // 2),
            nn.ReLU(),
        )

    def compute_features(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._pool_orientations(self.convolutions(_normalize_pixels(pixels)))

    def classify_orientations(self, patch: torch.Tensor) -> torch.Tensor:
        logits = self.describe(pad_by_mirroring(patch, [self.patch_size] * 2)[None]).logits
        return logits.expand(ORIENTATION_COUNT, -1)  # the network is invariant

    def list_stages(self) -> list[Stage]:
        first, second, third, fourth = self.convolutions
        return [
            Stage(lambda pixels: first(_normalize_pixels(pixels)), 8, 4),
            Stage(second, 3),
            Stage(third, 5, 2),
            Stage(lambda x: self._pool_orientations(fourth(x)), 3),
        ]

    def _pool_orientations(self, features: torch.Tensor) -> torch.Tensor:
        oriented = features.permute(0, 2, 3, 1)
        batch, height, width, channels = oriented.shape
        oriented = oriented.reshape(-1, self.orientation_count, channels // self.orientation_count)
        textures = self.textures(torch.cat([oriented.mean(1), oriented.amax(1)], 1))
        return textures.view(batch, height, width, -1).permute(0, 3, 1, 2)


class _OrientedConv(nn.Module):
    """A group convolution over the symmetries of the square, then optional max-pooling, batch norm and ReLU.

    Channels are ordered by orientation, then by filter. Rotating the input rotates the output and permutes its
    orientations.
    """

    weight_indices: torch.Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        pool_size: int = 0,
        is_first: bool = False,
    ) -> None:
        super().__init__()
        self.stride, self.pool_size, self.filter_count = stride, pool_size, out_channels // ORIENTATION_COUNT
        fan_in = in_channels * kernel_size**2
        self.weight = nn.Parameter(torch.randn(self.filter_count, fan_in) / (3 * fan_in) ** 0.5)
        self.norm = nn.BatchNorm2d(self.filter_count)
        in_orientations = 1 if is_first else ORIENTATION_COUNT
        indices = torch.arange(self.weight.numel()).view(self.filter_count, in_orientations, -1, *[kernel_size] * 2)
        transformed = [
            _apply_symmetry(indices if is_first else indices[:, _compute_permutation(symmetry)], symmetry)
            for symmetry in range(ORIENTATION_COUNT)
        ]
        # The index into `weight` of each element of the full kernel, in channels-last layout.
        indices = torch.cat(transformed).flatten(1, 2).permute(0, 2, 3, 1).contiguous()
        self.register_buffer("weight_indices", indices, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kernel = self.weight.flatten().index_select(0, self.weight_indices.flatten()).view(self.weight_indices.shape)
        x = functional.conv2d(x, kernel.permute(0, 3, 1, 2), stride=self.stride)
        if self.pool_size > 0:
            x = apply_max_pool(x, self.pool_size)
        batch, channels, height, width = x.shape
        # A filter's orientations share batch statistics, so they are folded into the width axis.
        x = self.norm(x.permute(0, 2, 3, 1).reshape(batch, height, -1, self.filter_count).permute(0, 3, 1, 2)).relu_()
        return x.permute(0, 2, 3, 1).reshape(batch, height, width, channels).permute(0, 3, 1, 2)


def _normalize_pixels(pixels: torch.Tensor) -> torch.Tensor:
    return (pixels.contiguous(memory_format=torch.channels_last) / 255 - 0.65) * 4


def _apply_symmetry(x: torch.Tensor, symmetry: int) -> torch.Tensor:
    return torch.rot90(x.flip(-1) if symmetry >= 4 else x, symmetry % 4, (-2, -1))


def _compute_permutation(symmetry: int) -> list[int]:
    """Return, for each orientation, the orientation that the symmetry `symmetry` maps to it."""
    views = [_apply_symmetry(torch.arange(4).view(2, 2), index) for index in range(ORIENTATION_COUNT)]
    transformed = [_apply_symmetry(view, symmetry).tolist() for view in views]
    return [transformed.index(view.tolist()) for view in views]
