"""Scores of one predicted mask, in which a missed lesion gets the worst score instead of NaN.

MONAI's metrics give the same values otherwise, but take 3 (surface) to 20 (overlap) times as long.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage, spatial

from monai_ext.ops.components import find_bounding_box, label_foreground_pixels

__all__ = ["lesion_counts", "overlap_scores", "surface_scores"]

MAX_TREE_POINTS = 2**20


def overlap_scores(pred: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Compute ``dice`` and ``iou`` of two boolean masks; NaN if both are empty."""
    intersection, total = np.count_nonzero(pred & truth), np.count_nonzero(pred) + np.count_nonzero(truth)
    if not total:
        return {"dice": np.nan, "iou": np.nan}
    return {"dice": 2 * intersection / total, "iou": intersection / (total - intersection)}


def surface_scores(
    pred: np.ndarray,
    truth: np.ndarray,
    spacing: Sequence[float] | np.ndarray | None = None,
    tolerance: float = 2.0,
    image_size: Sequence[int] | None = None,
) -> dict[str, float]:
    """Compute ``hd95`` and ``surface_dice`` of two boolean masks, as MONAI defines them, in the unit of `spacing`.

    If only one mask is empty, MONAI returns NaN or infinity, which excludes the case from a mean. Here the distance is
    then the image diagonal and the surface Dice is 0. If both masks are empty, both scores are NaN. If the masks
    are cropped, `image_size` is the size of the whole image.
    """
    size = np.array(pred.shape if image_size is None else image_size)
    is_spatial_axis = size > 1  # in a single slice, every voxel would be surface
    scale = (np.ones(pred.ndim) if spacing is None else np.asarray(spacing))[is_spatial_axis]
    if not (pred.any() or truth.any()):
        return {"hd95": np.nan, "surface_dice": np.nan}
    if not (pred.any() and truth.any()):
        return {"hd95": float(np.linalg.norm(size[is_spatial_axis] * scale)), "surface_dice": 0.0}
    box = find_bounding_box(pred | truth)
    masks = [mask[box].squeeze(tuple(np.flatnonzero(~is_spatial_axis))) for mask in (pred, truth)]
    surfaces = [np.flatnonzero(mask > ndimage.binary_erosion(mask)) for mask in masks]
    shape = masks[0].shape
    distances = [_compute_distances(source, target, shape, scale) for source, target in (surfaces, surfaces[::-1])]
    return {
        "hd95": max(float(np.percentile(directed, 95)) for directed in distances),
        "surface_dice": float(np.mean(np.concatenate(distances) <= tolerance + 1e-9)),
    }


def _compute_distances(source: np.ndarray, target: np.ndarray, shape: tuple[int, ...], scale: np.ndarray) -> np.ndarray:
    """Compute the distance from each `source` pixel to the nearest `target`. Flat indices bound the memory for a CT."""

    def compute_coordinates(indices: np.ndarray) -> np.ndarray:
        result = np.empty((len(indices), len(shape)))
        for axis, step in enumerate(scale):
            np.multiply(indices // math.prod(shape[axis + 1 :]) % shape[axis], step, out=result[:, axis])
        return result

    distances, row_size = np.full(len(source), np.inf), math.prod(shape[1:])
    parts = np.array_split(target, math.ceil(len(target) / MAX_TREE_POINTS))
    # Each source pixel first searches the part around it, and then the parts that are nearer than its result.
    own_ranges = list(itertools.pairwise([0, *np.searchsorted(source, [part[0] for part in parts[1:]]), len(source)]))

    def search_part(part: np.ndarray, selection: np.ndarray) -> None:
        tree = spatial.KDTree(compute_coordinates(part), leafsize=32, balanced_tree=False, compact_nodes=False)
        for chunk in np.array_split(selection, 1 + len(selection) // 2**18):
            distances[chunk] = np.minimum(distances[chunk], tree.query(compute_coordinates(source[chunk]))[0])

    for part, (start, stop) in zip(parts, own_ranges, strict=True):
        search_part(part, np.arange(start, stop))
    for part, (start, stop) in zip(parts, own_ranges, strict=True) if len(parts) > 1 else ():
        rows = np.arange(shape[0])
        gaps = scale[0] * np.abs(rows - rows.clip(part[0] // row_size, part[-1] // row_size))
        is_candidate = gaps[source // row_size] < distances
        is_candidate[start:stop] = False
        search_part(part, np.flatnonzero(is_candidate))
    return distances


def lesion_counts(pred: np.ndarray, truth: np.ndarray, min_cover: float = 0.1) -> dict[str, int]:
    """Count the connected ``lesions``, those detected (``found``), and predicted ``false_lesions`` that overlap none.

    A lesion is detected if the prediction covers at least the fraction `min_cover` of it.
    """
    box = find_bounding_box(pred | truth) or (slice(0, 1),) * pred.ndim  # one pixel suffices if both are empty
    lesion_coverage = _compute_covered_fractions(truth[box], pred[box])
    prediction_coverage = _compute_covered_fractions(pred[box], truth[box])
    return {
        "lesions": len(lesion_coverage),
        "found": int(np.sum(lesion_coverage >= min_cover)),
        "false_lesions": int(np.sum(prediction_coverage == 0)),
    }


def _compute_covered_fractions(mask: np.ndarray, cover: np.ndarray) -> np.ndarray:
    """Compute the fraction of each connected component of `mask` that `cover` overlaps."""
    component_ids = label_foreground_pixels(mask)
    return np.bincount(component_ids, cover[mask])[1:] / np.bincount(component_ids)[1:]
