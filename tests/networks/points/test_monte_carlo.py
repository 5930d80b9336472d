import torch

from monai_ext.networks import MonteCarloConv
from monai_ext.networks.points.monte_carlo import build_sparse_grid
from monai_ext.ops import Cloud


def make_cloud(points):
    return Cloud.from_rows(torch.nn.functional.pad(points.float(), (0, 4), value=1))


def test_convolution_is_invariant_to_sampling_density():
    uniform = torch.cartesian_prod(*[torch.linspace(-6, 6, 30)] * 2, torch.zeros(1))
    nonuniform = torch.cartesian_prod(6 - 12 * torch.linspace(0, 1, 70) ** 2, torch.linspace(-6, 6, 25), torch.zeros(1))
    layer, targets = MonteCarloConv(2, 4, 3.0, neighbours=None), make_cloud(torch.tensor([[0, 0, 1], [1.0, 0, -1]]))
    first, second = (
        layer.integrate(points[:, :2] + 4, make_cloud(points), targets) for points in (uniform, nonuniform)
    )
    assert (first - second).norm() < 0.05 * first.norm()


def test_pruned_grid_matches_full_grid_near_points():
    points = 10 * torch.rand(15, 3)
    full = 1.5 * (torch.cartesian_prod(*[torch.arange(-4.0, 12)] * 3) + 0.5)
    expected = full[torch.cdist(full, points).amin(1) <= 2.5]
    nodes = build_sparse_grid(make_cloud(points), 1.5, 2.5).pos
    assert len(nodes) == len(expected)
    assert torch.cdist(expected, nodes).amin(1).max() < 0.01
