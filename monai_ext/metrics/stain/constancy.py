"""Normalized median intensity (NMI) and its variation across images and labs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from skimage.color import rgb2gray
from skimage.metrics import structural_similarity

from monai_ext.metrics.stain.regions import find_stain_regions

__all__ = ["nmi_spread", "normalized_median_intensity", "score_normalization"]

MIN_REGION_PIXELS = 100  # with fewer pixels, the 95th percentile is unreliable
SSIM_WINDOW = 7


def normalized_median_intensity(image: np.ndarray, mask: np.ndarray) -> float:
    """Divide the median of the mean of R, G and B inside `mask` by its 95th percentile (Eq. 3.3 of the thesis).

    Args:
        image: (3, H, W) RGB image.
        mask: (H, W) region mask. With fewer than 100 pixels, or only black ones, the result is NaN.
    """
    if image.shape != (3, *mask.shape):
        raise ValueError(f"image must have shape {(3, *mask.shape)} to match mask, got {image.shape}")
    intensity = image[:, mask.astype(bool)].mean(axis=0)
    if len(intensity) < MIN_REGION_PIXELS:
        return math.nan
    median, percentile_95 = np.percentile(intensity, (50, 95))
    return float(median / percentile_95) if percentile_95 else math.nan


def score_normalization(
    original: np.ndarray, normalized: np.ndarray, regions: Mapping[str, np.ndarray] | None = None
) -> dict[str, float]:
    """Compute ``nmi_REGION`` of `normalized` for each region, and the grayscale ``ssim`` between the two images.

    Reducing the contrast also lowers the variation of NMI, so interpret the two scores together.

    Args:
        original: (3, H, W) uint8 image before normalization.
        normalized: (3, H, W) uint8 image after normalization.
        regions: masks by region name. Defaults to `find_stain_regions` of `original`.
    """
    if original.shape != normalized.shape or not original.dtype == normalized.dtype == np.uint8:
        actual = " and ".join(f"{image.dtype} {image.shape}" for image in (original, normalized))
        raise ValueError(f"original and normalized must be uint8 images of equal shape, got {actual}")
    regions = find_stain_regions(original) if regions is None else regions
    scores = {f"nmi_{name}": normalized_median_intensity(normalized, mask) for name, mask in regions.items()}
    if min(original.shape[1:]) < SSIM_WINDOW:
        return {**scores, "ssim": math.nan}
    gray_images = (rgb2gray(image / np.float32(255), channel_axis=0) for image in (original, normalized))
    return {**scores, "ssim": float(structural_similarity(*gray_images, win_size=SSIM_WINDOW, data_range=1))}


def nmi_spread(values: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Return the ``mean``, sample ``sd`` and ``cv`` (SD / mean) of per-image NMI `values`, ignoring NaN."""
    defined = np.asarray(values, dtype=float)[~np.isnan(values)]
    mean = float(defined.mean()) if len(defined) else math.nan
    sd = float(defined.std(ddof=1)) if len(defined) > 1 else math.nan
    return {"mean": mean, "sd": sd, "cv": sd / mean if mean else math.nan}
