"""Move label boundaries onto the concave edges of a mesh, by a minimum cut of its face graph."""

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array

from monai_ext.ops.points.triangles import compute_face_cloud

MAX_MARGIN = 8.0  # nats; a face with a larger margin keeps its label
CAPACITY_UNIT = 1e-4  # SciPy's maximum flow requires integer capacities
MAX_CAPACITY = 2**24


def snap_to_creases(
    vertices: np.ndarray,
    faces: np.ndarray,
    candidates: np.ndarray,
    margins: np.ndarray,
    weight: float,
    crease_curvature: float = 0.2,
) -> np.ndarray:
    """Select one of two labels per face, minimizing the lost log probability plus the cost of the boundary.

    Both terms are integrals over the surface, so the result does not depend on the mesh's density.

    Args:
        vertices: positions (V, 3), in mm.
        faces: vertex indices (F, 3), welded and consistently wound, either outward or inward.
        candidates: (F, 2), each face's most probable and second most probable label. 0 is the gingiva.
        margins: (F,), the log ratio of their probabilities. Selecting the second costs this much per mm².
        weight: the cost per mm of a boundary on a flat or convex surface.
        crease_curvature: the concave curvature, in 1/mm, at which that cost falls to 1/e.
    """
    is_free = margins < MAX_MARGIN
    if not is_free.any() or not candidates[:, 0].any():
        return candidates[:, 0]
    is_used = np.zeros(len(vertices), bool)
    is_used[faces[is_free]] = True
    band = np.flatnonzero(is_used[faces].any(1))
    cloud = compute_face_cloud(torch.from_numpy(vertices[faces[band]]))
    centers, normals, areas = cloud.pos.numpy(), cloud.normal.numpy(), cloud.area.numpy()
    normals = normals * _compute_outward_sign(centers, normals * areas[:, None], candidates[band, 0])
    first, second, edges = _find_adjacent_faces(faces[band])
    offsets = centers[second] - centers[first]
    curvatures = ((normals[first] - normals[second]) * offsets).sum(1) / (offsets**2).sum(1).clip(1e-12)
    lengths = np.linalg.norm(vertices[edges[0]] - vertices[edges[1]], axis=1)
    costs = weight * lengths * np.exp(-curvatures.clip(0) / crease_curvature)

    # With each face's candidates sorted, the cost is submodular except where three labels meet.
    options = np.sort(np.where(is_free[band, None], candidates[band], candidates[band, :1]), axis=1)
    unary = areas * margins[band].clip(max=MAX_MARGIN) * np.where(options[:, 0] == candidates[band, 0], 1, -1)
    (low_low, low_high), (high_low, high_high) = (options[first].T[:, None] != options[second].T) * costs
    coupling = (low_high + high_low - low_low - high_high).clip(0) / 2
    unary += np.bincount(first, (high_low + high_high - low_low - low_high) / 2, len(band))
    unary += np.bincount(second, (low_high + high_high - low_low - high_low) / 2, len(band))
    labels = candidates[:, 0].copy()
    labels[band] = np.where(_solve_minimum_cut(unary, first, second, coupling), options[:, 1], options[:, 0])
    return labels


def _compute_outward_sign(centers: np.ndarray, area_normals: np.ndarray, labels: np.ndarray) -> int:
    """Return 1 if the `area_normals` of the faces with a positive label point away from their tooth, otherwise -1."""
    means = np.stack([np.bincount(labels, axis) for axis in centers.T], 1) / np.bincount(labels).clip(1)[:, None]
    return 1 if ((centers - means[labels]) * area_normals)[labels > 0].sum() >= 0 else -1


def _find_adjacent_faces(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices of both faces (E,) of each shared edge, and its vertex indices (2, E)."""
    edges = np.sort([faces.ravel(), np.roll(faces, 1, 1).ravel()], axis=0)
    keys = edges[0] * (faces.max() + 1) + edges[1]
    order = keys.argsort()
    is_shared = keys[order[1:]] == keys[order[:-1]]
    return order[:-1][is_shared] // 3, order[1:][is_shared] // 3, edges[:, order[1:][is_shared]]


def _solve_minimum_cut(unary: np.ndarray, first: np.ndarray, second: np.ndarray, coupling: np.ndarray) -> np.ndarray:
    """Return the binary x that minimizes `unary` · x plus the `coupling` of the pairs whose values differ."""
    nodes, source, sink = np.arange(len(unary)), len(unary), len(unary) + 1
    rows = np.r_[first, second, np.where(unary < 0, source, nodes)]
    columns = np.r_[second, first, np.where(unary < 0, nodes, sink)]
    capacities = np.ceil(np.r_[coupling, coupling, abs(unary)] / CAPACITY_UNIT).clip(max=MAX_CAPACITY)
    graph = csr_array((capacities.astype(np.int32), (rows.astype(np.int32), columns.astype(np.int32))), (sink + 1,) * 2)
    graph.eliminate_zeros()
    residual = (graph - csgraph.maximum_flow(graph, source, sink).flow) > 0
    return np.isin(nodes, csgraph.breadth_first_order(residual, source, return_predecessors=False))
