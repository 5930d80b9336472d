import numpy as np
import pytest
import torch
import trimesh

from monai_ext.ops import (
    sample_triangles,
)
from monai_ext.ops.points import triangles
from monai_ext.ops.points.triangles import find_first_occurrences, vote_vertex_labels


@pytest.mark.parametrize("factor", [triangles.HASH_FACTOR, np.uint64(0)], ids=["hashed", "all collide"])
def test_duplicate_search_matches_dict_lookup(monkeypatch, factor):
    monkeypatch.setattr(triangles, "HASH_FACTOR", factor)
    for dtype in (np.float32, np.float64, np.int64):
        rows, first_indices = np.random.default_rng(0).choice([-0.0, 0, 1, -1, 2.5], (300, 3)).astype(dtype), {}
        assert triangles.find_first_occurrences(rows).tolist() == [
            first_indices.setdefault((*row,), k) for k, row in enumerate(rows)
        ]


def test_samples_are_independent_of_triangle_size():
    coarse = trimesh.creation.box((10, 7, 5)).apply_translation((0.2, 0.3, 0.1))
    dense = coarse.subdivide().subdivide().subdivide().subdivide().subdivide().subdivide()
    first, second = (sample_triangles(torch.tensor(m.triangles).float(), 0.25).resampled(1) for m in (coarse, dense))
    assert float(sample_triangles(torch.tensor(coarse.triangles).float(), 0.25).area.sum()) == pytest.approx(310)
    distances, nearest = torch.cdist(first.pos, second.pos).min(1)
    assert abs(len(first) - len(second)) < 0.03 * len(first)
    assert distances.median() < 0.08
    assert (first.normal - second.normal[nearest]).norm(dim=1).median() < 0.05


def test_vertices_take_majority_label_or_nearest_if_unreferenced():
    vertices = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0], [5, 5, 0], [0, 1.1, 0]], float)
    faces = np.array([[0, 1, 2], [0, 2, 3], [0, 3, 4], [1, 5, 2]])
    assert vote_vertex_labels(vertices, faces, np.array([11, 11, 0, -1])).tolist() == [11, 11, 11, 0, 0, -1, 11]
    assert find_first_occurrences(vertices[[3, 1, 3, 0, 1]]).tolist() == [0, 1, 0, 3, 1]
