"""Approximate filtering for wide kernels: the permutohedral lattice of Adams, Baek and Davis (2010).

Each node splats its value onto the vertices of its enclosing simplex, the lattice is blurred along each axis, and the
node slices the result from the same vertices. A vertex is identified by a 64-bit hash that is linear in its
coordinates, so a step along an axis adds a constant. With ten million vertices, a hash collision occurs in about one of
100,000 lattices.
"""

import math

import numpy as np
import torch
from torch.nn.functional import pad

from monai_ext.ops.crf.graph import Nodes, Term

POSITION_OFFSET = 1e-3  # moves cells off the faces between simplices, where rounding would decide which vertices exist


class CompiledLatticeFilter:
    """The Numba implementation, for the CPU."""

    def __init__(self, nodes: Nodes, term: Term) -> None:
        from monai_ext.ops.crf.lattice_loops import build_lattice

        points = _compute_points(nodes, term).numpy()
        self.corners, self.barycentric, self.neighbors = build_lattice(points, *_compute_geometry(len(points)))
        degrees = self(torch.ones(1, len(nodes.cells), dtype=torch.float32))
        self.barycentric *= (term.weight / degrees).sqrt().numpy().T

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        from monai_ext.ops.crf.lattice_loops import compile_lattice_filter

        kernel = compile_lattice_filter(1 if len(values) < 3 else 8)
        return torch.from_numpy(kernel(self.corners, self.barycentric, self.neighbors, values.contiguous().numpy()))


class TorchLatticeFilter:
    """The torch implementation, for other devices and for autograd."""

    def __init__(self, nodes: Nodes, term: Term) -> None:
        points = _compute_points(nodes, term).T
        basis, multipliers, steps = (torch.from_numpy(part) for part in _compute_geometry(points.shape[1]))
        multipliers, steps, size = multipliers.to(points.device), steps.to(points.device), len(basis)
        elevated = (points[:, None] * basis.to(points)).sum(2)  # avoids matmul, which a GPU may run in TF32
        origin = (elevated.detach() + 0.5).floor()
        # Rounding can leave the zero-sum plane: correct the coordinates with the largest rounding error.
        rank = (elevated - origin).argsort(dim=1, descending=True, stable=True).argsort(1)
        rank = rank + origin.long().sum(1, keepdim=True)
        origin, order = origin.long() - rank // size, (rank % size).argsort(dim=1, descending=True)
        remainders = (elevated - origin).gather(1, order)
        self.barycentric = torch.cat([1 + remainders[:, :1] - remainders[:, -1:], remainders.diff(dim=1)], 1)
        keys = torch.cat([(origin * multipliers).sum(1, keepdim=True) * size, steps[order[:, :-1]]], 1).cumsum(1)
        vertices, self.corners = keys.unique(return_inverse=True)
        neighbor_keys = vertices + torch.stack([steps, -steps], 1)[..., None]
        indices = torch.searchsorted(vertices, neighbor_keys).clamp_max(len(vertices) - 1)
        # A missing neighbor indexes a column of zeros.
        self.neighbors = torch.where(vertices[indices] == neighbor_keys, indices, len(vertices))
        self.weight, self.norm = term.weight, self._blur_values(points.new_ones(1, len(points))).rsqrt()

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return self._blur_values(values * self.norm) * (self.weight * self.norm)

    def _blur_values(self, values: torch.Tensor) -> torch.Tensor:
        table = values.new_zeros(len(values), self.neighbors.shape[2])
        table = table.index_add(1, self.corners.flatten(), (values[..., None] * self.barycentric).flatten(1))
        for neighbor_indices in self.neighbors:
            table = table + 0.5 * pad(table, (0, 1))[:, neighbor_indices].sum(1)
        return (table[:, self.corners] * self.barycentric).sum(2)


def _compute_points(nodes: Nodes, term: Term) -> torch.Tensor:
    """Return (dimensions, nodes) coordinates in sigmas, with the spatial axes reversed as in pydensecrf."""
    coordinates = [nodes.get_coordinates(axis).to(term.features) / sigma for axis, sigma in enumerate(term.sigma)]
    return torch.cat([torch.stack(coordinates[::-1]) + POSITION_OFFSET, term.features])


def _compute_geometry(dimensions: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the projection onto the lattice's plane, the hash multipliers, and the hash increment per axis."""
    columns = np.arange(1, dimensions + 1)
    basis = np.triu(np.ones((dimensions + 1, dimensions)))
    basis[columns, columns - 1] = -columns
    basis *= math.sqrt(2 / 3) / np.sqrt(columns * (columns + 1))  # the scale at which the blur has a sigma of 1
    multipliers = np.random.default_rng(0).integers(-(2**63), 2**63, dimensions + 1)
    return basis, multipliers, multipliers.sum() - (dimensions + 1) * multipliers
