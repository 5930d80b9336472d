"""Backbones that compute a feature vector at any point of a surface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from monai_ext.networks.points.xconv import Neighborhood, XConvolution, XTransform, build_dense_block
from monai_ext.ops.points.mixing import gather_rows
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.normals import local_covariance
from monai_ext.ops.points.sampling import Cloud
from monai_ext.utils.torch_geometric_import import import_torch_geometric

__all__ = ["PointBackbone", "PointCNN", "PointNet"]

GEOMETRIES = {"normals": 3, "covariance": 9, "none": 0}
BATCH_NORM_LEVELS = 2  # coarser levels have too few points for stable batch statistics


@dataclass
class Encoding:
    """A point cloud at several resolutions, finest first, with the features of each."""

    clouds: list[Cloud]
    features: list[Tensor]


class PointBackbone(nn.Module):
    """Resample a surface uniformly and encode it; `at` then decodes features at arbitrary points of it.

    Args:
        spacing: the point spacing of the finest level, in the cloud's unit. It doubles at each further level.
        channels: the number of channels at each level.
        out_channels: the number of channels that `at` returns.
        geometry: the input features besides the position: ``normals``, local ``covariance`` or ``none``.
        extent: the approximate radius of a whole cloud, by which positions are divided.
    """

    def __init__(
        self, spacing: float, channels: Sequence[int], out_channels: int, geometry: str, extent: float
    ) -> None:
        super().__init__()
        if geometry not in GEOMETRIES:
            raise ValueError(f"geometry must be one of {', '.join(GEOMETRIES)}, got {geometry!r}")
        self.spacing, self.channels, self.out_channels = spacing, tuple(channels), out_channels
        self.geometry, self.extent, self.in_channels = geometry, extent, 3 + GEOMETRIES[geometry]

    def forward(self, surface: Cloud) -> Encoding:
        """Encode `surface`, whose samples are at most `spacing` apart."""
        clouds, parents = [self._mask_normals(surface.resampled(self.spacing))], []
        for level in range(1, len(self.channels)):
            coarser, parent = clouds[-1].pooled(self.spacing * 2**level)
            clouds.append(coarser)
            parents.append(parent)
        finest = clouds[0]
        inputs = [finest.pos / self.extent, *[finest.normal] * (self.geometry == "normals")]
        if self.geometry == "covariance":
            inputs.append(local_covariance(finest.pos, 2 * self.spacing, finest.batch).flatten(1) / self.spacing**2)
        return Encoding(clouds, self._encode_levels(torch.cat(inputs, 1), clouds, parents))

    def at(self, encoding: Encoding, queries: Cloud) -> Tensor:
        """Return the features (Q, out_channels) at `queries` on the encoded surface."""
        return self._decode_queries(encoding, self._mask_normals(queries))

    def _mask_normals(self, cloud: Cloud) -> Cloud:
        return cloud if self.geometry == "normals" else replace(cloud, normal=torch.zeros_like(cloud.normal))

    def _encode_levels(self, inputs: Tensor, clouds: list[Cloud], parents: list[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def _decode_queries(self, encoding: Encoding, queries: Cloud) -> Tensor:
        raise NotImplementedError


class PointCNN(PointBackbone):
    """A U-Net of X-Conv layers (Li et al. 2018), with a final X-Conv that transfers the features to the queries.

    Unlike in the paper, the layers are residual, and the levels are voxel grids instead of random subsets, so that
    they do not depend on the scan's density.

    Args:
        spacing: see `PointBackbone`, also for `channels`, `out_channels`, `geometry` and `extent`.
        blocks: the number of X-Conv layers at each encoder level, after its downsampling layer.
        neighbours: K, the number of neighbors per point.
        rows: see `XConvolution`.
        batch_norm: use batch normalization in the two finest levels and at the queries. If a batch is one small
            crop, set it to False: its statistics depend on the crop's position, which inference cannot reproduce.
    """

    def __init__(
        self,
        spacing: float = 0.8,
        channels: Sequence[int] = (32, 64, 64, 96, 96),
        out_channels: int = 64,
        geometry: str = "normals",
        extent: float = 25.0,
        blocks: Sequence[int] = (1, 1, 2, 1, 1),
        neighbours: int = 12,
        rows: int | None = 4,
        batch_norm: bool = True,
    ) -> None:
        super().__init__(spacing, channels, out_channels, geometry, extent)
        if len(blocks) != len(channels) or blocks[-1] < 1:
            raise ValueError(f"blocks must have {len(channels)} entries, one per level, the last above 0; got {blocks}")
        self.neighbours, self.query_k = neighbours, min(8, neighbours)
        self.down, self.blocks, self.places, self.merges, self.up = (nn.ModuleList() for _ in range(5))
        self.shared = nn.ModuleList(XTransform(rows) for _ in channels) if rows else None
        for level, (input_width, width) in enumerate(zip((self.in_channels, *channels), channels, strict=False)):
            options: dict = {"rows": rows, "batch_norm": batch_norm and level < BATCH_NORM_LEVELS}
            self.down.append(XConvolution(input_width, width, self.query_k if level else neighbours, **options))
            options |= {"neighbours": neighbours, "shared": True}
            self.blocks.append(nn.ModuleList(XConvolution(width, width, **options) for _ in range(blocks[level])))
            if level >= BATCH_NORM_LEVELS:
                self.places.append(nn.Linear(3, width))
            if level + 1 < len(channels):
                self.merges.append(nn.Linear(channels[level + 1], width, bias=False))
                self.up.append(XConvolution(width, width, **options))
        self.to_queries = XConvolution(channels[0], out_channels, self.query_k, rows, 32, batch_norm=batch_norm)
        self.finish = build_dense_block(out_channels, out_channels, batch_norm)

    def _encode_levels(self, inputs: Tensor, clouds: list[Cloud], parents: list[Tensor]) -> list[Tensor]:
        features, neighborhoods, matrices, current = [], [], [], inputs
        for level, cloud in enumerate(clouds):
            spacing = self.spacing * 2**level
            neighborhoods.append(Neighborhood.from_clouds(cloud, cloud, self.neighbours, spacing))
            matrices.append(self.shared[level](neighborhoods[level])[0] if self.shared else None)
            incoming = (
                Neighborhood.from_clouds(clouds[level - 1], cloud, self.query_k, spacing / 2)
                if level
                else neighborhoods[0]
            )
            current = self.down[level](current, incoming)
            if level >= BATCH_NORM_LEVELS:
                current = current + self.places[level - BATCH_NORM_LEVELS](cloud.pos / self.extent)
            for block in self.blocks[level].children():
                current = current + block(current, neighborhoods[level], matrices[level])
            features.append(current)
        for level in reversed(range(len(parents))):
            merged = features[level] + gather_rows(self.merges[level](features[level + 1]), parents[level])
            features[level] = merged + self.up[level](merged, neighborhoods[level], matrices[level])
        return features

    def _decode_queries(self, encoding: Encoding, queries: Cloud) -> Tensor:
        neighborhood = Neighborhood.from_clouds(encoding.clouds[0], queries, self.query_k, self.spacing)
        features = self.to_queries(encoding.features[0], neighborhood)
        return features + self.finish(features)


class PointNet(PointBackbone):
    """PointNet (Qi et al. 2017): per-point features, concatenated with their maximum over the cloud.

    There are no T-Nets, because the input is already aligned. See `PointBackbone` for the arguments.
    """

    def __init__(
        self,
        spacing: float = 0.8,
        channels: Sequence[int] = (128, 128, 128),
        out_channels: int = 64,
        geometry: str = "normals",
        extent: float = 25.0,
    ) -> None:
        super().__init__(spacing, channels, out_channels, geometry, extent)
        if len(set(channels)) > 1:
            raise ValueError(
                f"channels must all be equal, since PointNet's levels pool the same features; got {channels}"
            )
        width = channels[0]
        self.local = nn.Sequential(build_dense_block(self.in_channels, 64, True), build_dense_block(64, 64, True))
        self.summary = nn.Sequential(build_dense_block(64, width, True), build_dense_block(width, 2 * width, True))
        self.spread = nn.Linear(2 * width, 64)
        self.segment = nn.Sequential(build_dense_block(128, 2 * width, True), build_dense_block(2 * width, width, True))
        self.finish = nn.Sequential(
            build_dense_block(width + 6, out_channels, True), build_dense_block(out_channels, out_channels, True)
        )

    def _encode_levels(self, inputs: Tensor, clouds: list[Cloud], parents: list[Tensor]) -> list[Tensor]:
        scatter = import_torch_geometric().utils.scatter
        local_features, batch = self.local(inputs), clouds[0].batch
        global_features = self.spread(scatter(self.summary(local_features), batch, reduce="max"))
        features = [self.segment(torch.cat([local_features, gather_rows(global_features, batch)], 1))]
        for parent in parents:
            features.append(scatter(features[-1], parent, reduce="mean"))
        return features

    def _decode_queries(self, encoding: Encoding, queries: Cloud) -> Tensor:
        cloud = encoding.clouds[0]
        nearest = nearest_neighbours(cloud.pos, queries.pos, 1, cloud.batch, queries.batch)[1][:, 0]
        offset = (queries.pos - cloud.pos[nearest]) / self.spacing
        return self.finish(torch.cat([gather_rows(encoding.features[0], nearest), offset, queries.normal], 1))
