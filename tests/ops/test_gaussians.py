import numpy as np
import pytest
import torch
from scipy import linalg, stats

from monai_ext.ops import fit_mixture, mixture_log_likelihood, monge_kantorovich


def create_covariance(seed):
    factor = np.random.default_rng(seed).normal(size=(3, 5))
    return factor @ factor.T


def test_mixture_likelihood_matches_scipy():
    rng = np.random.default_rng(0)
    points, responsibilities = rng.normal(size=(3, 200)), rng.dirichlet([1, 2], 200).T
    mixture = fit_mixture(torch.tensor(points), torch.tensor(responsibilities), ridge=0)
    density = sum(
        weights.mean()
        * stats.multivariate_normal(np.average(points, 1, weights), np.cov(points, aweights=weights, ddof=0)).pdf(
            points.T
        )
        for weights in responsibilities
    )
    np.testing.assert_allclose(mixture_log_likelihood(torch.tensor(points), mixture), np.log(density))


def test_empty_class_and_zero_variance_give_finite_likelihood():
    points, classes = torch.ones(3, 10), torch.tensor([[1.0], [0.0]]).expand(2, 10)
    mixture = fit_mixture(points, classes)
    assert mixture.shares.tolist() == pytest.approx([1, 0], abs=1e-6)
    assert mixture_log_likelihood(points, mixture).isfinite().all()


def test_transport_map_matches_closed_form():
    source, target = create_covariance(1), create_covariance(2)
    matrix = monge_kantorovich(torch.tensor(source), torch.tensor(target)).numpy()
    np.testing.assert_allclose(matrix @ source @ matrix.T, target, atol=1e-9)
    np.testing.assert_allclose(matrix, linalg.sqrtm(target @ source) @ np.linalg.inv(source), atol=1e-9)


def test_transport_map_does_not_permute_axes():
    source, target = torch.tensor([1.0, 1.1, 4.0]).diag(), torch.tensor([1.1, 1.0, 4.0]).diag()
    torch.testing.assert_close(monge_kantorovich(source, target), (target / source).diag().sqrt().diag())


def test_max_gain_limits_only_amplification():
    matrix = monge_kantorovich(torch.eye(3), torch.tensor([100.0, 4.0, 0.01]).diag(), max_gain=3)
    torch.testing.assert_close(matrix, torch.tensor([3.0, 2.0, 0.1]).diag())
