"""Bejnordi's normalization: align the HSD distribution of each stain class with the reference's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_ext.ops.stain.class_formulas import BACKGROUND_DENSITY, map_stain_classes
from monai_ext.ops.stain.curves import MAX_SLOPE, encode_curve
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.pixel_classes import (
    MIN_CLASS_PIXELS,
    compute_logits,
    compute_percentiles,
    convert_pixels_to_hsd,
    find_red_threshold,
    fit_pixel_classifier,
)

PERCENTS = (1, 25, 50, 75, 99)  # the landmarks of the authors' implementation
PROBES_PER_TILE = 2048
# Naive Bayes is overconfident on correlated channels, and a sharp transition between the maps flattens texture.
LOGIT_SCALE = 0.5


class BejnordiFit(NamedTuple):
    """The pixel classifier of an image, and the distributions of its two classes, hematoxylin first."""

    classifier: np.ndarray  # (4,): see `fit_naive_bayes`
    fractions: np.ndarray  # (2,): of the tissue; 0 for an absent stain
    centers: np.ndarray  # (2, 2): the median chroma
    angles: np.ndarray  # (2,): of the chroma's principal axis, in radians
    landmarks: np.ndarray  # (2, 2, 5): percentiles of the centered chroma along its major and minor axes
    densities: np.ndarray  # (2, 2): the mean and the standard deviation


def fit_bejnordi(pixels: np.ndarray, tiles: Sequence[np.ndarray]) -> BejnordiFit:
    """Fit (3, N) uint8 tissue `pixels`, with the nuclei of the (3, H, W) uint8 `tiles` that they were sampled from."""
    hsd = convert_pixels_to_hsd(pixels)
    classifier = fit_pixel_classifier(pixels, hsd, sample_nuclei(tiles, find_red_threshold(pixels)))
    is_hematoxylin = compute_logits(classifier, hsd) > 0
    classes = [_describe_class(hsd, mask) for mask in (is_hematoxylin, ~is_hematoxylin)]
    return BejnordiFit(classifier, *(np.array(values, np.float64) for values in zip(*classes, strict=True)))


def sample_nuclei(tiles: Sequence[np.ndarray], red_threshold: float) -> np.ndarray:
    """Return (3, N) uint8 stained pixels of compact regions whose red level is below `red_threshold`."""
    from monai_ext.ops.stain.nucleus_loops import collect_nucleus_pixels

    steps = [math.isqrt(tile[0].size // PROBES_PER_TILE) | 1 for tile in tiles]  # odd, unlike the size of JPEG blocks
    return np.hstack(
        [
            collect_nucleus_pixels(np.require(tile, requirements=["C", "W"]), red_threshold, step)
            for tile, step in zip(tiles, steps, strict=True)
        ]
    )


def transfer_bejnordi(rgb: Any, source: BejnordiFit, target: BejnordiFit) -> Any:
    """Map a (3, H, W) image from the `source` fit to the `target` fit. A class that either lacks is not mapped."""
    classes = [
        _compute_class_map(source, target if source.fractions[index] and target.fractions[index] else source, index)
        for index in range(2)
    ]
    lighter_density = source.densities[int(source.fractions[1] > 0), 0]
    ramp = max(lighter_density - BACKGROUND_DENSITY, 0.05)
    return map_pixels(map_stain_classes, rgb, np.concatenate([*classes, LOGIT_SCALE * source.classifier, [1 / ramp]]))


def _describe_class(hsd: np.ndarray, mask: np.ndarray) -> tuple[Any, ...]:
    """Return the fields of `BejnordiFit`, after the classifier, for the `hsd` pixels in `mask`."""
    if mask.sum() < MIN_CLASS_PIXELS:
        return 0, np.zeros(2), 0, np.zeros((2, len(PERCENTS))), np.zeros(2)
    values = hsd.compress(mask, 1)
    center = compute_percentiles(values[:2], (50,))
    deviations = values - values.mean(1, keepdims=True)
    covariance = deviations @ deviations.T / values.shape[1]
    angle = math.atan2(2 * covariance[0, 1], covariance[0, 0] - covariance[1, 1]) / 2
    landmarks = compute_percentiles(_create_rotation(-angle).astype(np.float32) @ (values[:2] - center), PERCENTS)
    return mask.mean(), center[:, 0], angle, landmarks, (values[2].mean(), math.sqrt(covariance[2, 2]))


def _compute_class_map(source: BejnordiFit, target: BejnordiFit, index: int) -> np.ndarray:
    """Return the parameters of `align_class` for the class `index`."""
    # An axis has no sign, and a round distribution no major axis: take the nearest of the target's four half axes.
    turns = round((source.angles[index] - target.angles[index]) / (math.pi / 2))
    landmarks = target.landmarks[index]
    for _ in range(turns % 4):
        landmarks = np.array([landmarks[1], -landmarks[0, ::-1]])
    (source_mean, source_std), (target_mean, target_std) = source.densities[index], target.densities[index]
    matrices = np.zeros((2, 3, 4))
    matrices[0, :2, :2] = _create_rotation(-source.angles[index])
    matrices[0, :2, 3] = -matrices[0, :2, :2] @ source.centers[index]
    matrices[0, 2, 2:] = 1, -source_mean
    matrices[1, :2, :2] = _create_rotation(target.angles[index] + turns * math.pi / 2)
    matrices[1, :2, 3] = target.centers[index]
    matrices[1, 2, 2:] = np.clip((target_std + 1e-4) / (source_std + 1e-4), 1 / MAX_SLOPE, MAX_SLOPE), target_mean
    curves = [encode_curve(*pair, PERCENTS.index(50)) for pair in zip(source.landmarks[index], landmarks, strict=True)]
    return np.concatenate([matrices.ravel(), *curves])


def _create_rotation(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
