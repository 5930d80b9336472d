"""Estimation of hematoxylin and eosin stain vectors, and image operations on their concentrations.

A stain matrix has shape (3, 2): unit columns in optical density, hematoxylin first. The fit of a batch has a
leading batch axis.
"""

from typing import NamedTuple

import numpy as np

from monai_ext.ops.stain.formulas import convert_level_to_density, map_density
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.pixels import UNIT_LEVELS, convert_to_unit_range
from monai_ext.ops.stain.samples import Sample, TissuePixels, wrap_sample
from monai_ext.utils.arrays import Array, get_array_module


class StainFit(NamedTuple):
    """A stain matrix, and the 99th percentile of each stain's concentration in tissue (0 for an absent stain)."""

    stains: np.ndarray
    max_concentrations: np.ndarray


# The conventional target in implementations of Macenko's method.
DEFAULT_STAINS = StainFit(np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]]), np.array([1.9705, 1.0308]))
MAX_GAIN = 5.0  # a higher gain would amplify a trace concentration to full saturation
MIN_DENSITY = 0.15
# The red component discriminates the stains: 0.3 to 0.65 for hematoxylin, and 0.1 to 0.4 for eosin.
MIN_HEMATOXYLIN_RED, MAX_EOSIN_RED, RED_THRESHOLD = 0.29, 0.5, 0.42
MIN_ANGLE = np.radians(7)  # the hue range of a single stain with noise is slightly below this angle
_RIDGE = 1e-9 * np.eye(2)
_DENSITY = convert_level_to_density(UNIT_LEVELS)


def fit_macenko(pixels: TissuePixels) -> StainFit:
    """Estimate the stains as the extreme hues of (3, N) uint8 tissue `pixels` in their principal plane."""
    density = wrap_sample(pixels).apply_lookup_table(_DENSITY)
    stains = _find_extreme_hues(density)
    return _measure_concentrations(stains, _has_two_stains(stains), density)


def fit_vahadane(pixels: TissuePixels, sparsity: float = 0.1, iterations: int = 60) -> StainFit:
    """Estimate the stains of (3, N) uint8 tissue `pixels` by sparse NMF, initialized with Macenko's estimate."""
    from monai_ext.ops.stain.kernels import factorize_sparse

    density = wrap_sample(pixels).apply_lookup_table(_DENSITY)
    initial = _find_extreme_hues(density)
    tiles = zip(density.iterate_tiles(), initial.reshape(-1, 3, 2), strict=True)
    factors = [factorize_sparse(values, stains, sparsity, iterations) for values, stains in tiles]
    stains = _sort_stains(np.reshape(factors, initial.shape))
    # Excessive `sparsity` makes the two columns collinear.
    stains = np.where((_compute_angle(stains) > MIN_ANGLE / 2)[..., None, None], stains, initial)
    return _measure_concentrations(stains, _has_two_stains(initial), density)


def compute_concentrations(rgb: Array, stains: np.ndarray) -> Array:
    """Return the (2, H, W) least-squares concentrations of `stains`, clipped at 0."""
    density = convert_level_to_density(convert_to_unit_range(rgb))
    xp = get_array_module(density)
    unmixing = xp.asarray(_compute_unmixing_matrix(stains), dtype=density.dtype, device=density.device)
    return xp.tensordot(unmixing, density, 1).clip(min=0)


def transfer_stains(rgb: Array, source: StainFit, target: StainFit) -> Array:
    """Unmix with the source's stains, scale to the target's concentrations, and mix with the target's stains.

    See `map_pixels` for the layout of a batch.
    """
    is_present = (source.max_concentrations > 0) & (target.max_concentrations > 0)
    ratios = target.max_concentrations / np.where(is_present, source.max_concentrations, 1)
    gains = np.where(is_present, np.minimum(ratios, MAX_GAIN), 1)
    gains = np.where(is_present, gains, gains[..., ::-1])  # an absent stain uses the gain of the other stain
    matrix = np.zeros((*gains.shape[:-1], 3, 4))
    matrix[..., :3] = (target.stains * gains[..., None, :]) @ _compute_unmixing_matrix(source.stains)
    return map_pixels(map_density, rgb, matrix)


def perturb_stains(rgb: Array, stains: np.ndarray, gains: np.ndarray, shifts: np.ndarray) -> Array:
    """Map each concentration c to gain * c + shift, preserving the residual that `stains` do not explain."""
    linear = np.eye(3) + (stains * (gains - 1)) @ _compute_unmixing_matrix(stains)
    return map_pixels(map_density, rgb, np.column_stack([linear, stains @ shifts]))


def _compute_unmixing_matrix(stains: np.ndarray) -> np.ndarray:
    return np.linalg.solve(stains.mT @ stains + _RIDGE, stains.mT)


def _find_extreme_hues(density: Sample) -> np.ndarray:
    dense = density.select_above(MIN_DENSITY, 0.1)  # in weakly stained tiles the threshold would select only nuclei
    mean, covariance = dense.compute_moments()
    plane = np.linalg.eigh(covariance)[1][..., 1:]
    # Angles are relative to the mean color, so that none wraps around.
    in_plane = mean[..., None, :] @ plane
    length = np.hypot(in_plane[..., :1], in_plane[..., 1:])
    rotation = np.concatenate([in_plane, in_plane[..., ::-1] * (-1, 1)], -2) / np.maximum(length, 1e-12)
    axes = rotation @ plane.mT
    components = dense.project_values(axes)
    angles = np.arctan(dense.compute_percentiles(components[..., 1:, :] / components[..., :1, :].clip(1e-6), (1, 99)))
    stains = _sort_stains(axes.mT @ np.concatenate([np.cos(angles), np.sin(angles)], -2))
    mean_length = np.sqrt(np.square(mean).sum(-1))[..., None, None]
    is_uniform = length**2 < 0.8 * mean_length**2  # the principal plane of a uniform color is determined by noise
    return np.where(is_uniform, mean[..., None] / np.maximum(mean_length, 1e-12), stains)


def _sort_stains(stains: np.ndarray) -> np.ndarray:
    """Order the columns with hematoxylin first."""
    return np.where(stains[..., :1, :1] >= stains[..., :1, 1:], stains, stains[..., ::-1])


def _has_two_stains(stains: np.ndarray) -> np.ndarray:
    has_both_hues = (stains[..., 0, 0] > MIN_HEMATOXYLIN_RED) & (stains[..., 0, 1] < MAX_EOSIN_RED)
    return has_both_hues & (_compute_angle(stains) > MIN_ANGLE)


def _compute_angle(stains: np.ndarray) -> np.ndarray:
    return np.arccos(np.minimum(np.vecdot(stains[..., 0], stains[..., 1]), 1))


def _measure_concentrations(stains: np.ndarray, has_two_stains: np.ndarray, density: Sample) -> StainFit:
    """Complete the fit. With a single stain, its vector is the mean color and the absent stain gets the default."""
    directions = _compute_unmixing_matrix(stains)
    if not has_two_stains.all():
        color = density.compute_moments()[0][..., None]
        color /= np.maximum(np.linalg.norm(color, axis=-2, keepdims=True), 1e-12)
        is_present = (color[..., :1, :] > RED_THRESHOLD) == (True, False)
        stains = np.where(has_two_stains[..., None, None], stains, np.where(is_present, color, DEFAULT_STAINS.stains))
        directions = np.where(has_two_stains[..., None, None], directions, (color * is_present).mT)
    return StainFit(
        stains, np.maximum(density.compute_percentiles(density.project_values(directions), (99,))[..., 0], 0)
    )
