"""Select a filter implementation for each kernel."""

import math
from collections.abc import Sequence

import numpy as np

from monai_ext.ops.crf.graph import Filter, Nodes, Term, compute_radii
from monai_ext.ops.crf.lattice import CompiledLatticeFilter, TorchLatticeFilter
from monai_ext.ops.crf.separable import SeparableFilter
from monai_ext.ops.crf.window import MAX_WEIGHT_BYTES, CompiledWindowFilter, TorchWindowFilter

FILTERINGS = ("auto", "exact", "lattice")
MAX_SEPARABLE_RADIUS = 128
MAX_TRIVIAL_PAIR_COUNT = 2**25  # up to this pair count, exact filtering takes negligible time
RECOMPUTING_COST = 3  # relative cost of a pass whose weights exceed MAX_WEIGHT_BYTES
# The neighbors that a window filter processes in the time of one of the lattice's (dimensions + 1)^2 steps.
NEIGHBORS_PER_LATTICE_STEP = 40


def create_filters(nodes: Nodes, terms: Sequence[Term], filtering: str, compiled: bool) -> list[Filter]:
    """Return filters whose outputs sum to the pairwise message of all `terms`."""
    exact = [filtering == "exact" or (filtering == "auto" and _is_narrow_kernel(term, nodes)) for term in terms]
    lattice = CompiledLatticeFilter if compiled else TorchLatticeFilter
    filters: list[Filter] = [lattice(nodes, term) for term, is_exact in zip(terms, exact, strict=True) if not is_exact]
    narrow = [term for term, is_exact in zip(terms, exact, strict=True) if is_exact]
    windowed = [term for term in narrow if len(term.features)]
    for term in narrow:
        if len(term.features):
            continue
        # A smoothness kernel that fits in another kernel's window adds no cost to that window's pass.
        if any(np.less_equal(term.sigma, other.sigma).all() for other in windowed):
            windowed.append(term)
        else:
            filters.append(SeparableFilter(nodes, term))
    if windowed:
        filters.append((CompiledWindowFilter if compiled else TorchWindowFilter)(nodes, windowed))
    return filters


def _is_narrow_kernel(term: Term, nodes: Nodes) -> bool:
    spatial_dims, radii = len(nodes.shape), compute_radii(term.sigma, nodes.shape)
    if not len(term.features):
        return max(radii) <= MAX_SEPARABLE_RADIUS
    neighbor_count = math.prod(2 * radius + 1 for radius in radii) * (1, math.pi / 4, math.pi / 6)[spatial_dims - 1]
    if neighbor_count * math.prod(nodes.shape) <= MAX_TRIVIAL_PAIR_COUNT:
        return True
    is_stored = neighbor_count * len(nodes.cells) <= MAX_WEIGHT_BYTES  # two nodes share a pair's two bytes
    cost = neighbor_count if is_stored else neighbor_count * RECOMPUTING_COST
    return cost <= NEIGHBORS_PER_LATTICE_STEP * (spatial_dims + len(term.features) + 1) ** 2
