"""The first half of ResNet-18, without its padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from monai_ext.networks.metastasis.pooled import PooledPatchNet, Stage, apply_max_pool
from monai_ext.networks.timm_encoder import fetch_pretrained_model

__all__ = ["ResidualPatchNet"]

TIMM_NAME = "resnet18.a1_in1k"
STAGE_CHANNELS = (64, 128, 256)
POOL_SIZES = (6, 4, 2)


class ResidualPatchNet(PooledPatchNet):
    """The first three stages of ResNet-18. A patch gives 6 x 6 features, 16 px apart, with no padding.

    The outer part of that patch has little influence. Training therefore uses smaller patches, from 64 px, for which
    each layer pads its input by reflection. Unlike zero padding, reflection resembles tissue.

    Args:
        stride: the distance between the patches of a heatmap, a multiple of 16.
        depths: the number of blocks in each stage, 1 or 2. They determine `patch_size`: 228 px for (2, 2, 1), and
            180 px for (1, 1, 1), which takes 60% of the time.
        num_classes: the number of logits.
    """

    def __init__(self, stride: int = 16, depths: Sequence[int] = (2, 2, 1), num_classes: int = 2) -> None:
        if len(depths) != len(STAGE_CHANNELS) or not set(depths) <= {1, 2}:
            raise ValueError(f"depths must be three block counts of 1 or 2, got {depths}")
        blocks, channels, feature_stride, receptive_field = {}, STAGE_CHANNELS[0], 4, 12
        for stage, (depth, out_channels) in enumerate(zip(depths, STAGE_CHANNELS, strict=True), 1):
            for index in range(depth):
                block_stride = out_channels // channels
                blocks[f"layer{stage}.{index}"] = _ResidualBlock(channels, out_channels, block_stride)
                receptive_field += 2 * feature_stride * (1 + block_stride)
                channels, feature_stride = out_channels, feature_stride * block_stride
        patch_size = receptive_field + (POOL_SIZES[0] - 1) * feature_stride
        super().__init__(patch_size, stride, feature_stride, POOL_SIZES, num_classes)
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, bias=False), nn.BatchNorm2d(64)
        self.blocks: Any = nn.ModuleList(blocks.values())
        self._timm_names = ["conv1", "bn1", *blocks]

    def load_pretrained(self) -> None:
        """Download and load the ImageNet weights."""
        source = fetch_pretrained_model(TIMM_NAME)
        for name, layer in zip(self._timm_names, [self.conv1, self.bn1, *self.blocks], strict=True):
            layer.load_state_dict(source.get_submodule(name).state_dict())

    def compute_features(self, pixels: torch.Tensor) -> torch.Tensor:
        padding = int(pixels.shape[-1] < self.patch_size)
        x = self._apply_stem(pixels, padding)
        for block in self.blocks:
            x = block(x, padding)
        return x

    def list_stages(self) -> list[Stage]:
        blocks = (Stage(block, 3 + 2 * block.stride, block.stride) for block in self.blocks)
        return [Stage(self._apply_stem, 11, 4), *blocks]

    def _apply_stem(self, pixels: torch.Tensor, padding: int = 0) -> torch.Tensor:
        x = self.conv1(_pad_reflect((pixels / 255 - 0.45) * 4.4, 3 * padding))
        return self.bn1(apply_max_pool(x, 3, padding)).relu_()  # pooling first leaves a quarter of the values


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.conv1, self.bn1 = nn.Conv2d(in_channels, out_channels, 3, stride, bias=False), nn.BatchNorm2d(out_channels)
        self.conv2, self.bn2 = nn.Conv2d(out_channels, out_channels, 3, bias=False), nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)]
            )

    def forward(self, x: torch.Tensor, padding: int = 0) -> torch.Tensor:
        y = self.bn2(self.conv2(_pad_reflect(self.bn1(self.conv1(_pad_reflect(x, padding))).relu_(), padding)))
        offset = (1 - padding) * (1 + self.stride)
        return y.add_(self.downsample(x[:, :, offset:, offset:])[:, :, : y.shape[2], : y.shape[3]]).relu_()


def _pad_reflect(x: torch.Tensor, padding: int) -> torch.Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return functional.pad(x, [padding, padding, padding, padding], "reflect") if padding > 0 else x
