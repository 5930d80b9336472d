"""Khan's normalization: unmix with the mean colors of the two stain classes, and map each stain by a spline."""

from typing import Any, NamedTuple

import numpy as np

from monai_ext.ops.stain.class_formulas import map_stain_curves
from monai_ext.ops.stain.curves import encode_curve, evaluate_smoothing_spline
from monai_ext.ops.stain.formulas import WHITE
from monai_ext.ops.stain.mapping import map_pixels
from monai_ext.ops.stain.pixel_classes import (
    MIN_CLASS_PIXELS,
    compute_logits,
    compute_percentiles,
    convert_pixels_to_hsd,
    fit_pixel_classifier,
)
from monai_ext.ops.stain.separation import DEFAULT_STAINS

# The constants of the authors' toolbox. A transmittance is exp(-concentration).
CONFIDENT_LOGIT = np.log(0.75 / 0.25)
PERCENTS = (5, 50, 95)
FIXED_TRANSMITTANCES = (-100 / 255, 1, 1, 1, 1000 / 255)  # the two extremes, and three percentiles of the background
SMOOTHING = (1 / 9e-6 - 1) / 255**3

KNOTS = np.array([-1.2, -0.6, -0.3, 0, 0.2, 0.4, 0.7, 1, 1.4, 1.9, 2.5, 3.2])  # at which the splines are linearized
ZERO_INDEX = 3
MIN_ANGLE = np.radians(20)  # closer stain vectors would amplify noise into colored speckles


class KhanFit(NamedTuple):
    """The stain vectors of an image and the distribution of their concentrations."""

    stains: np.ndarray  # (3, 2)
    fractions: np.ndarray  # (2,): of the tissue that is confidently in each stain's class; 0 for an absent stain
    percentiles: np.ndarray  # (2, 2, 3): of each stain's concentration, in its own class and in the other tissue


def fit_khan(pixels: np.ndarray) -> KhanFit:
    """Fit (3, N) uint8 tissue `pixels`."""
    hsd = convert_pixels_to_hsd(pixels)
    logits = compute_logits(fit_pixel_classifier(pixels, hsd), hsd)
    masks = np.array([logits > CONFIDENT_LOGIT, logits < -CONFIDENT_LOGIT])
    if masks.sum(1).min() < MIN_CLASS_PIXELS:
        masks[:] = np.eye(2, dtype=bool)[masks.sum(1).argmax(), :, None]
    counts = masks.sum(1)
    colors = _convert_to_density(pixels.astype(np.float32) @ masks.T.astype(np.float32) / np.maximum(counts, 1))
    stains = _complete_stains(colors / np.linalg.norm(colors, axis=0).clip(1e-6), counts > 0)
    concentrations = _compute_unmixing_matrix(stains)[:2].astype(np.float32) @ _convert_to_density(pixels)
    percentiles = np.zeros((2, 2, len(PERCENTS)))
    for index, mask in enumerate(masks):
        for group_index, group in enumerate((mask, ~mask)):
            if group.any():
                percentiles[index, group_index] = compute_percentiles(concentrations[index].compress(group), PERCENTS)
    return KhanFit(stains, counts / len(logits), percentiles)


def transfer_khan(rgb: Any, source: KhanFit, target: KhanFit) -> Any:
    """Map a (3, H, W) image from the `source` fit to the `target` fit."""
    is_present = (source.fractions > 0) & (target.fractions > 0)
    curves = []
    for index in range(2):
        # The other tissue is comparable only if both images have both stains.
        groups = [is_present[index], is_present.all()]
        x, y = (np.append(np.exp(-fit.percentiles[index, groups]), FIXED_TRANSMITTANCES) for fit in (source, target))
        transmittances = evaluate_smoothing_spline(x, y, SMOOTHING, np.exp(-KNOTS))
        curves.append(encode_curve(KNOTS, -np.log(transmittances.clip(1e-3)), ZERO_INDEX))
    matrices = np.zeros((2, 3, 4))
    matrices[..., :3] = _compute_unmixing_matrix(source.stains), _complete_basis(target.stains)
    return map_pixels(map_stain_curves, rgb, np.concatenate([matrices.ravel(), *curves]))


def _convert_to_density(levels: np.ndarray) -> np.ndarray:
    return -np.log((levels + np.float32(1)) / WHITE)


def _complete_stains(stains: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Separate (3, 2) unit `stains` by about `MIN_ANGLE` or more, in the direction in which the default stains differ.

    An absent stain is derived from the other one, which then keeps its vector.
    """
    if not is_present.all():
        stains = stains[:, [is_present.argmax()] * 2]
    center, difference = stains.mean(1), stains[:, 0] - stains[:, 1]
    direction = DEFAULT_STAINS.stains[:, 0] - DEFAULT_STAINS.stains[:, 1]
    direction -= center * (center @ direction) / (center @ center)
    direction /= np.linalg.norm(direction)
    weights = (0.5, -0.5) if is_present.all() else ~is_present * (1, -1)
    stains = stains + np.outer(direction * max(MIN_ANGLE - direction @ difference, 0), weights)
    return stains / np.linalg.norm(stains, axis=0)


def _complete_basis(stains: np.ndarray) -> np.ndarray:
    """Append the unit normal of the two stains' plane, which carries the residual."""
    normal = np.cross(*stains.T)
    return np.column_stack([stains, normal / max(np.linalg.norm(normal), 1e-12)])


def _compute_unmixing_matrix(stains: np.ndarray) -> np.ndarray:
    return np.linalg.pinv(_complete_basis(stains))
