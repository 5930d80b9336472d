import sys
from types import SimpleNamespace

import pytest
import torch

from monai_ext.ops import nearest_neighbours, radius_neighbours
from monai_ext.ops.points import neighbors

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def clouds():
    """Three overlapping clouds, the second without queries, and the distance matrix, infinite between clouds."""
    points, queries = torch.rand(90, 3), torch.rand(40, 3)
    batches = torch.arange(3).repeat_interleave(30), torch.tensor([0, 2]).repeat_interleave(20)
    distances = (queries[:, None] - points).norm(dim=2).masked_fill(batches[1][:, None] != batches[0], torch.inf)
    return points, queries, batches, distances


@pytest.mark.parametrize("device", DEVICES)
def test_searches_match_brute_force(clouds, device):
    points, queries, batches, distances = clouds
    points, queries, *batches = (tensor.to(device) for tensor in (points, queries, *batches))
    actual = nearest_neighbours(points, queries, 5, *batches)
    torch.testing.assert_close([part.cpu() for part in actual], list(distances.topk(5, largest=False)))
    edges = radius_neighbours(points, queries, 0.3, *batches)
    assert sorted(edges.flip(0).T.tolist()) == (distances <= 0.3).nonzero().tolist()
    expected_pairs = ((points[:, None] - points).norm(dim=2) <= 0.3).nonzero().tolist()
    assert sorted(radius_neighbours(points, points, 0.3).T.tolist()) == expected_pairs


def test_torch_and_pytorch3d_backends_match_kd_tree(clouds, monkeypatch):
    def knn_points(p1, p2, K, return_sorted):  # as in pytorch3d: queries first, squared distances
        squares, index = torch.cdist(p1.double(), p2.double()).square().topk(K, largest=False)
        return SimpleNamespace(dists=squares, idx=index)

    monkeypatch.setitem(sys.modules, "pytorch3d.ops", SimpleNamespace(knn_points=knn_points))
    monkeypatch.setattr(neighbors, "MAX_DISTANCES", 1000)
    points, queries = clouds[:2]
    for search in (neighbors._find_nearest_with_torch, neighbors._find_nearest_with_pytorch3d):
        torch.testing.assert_close(search(points, queries, 4), neighbors._find_nearest_with_tree(points, queries, 4))
    pairs = [
        search(points, queries, 0.3) for search in (neighbors._find_pairs_with_torch, neighbors._find_pairs_with_tree)
    ]
    assert sorted(pairs[0].T.tolist()) == sorted(pairs[1].T.tolist())


def test_farthest_point_is_repeated_if_k_exceeds_point_count():
    points = torch.tensor([[0.0, 0, 0], [2, 0, 0]])
    distances, index = nearest_neighbours(points, points[1:], 4)
    assert (distances.tolist(), index.tolist()) == ([[0, 2, 2, 2]], [[1, 0, 0, 0]])
