"""PointCNN's X-Conv layer and its point neighborhoods."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from monai_ext.ops.points.mixing import compute_edge_weights, gather_rows, mix_neighbors
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud

__all__ = ["XConvolution", "XTransform"]

GEOMETRY_CHANNELS = 11
CPU_CHUNK_VALUES = 2**20  # elements per chunk of per-edge features; larger tensors miss the CPU cache


@dataclass
class Neighborhood:
    """The K nearest source points of each target point.

    Attributes:
        index: source indices (N, K), sorted by distance.
        geometry: edge features (11, N, K): the offset, the difference of the normals, the offset's projection on each
            normal, the dot product of the normals, the distance, and a constant 1.
    """

    index: Tensor
    geometry: Tensor

    @classmethod
    def from_clouds(cls, source: Cloud, target: Cloud, k: int, unit: float) -> Self:
        """Find the `k` nearest `source` points of each `target` point, with lengths divided by `unit`."""
        distance, index = nearest_neighbours(source.pos, target.pos, k, source.batch, target.batch)
        # Channel-first layout, because reductions over a last axis of size 3 are slow.
        neighbors = torch.cat([source.pos / unit, source.normal], 1).T.contiguous().index_select(1, index.flatten())
        neighbors, target_normal = neighbors.view(6, -1, k), target.normal.T[..., None]
        offset, normal = neighbors[:3] - (target.pos / unit).T[..., None], neighbors[3:]
        products = [
            2 * (offset * target_normal).sum(0),
            2 * (offset * normal).sum(0),
            2 - 2 * (normal * target_normal).sum(0),
        ]
        scalars = torch.stack([*products, distance / unit - 1, torch.ones_like(distance)])
        return cls(index, torch.cat([offset, 2 * (normal - target_normal), scalars]))


def build_dense_block(in_channels: int, out_channels: int, batch_norm: bool = False) -> nn.Sequential:
    """Build a linear layer followed by a normalization layer and a ReLU."""
    norm = nn.BatchNorm1d if batch_norm else nn.LayerNorm
    return nn.Sequential(nn.Linear(in_channels, out_channels, bias=False), norm(out_channels), nn.ReLU(inplace=True))


def compute_chunk_size(rows: Tensor, values_per_row: int) -> int:
    """Return how many of `rows` to process at once: about `CPU_CHUNK_VALUES` values on the CPU, otherwise all."""
    return max(1, CPU_CHUNK_VALUES // values_per_row if rows.is_cpu else len(rows))


class XTransform(nn.Module):
    """A low-rank, permutation-equivariant X matrix: a few rows, with each column computed from one neighbor.

    Args:
        rows: the number of rows of X.
        lifted: the number of hidden channels computed from the edge features.
    """

    def __init__(self, rows: int = 4, lifted: int = 16) -> None:
        super().__init__()
        self.lift = nn.Parameter(torch.randn(lifted, GEOMETRY_CHANNELS) / 4)
        self.weight = nn.Parameter(torch.randn(rows, lifted) * 2 / lifted**0.5)

    def forward(self, around: Neighborhood, with_sums: bool = False) -> tuple[Tensor, Tensor]:
        """Return X (rows, N, K) and, if `with_sums`, the hidden channels summed over the neighbors (lifted, N)."""
        return compute_edge_weights(around.geometry, self.lift, self.weight, with_sums)


class XConvolution(nn.Module):
    """X-Conv (Li et al. 2018): a matrix X, predicted from the neighbors' offsets, mixes their features.

    torch-geometric's ``XConv`` requires ``pyg-lib`` and cannot change the point set. This layer also uses the normals.

    Args:
        in_channels: the number of channels of the source points.
        out_channels: the number of channels of the target points.
        neighbours: K, the number of neighbors per target point.
        rows: the number of rows of the `XTransform`. If None, X is K x K as published: it is computed from all offsets
            jointly, also mixes the lifted edge features, and is followed by a separable convolution.
        lifted: the number of hidden channels computed from the edge features.
        shared: X is passed to `forward`, so that layers with the same neighborhood compute it once. Otherwise the
            layer has an `XTransform`, and also receives the sum of the lifted edge features.
        batch_norm: use batch normalization instead of layer normalization; for layers with many points.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        neighbours: int,
        rows: int | None = 4,
        lifted: int = 16,
        shared: bool = False,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.rows = rows
        if rows is None:
            matrix_size, channels = neighbours**2, in_channels + lifted
            self.lift = nn.Sequential(build_dense_block(GEOMETRY_CHANNELS, lifted), build_dense_block(lifted, lifted))
            # X starts as the identity, because a random X scrambles the features of each point differently.
            output_layer = nn.Linear(matrix_size, matrix_size)
            output_layer.load_state_dict(
                {"weight": torch.zeros(matrix_size, matrix_size), "bias": torch.eye(neighbours).flatten()}
            )
            self.matrix = nn.Sequential(
                build_dense_block(3 * neighbours, matrix_size),
                build_dense_block(matrix_size, matrix_size),
                output_layer,
            )
            multiplier = min(4, -(-out_channels // channels))
            self.depthwise = nn.Parameter(torch.randn(multiplier, neighbours, channels) / neighbours**0.5)
            self.convolve = build_dense_block(channels * multiplier, out_channels, batch_norm)
        else:
            self.transform = None if shared else XTransform(rows, lifted)
            self.convolve = build_dense_block(in_channels * rows + lifted * (not shared), out_channels, batch_norm)

    def forward(self, features: Tensor, around: Neighborhood, matrix: Tensor | None = None) -> Tensor:
        """Compute the target points' features (N, out_channels) from the source `features` (M, in_channels)."""
        if self.rows is None:
            chunk_size = compute_chunk_size(around.index, self.depthwise[0].numel())
            chunks = zip(around.index.split(chunk_size), around.geometry.split(chunk_size, 1), strict=True)
            return self.convolve(torch.cat([self._apply_full_matrix(features, Neighborhood(*c)) for c in chunks]))
        if matrix is not None:
            return self.convolve(mix_neighbors(features, around.index, matrix).flatten(1))
        local_matrix, lifted = self.transform(around, True)  # type: ignore[misc]
        return self.convolve(torch.cat([mix_neighbors(features, around.index, local_matrix).flatten(1), lifted.T], 1))

    def _apply_full_matrix(self, features: Tensor, neighborhood: Neighborhood) -> Tensor:
        geometry, (point_count, k) = neighborhood.geometry.permute(1, 2, 0), neighborhood.index.shape
        matrix = self.matrix(geometry[..., :3].flatten(1)).view(point_count, k, k)
        mixed = matrix @ torch.cat([gather_rows(features, neighborhood.index), self.lift(geometry)], 2)
        return torch.cat([(mixed * kernel).sum(1) for kernel in self.depthwise], 1)
