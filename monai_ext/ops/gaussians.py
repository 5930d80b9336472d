"""Gaussian mixtures from soft assignments, and the optimal transport map between two Gaussians."""

import math
from typing import NamedTuple

import torch

__all__ = ["GaussianMixture", "fit_mixture", "mixture_log_likelihood", "monge_kantorovich"]


class GaussianMixture(NamedTuple):
    """K Gaussians in D dimensions, with any leading batch axes."""

    shares: torch.Tensor  # (..., K)
    means: torch.Tensor  # (..., K, D)
    covariances: torch.Tensor  # (..., K, D, D)


def fit_mixture(points: torch.Tensor, responsibilities: torch.Tensor, ridge: float = 1e-5) -> GaussianMixture:
    """Compute the M-step. An empty class gets a mixture weight of 0 and finite parameters.

    Args:
        points: coordinates of shape (..., D, N).
        responsibilities: (..., K, N). Scale a point's column to weight it.
        ridge: added to the variances, so that uniform colors still give invertible covariances.
    """
    counts = responsibilities.sum(-1).clamp_min(1e-6)
    means = responsibilities @ points.mT / counts[..., None]
    offsets = points[..., None, :, :] - means[..., None]
    covariances = (offsets * responsibilities[..., None, :]) @ offsets.mT / counts[..., None, None]
    identity = torch.eye(points.shape[-2], dtype=points.dtype, device=points.device)
    return GaussianMixture(counts / counts.sum(-1, keepdim=True), means, covariances + ridge * identity)


def mixture_log_likelihood(points: torch.Tensor, mixture: GaussianMixture) -> torch.Tensor:
    """Return the (..., N) log-densities of (..., D, N) `points` under `mixture`."""
    root = torch.linalg.cholesky(mixture.covariances)
    whitened = torch.linalg.inv(root) @ (points[..., None, :, :] - mixture.means[..., None])
    log_scale = root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + points.shape[-2] / 2 * math.log(2 * math.pi)
    return ((mixture.shares.log() - log_scale)[..., None] - whitened.square().sum(-2) / 2).logsumexp(-2)


def monge_kantorovich(source: torch.Tensor, target: torch.Tensor, max_gain: float = math.inf) -> torch.Tensor:
    """Return the symmetric matrix ``A`` with ``A @ source @ A == target``, for (..., D, D) covariances.

    It minimizes the mean squared displacement among the linear maps between the two Gaussians, so it never reflects
    or permutes axes, as eigenvector whitening can.

    Args:
        source: covariance of the input points.
        target: covariance of the mapped points.
        max_gain: upper bound on the eigenvalues of ``A``.
    """
    root, inverse_root = _compute_matrix_power(source, 0.5), _compute_matrix_power(source, -0.5)
    return _compute_matrix_power(
        inverse_root @ _compute_matrix_power(root @ target @ root, 0.5) @ inverse_root, 1, max_gain
    )


def _compute_matrix_power(symmetric: torch.Tensor, exponent: float, max_eigenvalue: float = math.inf) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(symmetric)
    return vectors * values.clamp(1e-24, max_eigenvalue).pow(exponent)[..., None, :] @ vectors.mT
