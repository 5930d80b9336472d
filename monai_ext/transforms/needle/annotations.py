"""Conversion of an annotated mask to the geometry of its needles."""

from collections.abc import Iterator

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_ext.data import InputError
from monai_ext.ops.needle.confidence import orient_needle
from monai_ext.ops.needle.fit import fit_needles
from monai_ext.ops.needle.shape import BeamAxis, Needle

MAX_NEEDLE_COUNT = 64
MASK_VALUES = (*range(1, MAX_NEEDLE_COUNT + 1), 255, 65535)
TIP_VALUE = 2
MIN_INLIER_FRACTION = 0.7
# The minimum ratio of length to diameter. It is higher for an additional needle, to exclude stray components.
MIN_ASPECT_RATIO, MIN_ADDITIONAL_ASPECT_RATIO = 1.5, 3.0
MIN_ADDITIONAL_LENGTH_MM, MIN_ADDITIONAL_COVERAGE = 4.0, 0.5
FITS_PER_NEEDLE = 3
INLIER_MARGIN_MM = 1.0


def fit_annotation(classes: np.ndarray, image: np.ndarray, affine: np.ndarray, beam_axis: BeamAxis) -> list[Needle]:
    """Return the oriented needles of an (X, Y, Z) mask, or raise `InputError` if it does not consist of thin shafts.

    Each value is fitted separately, and the longest needle is first. A component with the value 2 marks a tip if it
    is a minor part of another value's shaft. Without a marker, `orient_needle` decides.
    """
    voxels = np.argwhere(classes)
    if not len(voxels):
        return []
    points, values = apply_affine(affine, voxels), classes[*voxels.T]
    instances = _merge_tip_markers(voxels, values, affine)
    is_marker, needles, inlier_count = instances != values, [], 0
    for needle, is_inlier in _fit_shafts(voxels, instances, affine):
        inlier_count += is_inlier.sum()
        if (marker_points := points[is_inlier & is_marker]).size:
            needles.append(needle if needle.locate(marker_points)[0].mean() > needle.length / 2 else needle.reversed())
        else:
            needles.append(orient_needle(needle, image, affine, beam_axis))
    if not needles:
        raise InputError("mask contains no thin shaft of at least 3 mm; label the whole needle or none")
    if (inlier_fraction := inlier_count / len(voxels)) < MIN_INLIER_FRACTION:
        raise InputError(f"only {inlier_fraction:.0%} of the mask is on thin shafts; label nothing but needles")
    return sorted(needles, key=lambda needle: -needle.length)


def _merge_tip_markers(voxels: np.ndarray, values: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return the `values` of `voxels`, with each tip marker replaced by the value of its shaft."""
    merged, is_candidate = values.copy(), values == TIP_VALUE
    if not is_candidate.any():
        return merged
    candidates = voxels[is_candidate]
    offsets, points = candidates - candidates.min(0), apply_affine(affine, candidates)
    box = np.zeros(offsets.max(0) + 1, bool)
    box[*offsets.T] = True
    components = ndimage.label(box, np.ones((3, 3, 3)))[0][*offsets.T]
    sizes, shaft_values = np.bincount(components).clip(1), values[~is_candidate]
    for needle, is_inlier in _fit_shafts(voxels[~is_candidate], shaft_values, affine):
        is_on_axis = needle.locate(points)[1] < needle.diameter / 2 + INLIER_MARGIN_MM
        is_adjacent = needle.depth(points) > -2 * INLIER_MARGIN_MM
        is_marker = (np.bincount(components, is_on_axis) / sizes >= MIN_INLIER_FRACTION) & (sizes < is_inlier.sum())
        is_marker &= np.bincount(components, is_adjacent) > 0
        merged[np.flatnonzero(is_candidate)[is_marker[components]]] = shaft_values[is_inlier][0]
    return merged


def _fit_shafts(voxels: np.ndarray, values: np.ndarray, affine: np.ndarray) -> Iterator[tuple[Needle, np.ndarray]]:
    """Yield the unoriented shafts of each value, and which of `voxels` belong to them."""
    points = apply_affine(affine, voxels)
    for value in np.unique(values):
        remaining = values == value
        for index in range(MAX_NEEDLE_COUNT):
            mask = np.zeros(voxels.max(0) + 1, bool)
            mask[*voxels[remaining].T] = True
            if not (needle := _fit_next_needle(mask, affine, is_first=not index)):
                break
            is_inlier = remaining & (needle.locate(points)[1] < needle.diameter / 2 + INLIER_MARGIN_MM)
            remaining &= ~is_inlier
            yield needle, is_inlier


def _fit_next_needle(mask: np.ndarray, affine: np.ndarray, is_first: bool) -> Needle | None:
    if is_first:
        return next((n for n in fit_needles(mask, affine) if n.length >= MIN_ASPECT_RATIO * n.diameter), None)
    for needle in fit_needles(mask, affine, FITS_PER_NEEDLE):
        is_long = needle.length >= max(MIN_ADDITIONAL_LENGTH_MM, MIN_ADDITIONAL_ASPECT_RATIO * needle.diameter)
        if is_long and needle.confidence >= MIN_ADDITIONAL_COVERAGE:
            return needle
    return None
