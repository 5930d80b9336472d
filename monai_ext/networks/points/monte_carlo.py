"""Transfer features from a surface to the nodes of a grid around it."""

import math

import torch
from torch import Tensor, nn

from monai_ext.networks.points.xconv import build_dense_block, compute_chunk_size
from monai_ext.ops.points.mixing import gather_rows, mix_neighbors
from monai_ext.ops.points.neighbors import nearest_neighbours, radius_neighbours
from monai_ext.ops.points.sampling import Cloud
from monai_ext.utils.torch_geometric_import import import_torch_geometric

__all__ = ["MaxPoolCoupling", "MonteCarloConv"]

BANDWIDTH = 0.25  # of the kernel density estimate, as a fraction of the radius


def build_sparse_grid(cloud: Cloud, step: float, reach: float) -> Cloud:
    """Return the nodes of a regular grid with spacing `step` that are within `reach` of the points of `cloud`."""
    cells = cloud.pooled(2 * step)[0]
    span = math.ceil(reach / (2 * step))
    cell_offsets = torch.cartesian_prod(*[torch.arange(-span, span + 1).to(cloud.pos)] * 3)
    cells.pos = (cells.pos / (2 * step)).floor() + 0.5
    dilated = _replicate_points(cells, cell_offsets)
    dilated.pos = dilated.pos * 2 * step
    cells = dilated.pooled(2 * step)[0]
    cells = cells[_compute_nearest_distance(cloud, cells) <= reach + 0.87 * step]  # 0.87: half a unit cube's diagonal
    corners = torch.cartesian_prod(*[cloud.pos.new_tensor([-0.5, 0.5])] * 3) * step
    nodes = _replicate_points(cells, corners)
    return nodes[_compute_nearest_distance(cloud, nodes) <= reach]


def _replicate_points(cloud: Cloud, offsets: Tensor) -> Cloud:
    copies = cloud[torch.arange(len(cloud), device=offsets.device).repeat_interleave(len(offsets))]
    copies.pos = copies.pos + offsets.repeat(len(cloud), 1)
    return copies


def _compute_nearest_distance(cloud: Cloud, queries: Cloud) -> Tensor:
    return nearest_neighbours(cloud.pos, queries.pos, 1, cloud.batch, queries.batch)[0][:, 0]


def estimate_density(cloud: Cloud, sigma: float) -> Tensor:
    """Return the unnormalized Gaussian density (Eq. 5.7) at each point, truncated at 3 `sigma`."""
    source, target = radius_neighbours(cloud.pos, cloud.pos, 3 * sigma, cloud.batch, cloud.batch)
    kernel = (-(cloud.pos[source] - cloud.pos[target]).square().sum(1) / (2 * sigma**2)).exp()
    return target.bincount(kernel, len(cloud))


class MonteCarloConv(nn.Module):
    """Monte Carlo convolution (Hermosilla et al. 2018; Eq. 5.6, where r is the radius of the receptive field).

    Points are weighted by their inverse density, so the result is independent of the sampling. The density is
    estimated once per point, not per receptive field.

    Args:
        in_channels: the number of channels of the source points.
        out_channels: the number of channels of the target points.
        radius: the radius of the receptive field.
        neighbours: the number of nearest points that contribute, with `kernels` kernels shared by all channels. If
            None, all points within `radius` contribute and each channel has a separate kernel, as published.
        kernels: the number of shared kernels; unused if `neighbours` is None.
    """

    def __init__(
        self, in_channels: int, out_channels: int, radius: float, neighbours: int | None = 16, kernels: int = 4
    ) -> None:
        super().__init__()
        self.radius, self.neighbours = radius, neighbours
        kernel_count = in_channels if neighbours is None else kernels
        layers = [nn.Linear(3, 16), nn.Linear(16, 16), nn.Linear(16, kernel_count)]
        self.kernel = nn.Sequential(layers[0], nn.ReLU(inplace=True), layers[1], nn.ReLU(inplace=True), layers[2])
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
        self.mix = build_dense_block(in_channels * (1 if neighbours is None else kernels), out_channels)

    def forward(self, features: Tensor, source: Cloud, target: Cloud) -> Tensor:
        """Compute the features (M, out_channels) of `target` from the `features` (N, in_channels) of `source`."""
        return self.mix(self.integrate(features, source, target))

    def integrate(self, features: Tensor, source: Cloud, target: Cloud) -> Tensor:
        """Return the sums of Eq. 5.6, before channel mixing."""
        weighted = features / estimate_density(source, BANDWIDTH * self.radius)[:, None]
        if self.neighbours is None:
            edges = radius_neighbours(source.pos, target.pos, self.radius, source.batch, target.batch)
            sums = weighted.new_zeros(len(target), weighted.shape[1])
            for sources, targets in edges.split(compute_chunk_size(edges[0], weighted.shape[1]), 1):
                kernels = self.kernel((target.pos[targets] - source.pos[sources]) / self.radius)
                sums.index_add_(0, targets, gather_rows(weighted, sources) * kernels)
            return sums
        distance, index = nearest_neighbours(source.pos, target.pos, self.neighbours, source.batch, target.batch)
        kernels = self.kernel((target.pos[:, None] - gather_rows(source.pos, index)) / self.radius)
        return mix_neighbors(weighted, index, kernels.permute(2, 0, 1) * (distance <= self.radius)).flatten(1)


class MaxPoolCoupling(nn.Module):
    """Max-pool the source features within `radius` of each target. See `MonteCarloConv` for the arguments."""

    def __init__(self, in_channels: int, out_channels: int, radius: float) -> None:
        super().__init__()
        self.radius = radius
        self.mix = build_dense_block(in_channels, out_channels)

    def forward(self, features: Tensor, source: Cloud, target: Cloud) -> Tensor:
        scatter = import_torch_geometric().utils.scatter
        sources, targets = radius_neighbours(source.pos, target.pos, self.radius, source.batch, target.batch)
        return self.mix(scatter(gather_rows(features, sources), targets, dim_size=len(target), reduce="max"))
