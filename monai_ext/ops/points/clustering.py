"""DBSCAN with SciPy. It gives the labels of scikit-learn's, whose import takes longer than the inference of a jaw."""

import numpy as np
from scipy import sparse, spatial


def cluster_by_density(points: np.ndarray, radius: float, min_count: int) -> np.ndarray:
    """Return the cluster of each of (N, D) `points`, from 0, or -1 for noise.

    A core point has at least `min_count` points within `radius`, including itself. A cluster consists of connected core
    points and their other neighbors; a point that borders several clusters joins the first.
    """
    pairs = spatial.KDTree(points).query_pairs(radius, output_type="ndarray")
    is_core = np.bincount(pairs.ravel(), minlength=len(points)) + 1 >= min_count
    is_core_pair = is_core[pairs].all(1)
    graph = sparse.coo_array((np.ones(is_core_pair.sum(), bool), tuple(pairs[is_core_pair].T)), (len(points),) * 2)
    components = sparse.csgraph.connected_components(graph, directed=False)[1]
    core_labels = np.full(len(points), len(points))
    core_labels[is_core] = np.unique(components[is_core], return_inverse=True)[1]
    labels, border_pairs = core_labels.copy(), pairs[~is_core_pair]
    np.minimum.at(labels, border_pairs, core_labels[border_pairs[:, ::-1]])
    return np.where(labels < len(points), labels, -1)
