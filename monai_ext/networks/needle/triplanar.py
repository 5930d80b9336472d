"""A classifier of voxels from three orthogonal planes."""

from collections.abc import Sequence

import torch
from torch import nn

from monai_ext.networks.needle.layers import FoldedConv, convert_to_channels_last, initialize_for_relu

__all__ = ["TriplanarCNN"]


class TriplanarCNN(nn.Module):
    """The orthogonal-view CNN of *Deep Learning Techniques for Multi-Dimensional Medical Image Analysis*, 4.2.2.

    Each plane passes through unpadded 3 x 3 convolutions, and dense layers classify the three concatenated results.
    It supports any voxel classification: `ops.orthogonal_planes` extracts its input, and `TriplanarInferer` applies it
    to whole volumes. Shapes: (N, 3 * in_channels, size, size) to logits (N, out_channels).

    The defaults are narrow, and use a stride instead of pooling, which preserves the position of a thin object.
    The ``paper`` preset has the thesis's `filters` 32, 48, 64 and 96, `dense` layers 128 and 64, `dropout` 0.5, 0.2 mm
    voxels, and RMSProp at 1e-4, then at 1e-5 on harvested false positives. It departs from the thesis as follows:

    - Our copy specifies no pooling. The preset pools once, after the last convolution, to 2 x 2.
    - Intensities are normalized and log-compressed instead of raw, and labels are interpolated instead of binary.
    - Samples come in groups of 96 from one crop. Most negatives are the crop's bright voxels instead of uniform, and
      they outnumber the positives, because a crop off the needle has none.
    - The thesis gives no length for its phases. Here the update phase is the last quarter of the run, after one harvest
      of at most 2^23 voxels, and 30% of its crops are centered on the 512 worst false positives.
    - The learning rate of the first phase warms up and decays linearly.
    - Flips, gain and gamma augment the samples, besides the 90 degree rotations. Without a ``beam_axis``, those are
      about all three axes.
    - Inference is coarse to fine, which the thesis only proposes, and pads the volume, so it classifies the border too.
    - RANSAC selects the longest run of voxels instead of the most voxels, least squares refines it, and a calibrated
      confidence decides whether there is a needle.

    Args:
        in_channels: number of channels of the volume.
        out_channels: number of classes.
        size: side length of the planes; must be odd.
        filters: output channel count of each convolution.
        pooling: (window, stride) of the max pooling after each convolution. A window of 1 is a strided convolution.
        dense: widths of the hidden dense layers.
        shared: use one filter bank for all three planes (SharedCNN), instead of one per plane (IndepCNN).
        dropout: dropout probability after each hidden dense layer.
        normalized: add a batch norm after each convolution, which the thesis does not have.
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 2,
        size: int = 21,
        filters: Sequence[int] = (16, 32, 32, 16),
        pooling: Sequence[Sequence[int]] = ((1, 2), (1, 1), (1, 1), (1, 1)),
        dense: Sequence[int] = (64, 32),
        shared: bool = True,
        dropout: float = 0.0,
        normalized: bool = True,
    ) -> None:
        super().__init__()
        if size % 2 == 0 or len(filters) != len(pooling) or not filters or not dense:
            actual = f"size {size}, {len(filters)} filters, {len(pooling)} poolings and {len(dense)} dense layers"
            raise ValueError(f"expected an odd size, a pooling for each filter, and a dense layer; got {actual}")
        feature_size = size
        for window, stride in pooling:
            feature_size, remainder = divmod(feature_size - 2 - window + stride, stride)
            if feature_size < 1 or remainder:
                raise ValueError(f"the pooling {pooling} does not tile planes of {size} pixels")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.size, self.feature_size = size, feature_size
        self.banks = nn.ModuleList(
            _build_filter_bank(in_channels, filters, pooling, normalized) for _ in range(1 if shared else 3)
        )
        widths, layers = [3 * filters[-1] * feature_size**2, *dense], []
        for in_features, out_features in zip(widths, dense, strict=False):
            layers += [nn.Linear(in_features, out_features), nn.ReLU(), nn.Dropout(dropout)]
        self.head = nn.Sequential(*layers, nn.Linear(dense[-1], out_channels))
        initialize_for_relu(self)

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        return self.head(self.compute_plane_features(planes))

    def compute_plane_features(self, planes: torch.Tensor) -> torch.Tensor:
        """Return the concatenated feature maps of the three planes, which are the input of the dense layers."""
        groups, features = planes.chunk(len(self.banks), 1), []
        for index, bank in enumerate(self.banks):
            maps = bank(convert_to_channels_last(groups[index].reshape(-1, self.in_channels, self.size, self.size)))
            features.append(maps.reshape(planes.shape[0], -1))
        return torch.cat(features, 1)


def _build_filter_bank(
    channels: int, filters: Sequence[int], pooling: Sequence[Sequence[int]], normalized: bool
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width, (window, stride) in zip(filters, pooling, strict=True):
        layers += [FoldedConv(channels, width, stride if window == 1 else 1, 0, normalized)]
        layers += [nn.MaxPool2d(window, stride)] * (window > 1)
        channels = width
    return nn.Sequential(*layers)
