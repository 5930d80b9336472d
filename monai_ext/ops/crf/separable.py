"""Exact separable filtering for a kernel without features."""

import torch

from monai_ext.ops.crf.graph import Nodes, Term, compute_radii

TILE_SIZE = 32  # outputs per matrix product; on a CPU this is much faster than a one-channel convolution


class SeparableFilter:
    """Filters each axis with a banded matrix. It supports any device and autograd."""

    def __init__(self, nodes: Nodes, term: Term) -> None:
        self.nodes, self.weight = nodes, term.weight
        self.bands = []
        for sigma, radius in zip(term.sigma, compute_radii(term.sigma, nodes.shape), strict=True):
            distance = (torch.arange(-radius, TILE_SIZE + radius)[:, None] - torch.arange(TILE_SIZE)).to(term.features)
            self.bands.append(torch.exp(-0.5 * (distance / sigma) ** 2) * (distance.abs() <= radius))
        self.norm = self._blur_channel(term.features.new_ones(len(nodes.cells))).rsqrt()

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        scale = self.weight * self.norm
        # A single channel fits in the CPU cache.
        return torch.stack([self._blur_channel(channel * self.norm) * scale for channel in values])

    def _blur_channel(self, channel: torch.Tensor) -> torch.Tensor:
        grid = self.nodes.scatter_values(channel[None])
        for band, size in zip(self.bands, self.nodes.shape, strict=True):
            # Each product moves the first axis to the end, so that after the last they are back in order.
            lines, radius, tiles = grid.reshape(size, -1).T, (len(band) - TILE_SIZE) // 2, []
            for start in range(0, size, TILE_SIZE):
                first, last = max(start - radius, 0), min(start + TILE_SIZE + radius, size)
                tiles.append(
                    lines[:, first:last] @ band[first - start + radius : last - start + radius, : size - start]
                )
            grid = torch.cat(tiles, 1)
        return self.nodes.gather_values(grid.reshape(1, -1))[0]
