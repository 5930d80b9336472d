"""Tissue segmentation of a slide overview by adaptive Otsu thresholding.

Unlike MONAI's `ForegroundMask`, it thresholds locally and excludes ink, dust and the noise of a blank slide.
"""

import numpy as np
from scipy import ndimage

__all__ = ["tissue_mask"]

# In green optical density. Without limits, Otsu's method would split background noise, or nuclei from stroma.
THRESHOLD_LIMITS = (0.1, 0.25)
INK_DILATION = 48
DENSITIES = -np.log(np.arange(1, 257) / 256)  # of the 8-bit levels


def tissue_mask(rgb: np.ndarray, window: int = 128, min_area: int = 16) -> np.ndarray:
    """Return the (H, W) mask of H&E tissue in a (3, H, W) uint8 image.

    As in section 3.3.2 of the thesis, Otsu's threshold is computed in a sliding window and bounded by the global
    threshold, and small components are removed. In addition, the threshold has fixed limits, a pixel must have an
    H&E hue, which excludes ink and dust, and small holes are filled.

    Args:
        rgb: a slide overview, white where the slide is transparent.
        window: side length of the sliding window, in pixels. The stride is half of it.
        min_area: components and holes with fewer pixels are removed.
    """
    from monai_ext.ops.stain import tissue_loops as loops

    if rgb.ndim != 3 or len(rgb) != 3 or rgb.dtype != np.uint8:
        raise ValueError(f"rgb must be a (3, H, W) uint8 image, got {rgb.dtype} {rgb.shape}")
    rgb, stride = np.require(rgb, requirements=["C", "W"]), max(window // 2, 1)
    mask, is_red, is_ink = (part.reshape(rgb.shape[1:]) for part in loops.classify_hues(rgb.reshape(3, -1)))
    loops.apply_local_thresholds(
        mask, rgb[1], _compute_level_thresholds(loops.compute_cell_histograms(rgb[1], stride)), stride
    )
    # Thin red ink has the color of eosin, so it is detected by its connection to a thick stroke.
    if is_ink.any() and (stroke := _erode_mask(is_ink)).any():
        mask &= ~ndimage.binary_dilation(stroke, iterations=INK_DILATION, mask=is_red)
    for value in (True, False):
        loops.invert_small_components(mask, value, min(min_area, mask.size))
    return mask


def _compute_level_thresholds(histograms: np.ndarray) -> np.ndarray:
    """Return, for each cell corner, the green level below which its four adjacent cells contain tissue."""
    # Densities are capped, so that the threshold separates background from tissue, not light from dark tissue.
    darkest = int((2 * THRESHOLD_LIMITS[1] < DENSITIES).sum())
    capped = histograms[..., darkest:].copy()
    capped[..., 0] += histograms[..., :darkest].sum(-1)
    padded, densities = np.pad(capped[..., ::-1], [(1, 1), (1, 1), (0, 0)]), DENSITIES[darkest:][::-1]
    pairs = padded[1:] + padded[:-1]
    local_thresholds, global_threshold = (
        compute_otsu_thresholds(counts, densities) for counts in (pairs[:, 1:] + pairs[:, :-1], padded.sum((0, 1)))
    )
    thresholds = local_thresholds.clip(0.5 * global_threshold, global_threshold).clip(*THRESHOLD_LIMITS)
    return (256 * np.exp(-thresholds) - 1).astype(np.float32)


def compute_otsu_thresholds(counts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return Otsu's threshold of each histogram along the last axis. `values` are the ascending bin centers."""
    below, sums = counts.cumsum(-1, float), (counts * values).cumsum(-1)
    total, total_sum = below[..., -1:], sums[..., -1:]
    between_class_variance = (sums * total - total_sum * below) ** 2 / np.maximum(below * (total - below), 1)
    return ((values[:-1] + values[1:]) / 2)[between_class_variance[..., :-1].argmax(-1)]


def _erode_mask(mask: np.ndarray) -> np.ndarray:
    """Erode `mask` with a 7 x 7 square structuring element."""
    mask = np.pad(mask, 3, "edge")
    for shift in (1, 2, 3):
        mask = mask[shift:] & mask[:-shift]
        mask = mask[:, shift:] & mask[:, :-shift]
    return mask
