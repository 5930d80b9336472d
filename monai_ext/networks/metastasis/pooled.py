"""Fully convolutional patch classifiers, which pool a feature map and so process a whole region in one pass."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from monai_ext.networks.metastasis.base import (
    HIGH_CHANNELS,
    LOW_CHANNELS,
    PatchClassifier,
    PatchDescription,
    pad_by_mirroring,
)

MAX_PERIODIC_FRACTION = 0.75  # of `patch_size`; above this, one period costs more than four padded patches


class Stage(NamedTuple):
    """Unpadded `layers`, with their vertical `receptive_field` and `stride` in input rows."""

    layers: Callable[[torch.Tensor], torch.Tensor]
    receptive_field: int
    stride: int = 1

    def stream_bands(self, bands: Iterable[torch.Tensor], row_count: int = 32) -> Iterator[torch.Tensor]:
        """Yield the output in bands of `row_count` rows, from consecutive input `bands` of any height."""
        required_rows, buffered = (row_count - 1) * self.stride + self.receptive_field, None
        for band in bands:
            buffered = band if buffered is None else torch.cat([buffered, band], 2)
            while buffered.shape[2] >= required_rows:
                yield self.layers(buffered[:, :, :required_rows])
                buffered = buffered[:, :, row_count * self.stride :]
        if buffered is not None and buffered.shape[2] >= self.receptive_field:
            yield self.layers(buffered)

    def apply_periodically(self, x: torch.Tensor) -> torch.Tensor:
        """Return one period of the output, from one period `x` of an input that repeats along both axes."""
        x = x.permute(0, 2, 3, 1)  # indexing would not preserve the channels-last layout
        for axis in (1, 2):
            period = x.shape[axis]
            x = x.index_select(
                axis, torch.arange(period + self.receptive_field - self.stride, device=x.device) % period
            )
        return self.layers(x.permute(0, 3, 1, 2))


class PooledPatchNet(PatchClassifier):
    """Computes f_l as the means of a feature map over concentric windows, and f_h from it with one more layer.

    The map is computed without padding, so one pass over a region gives exactly what its patches would. On a CPU that
    pass streams through the layers in bands: whole maps would not fit the cache, and allocating them takes a quarter
    of the time.

    Args:
        patch_size: the patch size in pixels.
        stride: the distance between the patches of a heatmap, a multiple of `feature_stride`.
        feature_stride: the distance in pixels between two features.
        pool_sizes: the window sizes in features; the first covers a whole patch.
        num_classes: the number of logits.
    """

    def __init__(
        self, patch_size: int, stride: int, feature_stride: int, pool_sizes: Sequence[int], num_classes: int = 2
    ) -> None:
        if stride < 1 or stride % feature_stride:
            raise ValueError(f"stride must be a multiple of {feature_stride}, got {stride}")
        super().__init__(patch_size, stride)
        self.pool_sizes, self.pool_stride = list(pool_sizes), stride // feature_stride
        self.embed = nn.Sequential(
            nn.BatchNorm1d(LOW_CHANNELS), nn.Dropout(0.1), nn.Linear(LOW_CHANNELS, HIGH_CHANNELS), nn.ReLU()
        )
        self.classify = nn.Linear(HIGH_CHANNELS, num_classes)

    @abstractmethod
    def compute_features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the (B, 768 / len(pool_sizes), h, w) features of (B, 3, H, W) `pixels`."""

    @abstractmethod
    def list_stages(self) -> list[Stage]:
        """Return the layers of `compute_features` as stages, for streaming a region."""

    def describe(self, patches: torch.Tensor) -> PatchDescription:
        features = self.compute_features(patches)
        means = [crop_margin(features, max(features.shape[2] - side, 0) // 2).mean((2, 3)) for side in self.pool_sizes]
        return self._classify_descriptors(torch.cat(means, 1))

    def classify_orientations(self, patch: torch.Tensor) -> torch.Tensor:
        _, height, width = patch.shape
        is_aligned = not (height % self.stride or height % 2 or self.patch_size % 2)
        if height != width or not is_aligned or height > MAX_PERIODIC_FRACTION * self.patch_size:
            return super().classify_orientations(patch)
        # Mirroring makes a periodic image, in which a flip equals a shift by half the period. The four flips therefore
        # share one period of each feature map: for 96 px padded to 180 px, that saves over half of the arithmetic.
        period = pad_by_mirroring(patch, [2 * height] * 2).roll([self.patch_size // 2 - height] * 2, (1, 2))
        x = torch.stack([period, period.mT])
        for stage in [*self.list_stages(), Stage(self._pool_features, self.pool_sizes[0], self.pool_stride)]:
            x = stage.apply_periodically(x)
        low = x[:, :, :: height // self.stride, :: height // self.stride]
        return self._classify_descriptors(low.permute(0, 2, 3, 1).flatten(0, 2)).logits

    def describe_region(self, region: torch.Tensor, wanted: torch.Tensor | None = None) -> PatchDescription:
        first, *others = self.list_stages()
        band_rows = 32 if region.is_cpu else 2 * region.shape[1]  # a GPU is fastest on whole maps
        bands = first.stream_bands([region[None]], band_rows // 2)  # the first stage has the widest feature maps
        for stage in others:
            bands = stage.stream_bands(bands, band_rows)
        bands = Stage(self._pool_features, self.pool_sizes[0], self.pool_stride).stream_bands(bands, band_rows // 2)
        descriptions, top = [], 0
        for low in (band[0].permute(1, 2, 0) for band in bands):
            selected = low.flatten(0, 1) if wanted is None else low[wanted[top : top + len(low)]]
            descriptions.append(self._classify_descriptors(selected))
            top += len(low)
        return PatchDescription(*map(torch.cat, zip(*descriptions, strict=True)))

    def _pool_features(self, features: torch.Tensor) -> torch.Tensor:
        means = [
            functional.avg_pool2d(crop_margin(features, (self.pool_sizes[0] - side) // 2), side, self.pool_stride)
            for side in self.pool_sizes
        ]
        return torch.cat(means, 1)

    def _classify_descriptors(self, low: torch.Tensor) -> PatchDescription:
        high = self.embed(low)
        return PatchDescription(self.classify(high), low, high)


def apply_max_pool(x: torch.Tensor, size: int, padding: int = 0) -> torch.Tensor:
    """Apply max-pooling with stride 2, avoiding torch's argmax on a CPU when no gradient is required."""
    if x.requires_grad or padding > 0 or x.is_cuda:
        return functional.max_pool2d(x, size, 2, padding)
    for _ in range(2):
        stop = x.shape[2] - size + 1
        maximum = x[:, :, :stop:2]
        for start in range(1, size):
            maximum = torch.maximum(maximum, x[:, :, start : start + stop : 2])
        x = maximum.transpose(2, 3)
    return x


def crop_margin(image: torch.Tensor, margin: int) -> torch.Tensor:
    """Remove `margin` pixels from each edge of `image`."""
    return image[..., margin : image.shape[-2] - margin, margin : image.shape[-1] - margin]
