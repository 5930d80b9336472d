import numpy as np
import pytest
import torch
import trimesh

from monai_ext.ops import (
    estimate_normals,
    local_covariance,
)


def test_estimated_torus_normals_point_outward():
    torus = trimesh.creation.torus(10, 3, 90, 30)
    cloud = estimate_normals(torch.tensor(torus.vertices).float(), 0.1)
    expected = cloud.pos - 10 * torch.nn.functional.normalize(cloud.pos * torch.tensor([1, 1, 0]), dim=1)
    cosines = (cloud.normal * expected / 3).sum(1)
    assert cosines.min() > 0.97
    assert float(cloud.area.sum()) == pytest.approx(torus.area, rel=0.3)


def test_local_covariance_matches_numpy():
    points = torch.rand(60, 3)
    neighbors = points[(points - points[7]).norm(dim=1) <= 0.5]
    np.testing.assert_allclose(local_covariance(points, 0.5)[7], np.cov(neighbors.T, bias=True), atol=1e-6)
