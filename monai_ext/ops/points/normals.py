"""Local covariance and normal estimation for point clouds without faces."""

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from monai_ext.ops.points.neighbors import nearest_neighbours, radius_neighbours
from monai_ext.ops.points.sampling import Cloud

__all__ = ["estimate_normals", "local_covariance"]

NEIGHBOR_COUNT = 10


def local_covariance(points: Tensor, radius: float, batch: Tensor | None = None) -> Tensor:
    """Return the covariance (N, 3, 3) of the `points` (N, 3) within `radius` of each point."""
    source, target = radius_neighbours(points, points, radius, batch, batch)
    offsets = points[source] - points[target]
    neighbor_count = target.bincount(minlength=len(points))[:, None]
    mean = torch.zeros_like(points).index_add_(0, target, offsets) / neighbor_count
    products = (offsets[:, :, None] * offsets[:, None]).flatten(1)
    second_moment = points.new_zeros(len(points), 9).index_add_(0, target, products) / neighbor_count
    return second_moment.view(-1, 3, 3) - mean[:, :, None] * mean[:, None]


def estimate_normals(points: Tensor, spacing: float) -> Cloud:
    """Downsample `points` (N, 3) to voxels of size `spacing`, and estimate each one's area and its normal by PCA.

    The normals are oriented consistently between neighbors, and outward for a mostly convex surface.
    """
    cloud = Cloud.from_rows(torch.nn.functional.pad(points, (0, 4))).thinned(spacing)[0]
    distances, index = nearest_neighbours(cloud.pos, cloud.pos, NEIGHBOR_COUNT)
    weights = (-1.5 * (distances / distances[:, -1:].clamp_min(1e-6)).square()).softmax(1)[..., None]
    offsets = cloud.pos[index] - (weights * cloud.pos[index]).sum(1, keepdim=True)
    normals = torch.linalg.eigh((weights * offsets).mT @ offsets).eigenvectors[..., 0]
    area = torch.pi * distances[:, -1].square() / NEIGHBOR_COUNT
    return Cloud(cloud.pos, normals * _compute_orientation(cloud.pos, normals, index)[:, None], area, cloud.batch)


def _compute_orientation(points: Tensor, normals: Tensor, index: Tensor) -> Tensor:
    """Return the signs that orient neighboring `normals` consistently."""
    direction = torch.nn.functional.normalize(points[index] - points[:, None], dim=2)
    point_normals, neighbor_normals = normals[:, None], normals[index]
    point_slope, neighbor_slope = (point_normals * direction).sum(2), (neighbor_normals * direction).sum(2)
    # On a circular arc, two normals are reflections of each other in the points' bisecting plane.
    agreement = (point_normals * neighbor_normals).sum(2) - 2 * point_slope * neighbor_slope
    confidence = (agreement * (1 - torch.maximum(point_slope.abs(), neighbor_slope.abs())))[:, 1:].cpu().numpy()
    pairs = (np.arange(len(points)).repeat(index.shape[1] - 1), index[:, 1:].cpu().numpy().ravel())
    signs = propagate_signs(pairs, confidence.ravel(), points.cpu().numpy(), normals.cpu().numpy())
    return torch.from_numpy(signs).to(normals)


def propagate_signs(pairs: tuple, agreement: np.ndarray, positions: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return a sign for each of `normals` that maximizes the signed `agreement` of the index `pairs`.

    Signs are propagated along the maximum-confidence spanning tree, then refined by weighted voting.
    """
    point_count = len(positions)
    votes = coo_array((agreement, pairs), (point_count, point_count)).tocsr()
    votes = votes + votes.T
    costs = abs(votes)
    costs.data = costs.data.max(initial=0) + 0.01 - costs.data
    tree = csgraph.minimum_spanning_tree(costs).tocoo()
    # With one node per point and sign, each tree splits into two complementary components.
    sign_offsets = point_count * (votes[tree.row, tree.col] < 0) if tree.nnz else np.zeros(0, int)
    rows = np.r_[tree.row, tree.row + point_count]
    columns = np.r_[tree.col + sign_offsets, tree.col + point_count - sign_offsets]
    graph = coo_array((np.ones(len(rows)), (rows, columns)), (2 * point_count,) * 2)
    positive, negative = csgraph.connected_components(graph)[1].reshape(2, point_count)
    signs = np.where(positive < negative, 1.0, -1.0)
    # Orient each connected component away from its centroid.
    component = np.unique(np.minimum(positive, negative), return_inverse=True)[1]
    centers = np.stack([np.bincount(component, column) for column in positions.T], 1) / np.bincount(component)[:, None]
    convexity = np.bincount(component, signs * ((positions - centers[component]) * normals).sum(1))
    signs *= np.where(convexity < 0, -1, 1)[component]
    for _ in range(5):
        signs = np.where(votes @ signs + 0.5 * signs < 0, -1.0, 1.0)
    return signs
