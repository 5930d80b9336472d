import pytest
import torch
from scipy.spatial.transform import Rotation

from monai_ext.ops import (
    fit_rigid,
)
from monai_ext.ops.points.rigid import transform_points


@pytest.mark.parametrize("seed", range(4))
def test_rigid_fit_recovers_transform_without_reflection(seed):
    points, rotation = torch.randn(20, 3), torch.tensor(Rotation.random(random_state=seed).as_matrix()).float()
    target, weights = points @ rotation.T + 5, torch.rand(20).index_fill(0, torch.tensor([0]), 0)
    fitted = fit_rigid(points, target.index_fill(0, torch.tensor([0]), 99), weights)
    torch.testing.assert_close(transform_points(points, fitted), target, atol=1e-4, rtol=0)
    assert float(fit_rigid(points, -points, weights).det()) == pytest.approx(1, abs=1e-4)
