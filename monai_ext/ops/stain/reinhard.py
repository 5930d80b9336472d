"""Reinhard's color transfer: match the mean and standard deviation of each CIELAB channel."""

from typing import NamedTuple

import numpy as np

from monai_ext.ops.stain.formulas import LAB_TO_ROOTS, ROOTS_TO_LAB, convert_rgb_to_lab_roots, map_lab_roots
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.pixels import convert_to_unit_range
from monai_ext.ops.stain.samples import TissuePixels, wrap_sample
from monai_ext.utils.arrays import Array

MAX_GAIN = 4.0  # a higher gain would amplify the noise of a uniform tile into visible texture
MIN_STD = 1e-3


class LabMoments(NamedTuple):
    """The CIELAB statistics of tissue pixels, with any leading batch axes."""

    mean: np.ndarray  # (..., 3)
    std: np.ndarray  # (..., 3)
    correlation: np.ndarray = np.zeros(2)  # (..., 2): of a and of b with L


def compute_lab_moments(pixels: TissuePixels) -> LabMoments:
    """Return the moments of (3, N) uint8 pixels, or of each sample of a batch."""
    roots = wrap_sample(pixels).map_values(
        lambda rgb: map_pixels(convert_rgb_to_lab_roots, convert_to_unit_range(rgb), np.zeros(1))
    )
    mean, covariance = roots.compute_moments()
    linear, offset = ROOTS_TO_LAB[:3, :3], ROOTS_TO_LAB[:3, 3]
    covariance = linear @ covariance @ linear.T
    std = np.sqrt(covariance.diagonal(0, -2, -1).clip(0))
    correlation = covariance[..., 0, 1:] / np.maximum(std[..., :1] * std[..., 1:], MIN_STD)
    return LabMoments(mean @ linear.T + offset, std, correlation.clip(-1, 1))


def transfer_moments(rgb: Array, source: LabMoments, target: LabMoments) -> Array:
    """Map `rgb` from the `source` moments to the `target` moments. See `map_pixels` for the layout of a batch.

    Scaling each channel separately assumes that they are uncorrelated. In H&E, hue depends on lightness, with a sign
    that differs between labs, so that would turn light tissue blue. Only the part of a and b that L does not predict
    is scaled, and the source's dependence on L is replaced by the target's.
    """
    (source_slope, source_std), (target_slope, target_std) = map(_regress_on_lightness, (source, target))
    gain = np.minimum(target_std / np.maximum(source_std, MIN_STD), MAX_GAIN)
    lab_matrix = np.zeros((*gain.shape[:-1], 4, 4))
    linear = lab_matrix[..., :3, :3]
    linear[...] = gain[..., None] * np.eye(3)
    linear[..., 1:, 0] = target_slope * gain[..., :1] - source_slope * gain[..., 1:]
    lab_matrix[..., :3, 3] = target.mean - (linear @ source.mean[..., None])[..., 0]
    lab_matrix[..., 3, 3] = 1
    return map_pixels(map_lab_roots, rgb, (LAB_TO_ROOTS @ lab_matrix @ ROOTS_TO_LAB)[..., :3, :])


def _regress_on_lightness(moments: LabMoments) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes of a and b on L, and the standard deviations of L and of the two residuals."""
    lightness_std, chroma_std = moments.std[..., :1], moments.std[..., 1:]
    slope = moments.correlation * chroma_std / np.maximum(lightness_std, MIN_STD)
    residual_std = chroma_std * np.sqrt((1 - moments.correlation**2).clip(0))
    return slope, np.concatenate([lightness_std, residual_std], -1)
