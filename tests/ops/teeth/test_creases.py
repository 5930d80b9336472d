import itertools

import numpy as np
import pytest

from monai_ext.ops.teeth.creases import _solve_minimum_cut, snap_to_creases


def build_ridge(spacing):
    """Return a mesh whose half at x > 0 is a ridge that meets the flat half in a concave edge, and its faces' x."""
    x, y = np.meshgrid(np.arange(-3, 3.001, spacing), np.arange(0, 2.001, spacing), indexing="ij")
    index = np.arange(x.size).reshape(x.shape)
    a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
    faces = np.stack([a, b, c, a, c, d], 2).reshape(-1, 3)
    vertices = np.c_[x.ravel(), y.ravel(), np.sin(x.clip(0)).ravel()]
    return vertices, faces, vertices[faces, 0].mean(1)


@pytest.mark.parametrize("spacing", [0.25, 0.05])
@pytest.mark.parametrize("winding", [1, -1])
@pytest.mark.parametrize("offset", [-0.4, 0.4])
def test_boundary_moves_to_the_concave_edge(spacing, winding, offset):
    vertices, faces, x = build_ridge(spacing)
    candidates, margins = np.where(x[:, None] > offset, [11, 0], [0, 11]), 3 * abs(x - offset)
    actual = snap_to_creases(vertices, faces[:, ::winding], candidates, margins, 0.7)
    np.testing.assert_array_equal(actual, 11 * (x > 0))


def test_confident_boundary_stays():
    vertices, faces, x = build_ridge(0.25)
    candidates = np.where(x[:, None] > 1, [11, 0], [0, 11])
    actual = snap_to_creases(vertices, faces, candidates, 8 * abs(x - 1), 0.7)
    np.testing.assert_array_equal(actual, candidates[:, 0])


@pytest.mark.parametrize("seed", range(5))
def test_minimum_cut_matches_brute_force(seed):
    rng, (first, second) = np.random.default_rng(seed), np.triu_indices(7, 1)
    unary, coupling = rng.normal(size=7), 0.2 * rng.random(len(first))
    states = np.array(list(itertools.product([False, True], repeat=7)))
    expected = states[(states @ unary + (states[:, first] != states[:, second]) @ coupling).argmin()]
    np.testing.assert_array_equal(_solve_minimum_cut(unary, first, second, coupling), expected)
