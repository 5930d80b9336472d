"""Boundary IoU of teeth on a surface."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.ops.points.neighbors import nearest_neighbours

BAND_WIDTH_MM = 0.5
CLOUD_NEIGHBOR_COUNT = 6


def compute_boundary_iou(mesh: Mesh, target: np.ndarray, labels: np.ndarray, scale: float = 1.0) -> float:
    """Return the mean IoU of each labeled tooth's boundary band with that of its match; a missed tooth scores 0.

    A tooth's band is its vertices within `BAND_WIDTH_MM` of a vertex at its border. Vertices whose `target` is -1 are
    ignored. `scale` is the millimeters per unit of `mesh`.
    """
    edges, class_count = _list_edges(mesh), int(max(target.max(), labels.max())) + 1
    edges = edges[:, (target[edges] >= 0).all(0)]
    target_band, predicted_band = (
        (values * _find_band(mesh.vertices, edges, values, BAND_WIDTH_MM / scale))[target >= 0]
        for values in (target, labels)
    )
    pair_counts = np.bincount(target_band * class_count + predicted_band, minlength=class_count**2)
    confusion = pair_counts.reshape(class_count, class_count)
    unions = confusion.sum(1, keepdims=True) + confusion.sum(0) - confusion
    ious = (confusion / unions.clip(1))[np.unique(target[target > 0]), 1:]
    return float(ious[linear_sum_assignment(ious, maximize=True)].sum() / len(ious))


def _list_edges(mesh: Mesh) -> np.ndarray:
    if len(mesh.faces):
        return np.stack([mesh.welded_faces.ravel(), np.roll(mesh.welded_faces, 1, 1).ravel()])
    points = torch.from_numpy(mesh.vertices)
    neighbors = nearest_neighbours(points, points, CLOUD_NEIGHBOR_COUNT + 1)[1].numpy()
    return np.stack([np.arange(len(points)).repeat(neighbors.shape[1]), neighbors.ravel()])


def _find_band(vertices: np.ndarray, edges: np.ndarray, labels: np.ndarray, width: float) -> np.ndarray:
    border = np.unique(edges[:, labels[edges[0]] != labels[edges[1]]])
    is_in_band = labels > 0
    distances = KDTree(vertices[border]).query(vertices[is_in_band], distance_upper_bound=width)[0]
    is_in_band[labels > 0] = np.isfinite(distances)
    return is_in_band
