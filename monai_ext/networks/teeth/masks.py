"""Mask-MCNet's mask branch."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from monai_ext.networks.points.xconv import Neighborhood, XConvolution, build_dense_block
from monai_ext.ops.points.mixing import gather_rows
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.sampling import Cloud

MARGIN = 2.0  # mm added to each side of a box, so that a regression error does not crop the crown
CONTEXT_NEIGHBOR_COUNT = 8
Context = tuple[Cloud, Tensor] | None


def find_points_in_boxes(cloud: Cloud, boxes: Tensor, batch: Tensor, margin: float = MARGIN) -> tuple[Tensor, Tensor]:
    """Return the box and point indices of all points inside a box of the same batch item, sorted by box."""
    is_inside = batch[:, None] == cloud.batch
    for axis, column in enumerate(cloud.pos.T.contiguous()):
        is_inside &= (column - boxes[:, axis, None]).abs() <= boxes[:, 3 + axis, None] / 2 + margin
    box, point = is_inside.nonzero(as_tuple=True)
    return box, point


class MaskBranch(nn.Module):
    """Classify each point in a box as belonging to that box's tooth or not.

    Args:
        surface_channels: the number of channels of the backbone's finest level.
        query_channels: the number of channels of the query points.
        convolutions: the number of X-Conv layers on the surface inside each box; the thesis has three.
        spacing: the point spacing of that surface, in mm.
        hidden: the number of hidden channels.
    """

    def __init__(
        self, surface_channels: int, query_channels: int, convolutions: int, spacing: float, hidden: int = 64
    ) -> None:
        super().__init__()
        self.spacing = spacing
        widths = [surface_channels + 3, *[hidden] * convolutions]
        self.convolutions = nn.ModuleList(
            XConvolution(width, hidden, CONTEXT_NEIGHBOR_COUNT, None) for width in widths[:-1]
        )
        self.layers = nn.Sequential(
            build_dense_block(query_channels + 10 + hidden * bool(convolutions), hidden),
            build_dense_block(hidden, hidden),
            nn.Linear(hidden, 1),
        )

    def encode_context(self, surface: Cloud, features: Tensor, boxes: Tensor, batch: Tensor) -> Context:
        """Return the surface inside each of `boxes` as a separate cloud, and its features after the X-Conv layers."""
        if not self.convolutions:
            return None
        box, point = find_points_in_boxes(surface, boxes, batch, MARGIN + self.spacing)
        # A box may contain queries but no surface point, so the point nearest to its center is always included.
        nearest = nearest_neighbours(surface.pos, boxes[:, :3], 1, surface.batch, batch)[1][:, 0]
        box, order = torch.cat([box, torch.arange(len(boxes), device=box.device)]).sort(stable=True)
        point = torch.cat([point, nearest])[order]
        cropped = replace(surface[point], batch=box)
        neighborhood = Neighborhood.from_clouds(cropped, cropped, CONTEXT_NEIGHBOR_COUNT, self.spacing)
        features = torch.cat([gather_rows(features, point), (cropped.pos - boxes[box, :3]) / boxes[box, 3:]], 1)
        for convolution in self.convolutions:
            features = convolution(features, neighborhood)
        return cropped, features

    def forward(
        self, queries: Cloud, features: Tensor, votes: Tensor, boxes: Tensor, batch: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the box index, query index and logit of each query in a box. `votes` are predicted tooth centers."""
        box, point = find_points_in_boxes(queries, boxes, batch)
        center, size = boxes[box].split(3, 1)
        vote_offset = (votes[point] - center) / 2
        position = 3 * (queries.pos[point] - center) / size
        geometry = [position, vote_offset, vote_offset.norm(dim=1, keepdim=True), size / 4 - 2]
        parts = [gather_rows(features, point), *geometry]
        if context is not None:
            nearest = nearest_neighbours(context[0].pos, queries.pos[point], 1, context[0].batch, box)[1][:, 0]
            parts.append(gather_rows(context[1], nearest))
        return box, point, self.layers(torch.cat(parts, 1))[:, 0]
