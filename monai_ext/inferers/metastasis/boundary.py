"""Refine a lesion's boundary at a finer stride than the heatmap's.

A patch is positive if it merely touches a tumor, so a heatmap's lesions are tens of µm too wide on each side, at any
stride. The boundary is therefore located from the slide's pixels, with the heatmap as the prior.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage, special

from monai_ext.data import Slide, SlideHeatmap
from monai_ext.data.readers.slides.scaled import resize_rgb
from monai_ext.metrics import Lesion
from monai_ext.metrics.metastasis.lesions import CONNECTIVITY, measure_diameter_mm

FINE_CELL_UM, MAX_FINE_CELLS = 4, 2**20
MAX_BAND_PIXELS = 2**24
CONTEXT_CELLS = 4
MAX_CORE_LOGIT = 2.2  # a probability of 0.9
MAX_BLUR_UM = 48  # a point that is deeper inside a lesion cannot be positive through its context alone
INTERIOR_UM = 36  # the depth in the core beyond which a point is always tumor
PRIOR_UM = 10  # the distance over which the prior's log-odds change by 1
TEXTURE_UM = 6
MAX_COLOR_LOGIT = 4  # so the colors move the boundary by at most 4 * PRIOR_UM


def refine_lesion(lesion: Lesion, heatmap: SlideHeatmap, slide: Slide) -> Lesion:
    """Return `lesion` with a fine mask, and the diameter and area of that mask.

    The prior is the distance to the boundary of the lesion's core, where the log-odds exceed half their peak or the
    edge is distant. The likelihood is a linear discriminant of the local color and contrast, between the core and the
    surrounding tissue.

    Args:
        lesion: a lesion of `heatmap`, or of its CRF output.
        heatmap: the network's probabilities.
        slide: the open slide of `heatmap`.
    """
    window = tuple(
        slice(max(part.start - CONTEXT_CELLS, 0), min(part.stop + CONTEXT_CELLS, side))
        for part, side in zip(lesion.window, heatmap.tumor.shape, strict=True)
    )
    padding = [
        (part.start - outer.start, outer.stop - part.stop) for part, outer in zip(lesion.window, window, strict=True)
    ]
    cells = np.pad(lesion.cells, padding)
    factor = max(int(min(heatmap.cell_um.mean() / FINE_CELL_UM + 0.5, (MAX_FINE_CELLS / cells.size) ** 0.5)), 1)
    cell_um = heatmap.cell_um / factor

    def upsample(values: np.ndarray) -> np.ndarray:
        return ndimage.zoom(values.astype(np.float32), factor, order=1, mode="nearest", grid_mode=True)

    coarse_logits = special.logit(heatmap.tumor[window].clip(1e-4, 1 - 1e-4))
    logits, is_lesion, is_tissue = (
        upsample(coarse_logits),
        upsample(cells) > 0.5,
        upsample(heatmap.tissue[window]) > 0.5,
    )
    peak = logits[is_lesion].max(initial=-np.inf)
    core = is_lesion & (logits >= min(peak / 2, MAX_CORE_LOGIT))
    core |= is_lesion & (ndimage.distance_transform_edt(is_lesion | ~is_tissue, cell_um) > MAX_BLUR_UM)
    surroundings = is_tissue & ~is_lesion & (logits < 0)
    if not (core.any() and surroundings.any()):
        return lesion
    # The edge of the tissue is sharp already, so distances are measured to tissue only.
    depths = ndimage.distance_transform_edt(core | ~is_tissue, cell_um) - ndimage.distance_transform_edt(~core, cell_um)
    interior = core & (depths >= min(INTERIOR_UM, depths[core].max() / 2))
    features = _compute_features(_read_window(slide, heatmap, window, logits.shape), TEXTURE_UM / cell_um)
    color_logits = _compute_discriminant(features, interior, surroundings).clip(-MAX_COLOR_LOGIT, MAX_COLOR_LOGIT)
    posterior = ndimage.gaussian_filter(depths / PRIOR_UM + color_logits, TEXTURE_UM / cell_um)
    labels, _ = ndimage.label(is_lesion & (posterior > 0) | interior, CONNECTIVITY)
    mask = ndimage.binary_fill_holes(np.isin(labels, np.setdiff1d(labels[core], 0))) & is_lesion
    fine_cells = mask[
        tuple(
            slice(factor * before, side - factor * after)
            for (before, after), side in zip(padding, mask.shape, strict=True)
        )
    ]
    area = float(fine_cells.sum() * cell_um.prod() / 1e6)
    return replace(lesion, diameter_mm=measure_diameter_mm(fine_cells, cell_um), area_mm2=area, fine_cells=fine_cells)


def _read_window(slide: Slide, heatmap: SlideHeatmap, window: tuple[slice, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels of the heatmap cells `window`, resampled to (3, *`shape`)."""
    start, stop = (np.array([getattr(part, end) for part in window]) * heatmap.step for end in ("start", "stop"))
    level = slide.level_for(((stop - start) / shape).min())
    downsample = slide.levels[level].downsample
    # In bands, because a slide without coarse levels is read at full resolution.
    bands, row_height = [], (stop[0] - start[0]) / shape[0]
    band_rows = max(int(MAX_BAND_PIXELS * downsample**2 / (row_height * (stop[1] - start[1]))), 1)
    for row in range(0, shape[0], band_rows):
        row_count = min(band_rows, shape[0] - row)
        size = max(round(row_count * row_height / downsample), 1), round((stop[1] - start[1]) / downsample)
        pixels = slide.read((round(start[0] + row * row_height), round(start[1])), size, level)
        bands.append(resize_rgb(pixels, (row_count, shape[1])))
    return np.concatenate(bands, 1)


def _compute_features(pixels: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return the (H, W, 4) local means of the three channels and the local standard deviation of green."""
    values = pixels.astype(np.float32)
    *means, green_square = (ndimage.gaussian_filter(plane, sigma) for plane in (*values, values[1] ** 2))
    return np.stack([*means, np.sqrt(np.maximum(green_square - means[1] ** 2, 0))], -1)


def _compute_discriminant(features: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Return the log-likelihood ratio of two Gaussians with a shared covariance, fitted to the two masks."""
    groups = features[positive], features[negative]
    means = [group.mean(0) for group in groups]
    covariance = sum(np.cov(group.T, bias=True) for group in groups) / 2 + np.eye(features.shape[-1])
    return (features - (means[0] + means[1]) / 2) @ np.linalg.solve(covariance, means[0] - means[1])
