"""Sampling, welding and label transfer on triangle meshes."""

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor

from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.normals import propagate_signs
from monai_ext.ops.points.sampling import Cloud

__all__ = ["sample_triangles"]

# Increments of the R2 low-discrepancy sequence, which covers the unit square uniformly at any length.
R2_STEPS = (0.7548776662466927, 0.5698402909980532)
HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
MAX_REPEATED_EDGES = 8  # consistently wound scans still have a few non-manifold edges


def compute_face_cloud(triangles: Tensor) -> Cloud:
    """Return the centroid, unit normal and area of each of `triangles` (F, 3, 3)."""
    first, second, third = triangles.unbind(1)
    normal = torch.linalg.cross(second - first, third - first)
    length = normal.norm(dim=1, keepdim=True)
    return Cloud.from_rows(torch.cat([(first + second + third) / 3, normal / length.clamp_min(1e-20), length / 2], 1))


def sample_triangles(triangles: Tensor, spacing: float) -> Cloud:
    """Sample `triangles` (F, 3, 3) uniformly, one point per voxel of size `spacing`, whatever the triangle size."""
    faces = compute_face_cloud(triangles)
    counts = (2 * faces.area / spacing**2).ceil().long()
    face = torch.repeat_interleave(counts)
    rank = torch.arange(len(face), device=face.device) - (counts.cumsum(0) - counts)[face]
    unit_samples = (1 / 3 + rank[:, None].double() * torch.tensor(R2_STEPS, device=face.device)).frac().float()
    samples = faces[face]
    samples.pos, samples.area = map_into_triangles(triangles[face], unit_samples), samples.area / counts[face]
    return samples.pooled(spacing)[0]


def map_into_triangles(triangles: Tensor, unit_samples: Tensor) -> Tensor:
    """Map `unit_samples` (F, 2) from the unit square into `triangles` (F, 3, 3), preserving uniformity."""
    barycentric = torch.where(unit_samples.sum(1, keepdim=True) > 1, 1 - unit_samples, unit_samples)
    first, second, third = triangles.unbind(1)
    return first + barycentric[:, :1] * (second - first) + barycentric[:, 1:] * (third - first)


def build_tangent_triangles(cloud: Cloud) -> Tensor:
    """Return one tangent triangle (N, 3, 3) per point, with the point's area, to close the gaps of a sparse `cloud`."""
    reference_axis = torch.eye(3).to(cloud.pos)[cloud.normal.abs().argmin(1)]
    tangent = torch.nn.functional.normalize(torch.linalg.cross(cloud.normal, reference_axis), dim=1)
    bitangent = torch.linalg.cross(cloud.normal, tangent)
    angles = (2 * torch.pi / 3 * torch.arange(3)).to(cloud.pos)[:, None]
    radius = (cloud.area * 4 / 27**0.5).sqrt()[:, None, None]
    return cloud.pos[:, None] + radius * (angles.cos() * tangent[:, None] + angles.sin() * bitangent[:, None])


def find_first_occurrences(vertices: np.ndarray) -> np.ndarray:
    """Return, for each row of `vertices`, the index of the first identical row."""
    # Sorting one uint64 per vertex (hash in the high bits, index in the low) is much faster than sorting rows.
    keys, index_bits = np.zeros(len(vertices), np.uint64), len(vertices).bit_length()
    for column in vertices.T:
        keys ^= (column + 0).view(f"u{vertices.itemsize}")  # adding 0 converts -0.0 to 0.0
        keys ^= keys >> 32
        keys *= HASH_FACTOR
    keys &= 2**64 - 2**index_bits
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    order = (keys & (2**index_bits - 1)).view(np.int64)
    keys >>= index_bits
    starts, first = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]]), np.empty_like(order)
    first[order] = order[starts].repeat(np.diff(starts, append=len(order)))
    if len(collisions := np.unique(np.flatnonzero(vertices.take(first, 0) != vertices) // vertices.shape[1])):
        _, index, inverse = np.unique(vertices[collisions], return_index=True, return_inverse=True, axis=0)
        first[collisions] = collisions[index[inverse]]
    return first


def unify_winding(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Flip welded `faces` so that adjacent faces, and both copies of a two-sided face, have the same winding."""
    directed_edges = np.sort((faces * len(vertices) + np.roll(faces, -1, 1)).ravel())
    repeat_count = (directed_edges[1:] == directed_edges[:-1]).sum()
    if repeat_count <= MAX_REPEATED_EDGES:
        return faces
    first = find_first_occurrences(np.sort(faces, axis=1))
    distinct, distinct_index = np.unique(first, return_inverse=True)
    start, end = faces[distinct].ravel(), np.roll(faces[distinct], -1, 1).ravel()
    _, edge, face_counts = np.unique(
        np.minimum(start, end) * len(vertices) + np.maximum(start, end), return_inverse=True, return_counts=True
    )
    order = edge.argsort(kind="stable")
    half_edge, twin_edge = order[face_counts[edge[order]] == 2].reshape(-1, 2).T
    cloud = compute_face_cloud(torch.from_numpy(vertices[faces[distinct]]))
    # Consistently wound faces traverse their shared edge in opposite directions.
    agreement = np.where(start[half_edge] == start[twin_edge], -1.0, 1.0)
    signs = propagate_signs((half_edge // 3, twin_edge // 3), agreement, cloud.pos.numpy(), cloud.normal.numpy())
    return np.where(signs[distinct_index, None] < 0, faces[first, ::-1], faces[first])


def vote_vertex_labels(vertices: np.ndarray, faces: np.ndarray, face_labels: np.ndarray) -> np.ndarray:
    """Assign each vertex the most frequent of its `face_labels`, and the lowest in a tie.

    A negative label loses to any other. A vertex without faces takes the label of the nearest vertex with faces.
    """
    values, classes = np.unique(face_labels, return_inverse=True)
    vote_entries = (np.where(face_labels < 0, 1e-6, 1).astype(np.float32).repeat(3), (faces.ravel(), classes.repeat(3)))
    votes = coo_array(vote_entries, (len(vertices), len(values))).toarray()
    return fill_from_nearest(vertices, values[votes.argmax(1)], votes.any(1))


def fill_from_nearest(points: np.ndarray, labels: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return `labels`, with each one where `is_known` is False replaced by that of the nearest known point."""
    filled = labels.copy()
    if not is_known.all():
        index = nearest_neighbours(torch.from_numpy(points[is_known]), torch.from_numpy(points[~is_known]), 1)[1]
        filled[~is_known] = labels[is_known][index[:, 0].numpy()]
    return filled


def find_label_components(edges: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each vertex's connected component index, using only the `edges` (2, E) between equal `labels`."""
    internal_edges = edges[:, labels[edges[0]] == labels[edges[1]]]
    graph = coo_array((np.ones(internal_edges.shape[1], bool), tuple(internal_edges)), (len(labels),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]
