"""Neighbor search: SciPy's KD-tree on the CPU; on other devices pytorch3d if it is installed, otherwise torch."""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

__all__ = ["nearest_neighbours", "radius_neighbours"]

MAX_DISTANCES = 2**26  # elements in one block of the distance matrix


def nearest_neighbours(
    points: Tensor, queries: Tensor, k: int, point_batch: Tensor | None = None, query_batch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the distances and indices (Q, k) of the `k` `points` (N, 3) nearest to each of `queries` (Q, 3).

    Neighbors are sorted by distance. `point_batch` and `query_batch` hold each row's cloud index, in ascending order;
    a query only matches points of the same cloud. If a cloud has fewer than `k` points, the farthest is repeated.

    >>> points = torch.tensor([[0.0, 0, 0], [1, 0, 0], [5, 0, 0]])
    >>> nearest_neighbours(points, torch.tensor([[4.0, 0, 0]]), 2)[1].tolist()
    [[2, 1]]
    """
    distances = queries.new_empty(len(queries), k)
    indices = queries.new_empty(len(queries), k, dtype=torch.long)
    search = _find_nearest_with_tree
    if not points.is_cpu:
        search = _find_nearest_with_pytorch3d if find_spec("pytorch3d") else _find_nearest_with_torch
    for point_slice, query_slice in _iterate_cloud_slices(points, queries, point_batch, query_batch):
        neighbor_count = min(k, point_slice.stop - point_slice.start)
        distance, index = search(points[point_slice].detach(), queries[query_slice].detach(), neighbor_count)
        index += point_slice.start
        distances[query_slice, :neighbor_count], indices[query_slice, :neighbor_count] = distance, index
        distances[query_slice, neighbor_count:], indices[query_slice, neighbor_count:] = distance[:, -1:], index[:, -1:]
    return distances, indices


def radius_neighbours(
    points: Tensor, queries: Tensor, radius: float, point_batch: Tensor | None = None, query_batch: Tensor | None = None
) -> Tensor:
    """Return all pairs within `radius` as a torch-geometric edge index (2, E): point index, then query index."""
    edges = [queries.new_empty(2, 0, dtype=torch.long)]
    search = _find_pairs_with_tree if points.is_cpu else _find_pairs_with_torch
    for point_slice, query_slice in _iterate_cloud_slices(points, queries, point_batch, query_batch):
        pairs = search(points[point_slice].detach(), queries[query_slice].detach(), radius)
        edges.append(pairs + pairs.new_tensor([[point_slice.start], [query_slice.start]]))
    return torch.cat(edges, 1)


def _iterate_cloud_slices(
    points: Tensor, queries: Tensor, point_batch: Tensor | None, query_batch: Tensor | None
) -> Iterator[tuple[slice, slice]]:
    if not len(queries):
        return
    if point_batch is None or query_batch is None:
        boundaries = [[0, len(points)], [0, len(queries)]]
    else:
        cloud_ids = torch.arange(int(query_batch[-1]) + 2, device=points.device)
        boundaries = [
            torch.searchsorted(batch.contiguous(), cloud_ids).tolist() for batch in (point_batch, query_batch)
        ]
    for cloud in range(len(boundaries[0]) - 1):
        point_slice, query_slice = (slice(*boundary[cloud : cloud + 2]) for boundary in boundaries)
        if query_slice.stop > query_slice.start:
            if point_slice.stop == point_slice.start:
                raise ValueError(f"cloud {cloud} is in query_batch but has no points in point_batch")
            yield point_slice, query_slice


def _build_tree(points: Tensor) -> cKDTree:
    return cKDTree(points.numpy(), balanced_tree=False)


def _find_nearest_with_tree(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    workers = torch.get_num_threads() if len(queries) > 2000 else 1  # amortizes thread startup
    distances, indices = _build_tree(points).query(queries.numpy(), k, workers=workers)
    return torch.from_numpy(distances).view(-1, k), torch.from_numpy(indices).view(-1, k)


def _find_nearest_with_pytorch3d(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    from pytorch3d.ops import knn_points

    result = knn_points(queries[None], points[None], K=k, return_sorted=True)
    return result.dists[0].sqrt(), result.idx[0]


def _find_nearest_with_torch(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    parts = [distances.topk(k, largest=False) for distances in _iterate_distance_blocks(points, queries)]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def _find_pairs_with_tree(points: Tensor, queries: Tensor, radius: float) -> Tensor:
    if points.shape == queries.shape and torch.equal(points, queries):  # symmetric: search each pair once
        unique_pairs = torch.from_numpy(_build_tree(points).query_pairs(radius, output_type="ndarray")).T
        return torch.cat([unique_pairs, unique_pairs.flip(0), torch.arange(len(points)).expand(2, -1)], 1)
    pairs = _build_tree(points).sparse_distance_matrix(_build_tree(queries), radius, output_type="ndarray")
    return torch.from_numpy(np.stack([pairs["i"], pairs["j"]]))


def _find_pairs_with_torch(points: Tensor, queries: Tensor, radius: float) -> Tensor:
    parts, start = [], 0
    for distances in _iterate_distance_blocks(points, queries):
        query, point = (distances <= radius).nonzero(as_tuple=True)
        parts.append(torch.stack([point, query + start]))
        start += len(distances)
    return torch.cat(parts, 1)


def _iterate_distance_blocks(points: Tensor, queries: Tensor) -> Iterator[Tensor]:
    for block in queries.split(max(1, MAX_DISTANCES // len(points))):
        yield torch.cdist(block.double(), points.double())  # the matrix-product form cancels small distances in float32
