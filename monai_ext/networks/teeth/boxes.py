"""Mask-MCNet's region proposals. A box is (6,): its center and size in mm, axis-aligned in the arch frame."""

from collections.abc import Sequence

import torch
from monai.data.box_utils import box_iou
from torch import Tensor, nn

from monai_ext.networks.points.monte_carlo import MaxPoolCoupling, MonteCarloConv, build_sparse_grid
from monai_ext.networks.points.xconv import build_dense_block
from monai_ext.ops.points.mixing import gather_rows
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud
from monai_ext.utils.errors import InputError

__all__ = ["ToothProposer"]

SHIFT_UNIT, LOG_SCALE_UNIT = 2.0, 0.25  # residual scales: mm, and log of the size ratio


def compute_box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise IoU (N, M) of the boxes `first` and `second`."""
    corners = [torch.cat([box[:, :3] - box[:, 3:] / 2, box[:, :3] + box[:, 3:] / 2], 1) for box in (first, second)]
    return torch.as_tensor(box_iou(*corners))


def compute_box_residuals(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the regression targets that map `boxes` to `targets`."""
    shift, log_scale = targets[:, :3] - boxes[:, :3], (targets[:, 3:] / boxes[:, 3:]).log()
    return torch.cat([shift / SHIFT_UNIT, log_scale / LOG_SCALE_UNIT], 1)


def apply_residuals(boxes: Tensor, residuals: Tensor) -> Tensor:
    """Apply `residuals` to `boxes`; the inverse of `compute_box_residuals`."""
    scale = (LOG_SCALE_UNIT * residuals[:, 3:]).clamp(-1, 1).exp()
    return torch.cat([boxes[:, :3] + SHIFT_UNIT * residuals[:, :3], boxes[:, 3:] * scale], 1)


class ToothProposer(nn.Module):
    """Compute features on a grid near the surface, and score and regress anchor boxes on its nodes.

    Args:
        in_channels: the number of channels of the surface points.
        channels: the number of channels of the grid nodes.
        grid_step: the grid spacing, in mm.
        reach: nodes farther than this from the surface, in mm, are pruned.
        radius: the radius of the coupling layer's receptive field, in mm.
        coupling: the layer from the surface to the grid: ``monte_carlo`` or ``max_pool``.
        neighbours: see `MonteCarloConv`.
        grid_layers: the number of grid-to-grid Monte Carlo convolutions after the coupling layer.
        anchor_sizes: box sizes in mm; each node has one anchor of each size.
        samples: s, where ROI alignment samples s x s x s positions in a box.
        hidden: the number of hidden channels of the detection and localization branches.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int = 32,
        grid_step: float = 2.5,
        reach: float = 2.5,
        radius: float = 4.0,
        coupling: str = "monte_carlo",
        neighbours: int | None = 12,
        grid_layers: int = 0,
        anchor_sizes: Sequence[Sequence[float]] = ((10.5, 10.5, 7.0), (7.0, 7.5, 8.0)),
        samples: int = 3,
        hidden: int = 96,
    ) -> None:
        super().__init__()
        if coupling not in ("monte_carlo", "max_pool"):
            raise InputError(f"coupling must be monte_carlo or max_pool, got {coupling!r}")
        self.grid_step, self.reach = grid_step, reach
        self.couple = (
            MonteCarloConv(in_channels, channels, radius, neighbours)
            if coupling == "monte_carlo"
            else MaxPoolCoupling(in_channels, channels, radius)
        )
        self.spread = nn.ModuleList(
            MonteCarloConv(channels, channels, 1.8 * grid_step, neighbours) for _ in range(grid_layers)
        )
        self.anchor_sizes: Tensor
        self.lattice: Tensor
        self.register_buffer("anchor_sizes", torch.tensor(anchor_sizes, dtype=torch.float32), persistent=False)
        positions = (torch.arange(samples) + 0.5) / samples - 0.5
        self.register_buffer("lattice", torch.cartesian_prod(positions, positions, positions), persistent=False)
        self.read = build_dense_block(channels * samples**3 + 3, hidden)
        self.detect = nn.Sequential(build_dense_block(hidden, hidden), nn.Linear(hidden, 1))
        self.localise = nn.Sequential(build_dense_block(hidden, hidden), nn.Linear(hidden, 6))

    def grid(self, cloud: Cloud, features: Tensor) -> tuple[Cloud, Tensor]:
        """Return the grid nodes around `cloud`, and their features."""
        nodes = build_sparse_grid(cloud, self.grid_step, max(self.reach, 0.87 * self.grid_step))
        features = self.couple(features, cloud, nodes)
        for layer in self.spread:
            features = features + layer(features, nodes, nodes)
        return nodes, features

    def anchors(self, nodes: Cloud) -> tuple[Tensor, Tensor]:
        """Return the anchor boxes on `nodes`, and each anchor's batch index."""
        size_count = len(self.anchor_sizes)
        boxes = torch.cat([nodes.pos.repeat_interleave(size_count, 0), self.anchor_sizes.repeat(len(nodes), 1)], 1)
        return boxes, nodes.batch.repeat_interleave(size_count)

    def align(self, nodes: Cloud, features: Tensor, boxes: Tensor, batch: Tensor) -> Tensor:
        """Return ROI-aligned features (B, s³, channels), by inverse-distance weighting of the three nearest nodes."""
        positions = (boxes[:, None, :3] + self.lattice * boxes[:, None, 3:]).flatten(0, 1)
        distance, index = nearest_neighbours(
            nodes.pos, positions, 3, nodes.batch, batch.repeat_interleave(len(self.lattice))
        )
        weights = nn.functional.normalize(1 / distance.clamp_min(1e-4), p=1, dim=1)
        aligned = (weights[..., None] * gather_rows(features, index)).sum(1)
        return aligned.view(len(boxes), len(self.lattice), features.shape[1])

    def forward(self, nodes: Cloud, features: Tensor, boxes: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return each box's predicted IoU with a tooth (B,), and its residuals (B, 6)."""
        aligned = self.align(nodes, features, boxes, batch).flatten(1)
        hidden = self.read(torch.cat([aligned, boxes[:, 3:] - 8], 1))
        return self.detect(hidden)[:, 0].sigmoid(), self.localise(hidden)
