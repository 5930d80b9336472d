"""Per-image classification of tissue pixels as hematoxylin or eosin, for Khan's and Bejnordi's methods."""

import numpy as np

from monai_ext.ops.stain.class_formulas import convert_density_to_hsd
from monai_ext.ops.stain.separation import fit_macenko
from monai_ext.ops.stain.tissue_mask import DENSITIES, compute_otsu_thresholds

MIN_CLASS_PIXELS = 16
MIN_VARIANCE = 0.02**2  # about the noise of an HSD channel
CERTAIN_LOGIT = 20.0


def convert_pixels_to_hsd(pixels: np.ndarray) -> np.ndarray:
    """Convert (3, N) uint8 RGB pixels to (cx, cy, D)."""
    return np.array(convert_density_to_hsd(*DENSITIES.astype(np.float32).take(pixels)))


def find_red_threshold(pixels: np.ndarray) -> float:
    """Return the red level below which (3, N) uint8 `pixels` are candidate nuclei, by Otsu's method.

    Eosin absorbs little red, so this channel separates nuclei from equally dark stroma and from blood cells.
    """
    return float(compute_otsu_thresholds(np.bincount(pixels[0], minlength=256), np.arange(256.0)))


def fit_naive_bayes(hematoxylin: np.ndarray, eosin: np.ndarray) -> np.ndarray:
    """Return the three weights and the bias of the logit of hematoxylin, from (3, N) HSD examples of each class.

    The Gaussians of the two classes share their variances, so the logit is linear and cannot reverse at extreme colors.
    """
    first_mean, second_mean = hematoxylin.mean(1), eosin.mean(1)
    weights = (first_mean - second_mean) / ((hematoxylin.var(1) + eosin.var(1)) / 2 + MIN_VARIANCE)
    return np.append(weights, -weights @ (first_mean + second_mean) / 2)


def fit_pixel_classifier(pixels: np.ndarray, hsd: np.ndarray, nuclei: np.ndarray | None = None) -> np.ndarray:
    """Fit `fit_naive_bayes` to one image. If it has only one stain, every pixel gets that stain's class.

    Args:
        pixels: (3, N) uint8 tissue pixels. Those above `find_red_threshold` are the examples of eosin.
        hsd: the same pixels in HSD.
        nuclei: (3, M) uint8 examples of hematoxylin. If there are too few, the remaining `pixels` are used.
    """
    has_hematoxylin, has_eosin = fit_macenko(pixels).max_concentrations > 0
    is_dark = pixels[0] < find_red_threshold(pixels)
    if not (has_hematoxylin and has_eosin and MIN_CLASS_PIXELS <= is_dark.sum() <= len(is_dark) - MIN_CLASS_PIXELS):
        return np.array([0, 0, 0, -CERTAIN_LOGIT if has_eosin else CERTAIN_LOGIT])
    if nuclei is None or nuclei.shape[1] < MIN_CLASS_PIXELS:
        return fit_naive_bayes(hsd.compress(is_dark, 1), hsd.compress(~is_dark, 1))
    return fit_naive_bayes(convert_pixels_to_hsd(nuclei), hsd.compress(~is_dark, 1))


def compute_logits(classifier: np.ndarray, hsd: np.ndarray) -> np.ndarray:
    """Return the (N,) logits of hematoxylin for (3, N) `hsd` pixels."""
    return classifier[:3].astype(np.float32) @ hsd + np.float32(classifier[3])


def compute_percentiles(values: np.ndarray, percents: tuple[float, ...]) -> np.ndarray:
    """Return nearest-rank percentiles along the last axis. For a few thousand values, sorting is the fastest way."""
    return np.sort(values)[..., [round(percent / 100 * (values.shape[-1] - 1)) for percent in percents]]
