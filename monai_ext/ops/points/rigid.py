"""Rigid transforms as 4x4 matrices."""

import torch
from torch import Tensor

__all__ = ["fit_rigid"]


def fit_rigid(source: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Fit the rigid transform (..., 4, 4) from `source` to `target` (..., N, 3) by weighted least squares.

    The result is a rotation and a translation, never a reflection.
    """
    fractions = (weights / weights.sum(-1, keepdim=True).clamp_min(1e-12))[..., None]
    source_mean, target_mean = (fractions * source).sum(-2, keepdim=True), (fractions * target).sum(-2, keepdim=True)
    left, _, right = torch.linalg.svd((fractions * (target - target_mean)).mT @ (source - source_mean))
    left[..., 2] *= torch.linalg.det(left @ right).sign()[..., None]
    rotation = left @ right
    return build_rigid_matrix(rotation, (target_mean - source_mean @ rotation.mT)[..., 0, :])


def build_rigid_matrix(rotation: Tensor, translation: Tensor | float = 0.0) -> Tensor:
    """Build matrices (..., 4, 4) from `rotation` (..., 3, 3) and `translation` (..., 3)."""
    matrix = torch.eye(4).to(rotation).repeat(*rotation.shape[:-2], 1, 1)
    matrix[..., :3, :3], matrix[..., :3, 3] = rotation, translation
    return matrix


def transform_points(points: Tensor, matrix: Tensor) -> Tensor:
    """Apply `matrix` (..., 4, 4) to `points` (..., N, 3)."""
    return points @ matrix[..., :3, :3].mT + matrix[..., None, :3, 3]
