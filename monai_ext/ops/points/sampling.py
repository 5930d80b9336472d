"""Point clouds and their downsampling: uniform on a voxel grid, or foveated."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

__all__ = ["Cloud", "fovea_log_weights", "weighted_sample"]

MIN_VOXEL_AREA_FRACTION = 0.2  # of the median area per voxel


@dataclass
class Cloud:
    """Point samples of one or more surfaces.

    Attributes:
        pos: positions, (N, 3).
        normal: normals, (N, 3). An averaged normal is shorter than 1 where the surface is curved.
        area: the surface area that each point represents, (N,).
        batch: each point's surface index, (N,), in ascending order.
    """

    pos: Tensor
    normal: Tensor
    area: Tensor
    batch: Tensor

    @classmethod
    def from_rows(cls, rows: Tensor, batch: Tensor | None = None) -> Self:
        """Create a cloud from `rows` (N, 7) of position, normal and area."""
        batch = rows.new_zeros(len(rows), dtype=torch.long) if batch is None else batch
        return cls(rows[:, :3].contiguous(), rows[:, 3:6].contiguous(), rows[:, 6].contiguous(), batch)

    def rows(self) -> Tensor:
        """Return the position, normal and area of each point, (N, 7)."""
        return torch.cat([self.pos, self.normal, self.area[:, None]], 1)

    def __len__(self) -> int:
        return len(self.pos)

    def __getitem__(self, index: Tensor | slice) -> Self:
        columns = (self.pos, self.normal, self.area, self.batch)
        if isinstance(index, slice):
            return type(self)(*(column[index] for column in columns))
        rows = (index.nonzero()[:, 0] if index.dtype == torch.bool else index).to(self.pos.device)
        return type(self)(*(column.index_select(0, rows) for column in columns))  # faster than indexing

    def moved(self, matrix: Tensor) -> Self:
        """Return the cloud transformed by `matrix`, a 4x4 rotation, reflection or translation."""
        rotation, translation = matrix[:3, :3].T.to(self.pos), matrix[:3, 3].to(self.pos)
        return type(self)(self.pos @ rotation + translation, self.normal @ rotation, self.area, self.batch)

    def pooled(self, size: float) -> tuple[Self, Tensor]:
        """Return the area-weighted mean of each occupied voxel of `size`, and each input point's voxel index."""
        voxels = (self.pos / size).floor().long()
        voxels -= voxels.amin(0)
        keys = self.batch
        for axis, span in enumerate((voxels.amax(0) + 1).tolist()):
            keys = keys * span + voxels[:, axis]
        unique, parent = keys.unique(return_inverse=True)
        area = self.area.clamp_min(1e-12)
        sums = [parent.bincount(column * area) for column in (*self.pos.unbind(1), *self.normal.unbind(1))]
        total = parent.bincount(area)
        means = torch.stack(sums, 1) / total[:, None]
        batch = torch.zeros_like(unique).scatter_(0, parent, self.batch)
        return type(self)(means[:, :3].contiguous(), means[:, 3:].contiguous(), total, batch), parent

    def thinned(self, size: float) -> tuple[Self, Tensor]:
        """Pool like `pooled`, but with equal weights; the output areas are point counts."""
        return replace(self, area=torch.ones_like(self.area)).pooled(size)

    def resampled(self, spacing: float) -> Self:
        """Resample the surface uniformly at `spacing`, dropping voxels that contain very little area."""
        voxels = self.pooled(spacing)[0]
        return voxels[voxels.area >= MIN_VOXEL_AREA_FRACTION * voxels.area.median()]


def fovea_log_weights(points: Tensor, fovea: Tensor, sigma: float, floor: float = 0.0) -> Tensor:
    """Return the logarithm of the RBF kernel (Eq. 5.1) around `fovea`, with the kernel clamped to at least `floor`."""
    log_kernel = -(points - fovea).square().sum(1) / (2 * sigma**2)
    return log_kernel.clamp_min(log_kernel.new_tensor(floor).log())


def weighted_sample(log_weights: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """Sample `count` indices by weight without replacement, or all if there are fewer, in ascending order.

    This is Algorithm 3 in one pass: the top `count` of `log_weights` plus Gumbel noise.
    """
    noise = -(-torch.rand(len(log_weights), generator=generator).clamp_min_(1e-20).log_()).log_()
    keys = log_weights + noise.to(log_weights.device)
    return keys.topk(min(count, len(keys)), sorted=False).indices.sort().values
