"""Orientation and confidence of a fitted needle, from the image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine
from scipy import special

from monai_ext.ops.needle.grids import sample_grids, trace_field_of_view
from monai_ext.ops.needle.shape import BeamAxis, Needle, compute_view_frame, get_beam_direction

__all__ = ["echo_prominence", "judge_needle", "orient_needle"]

EDGE_DISTANCE_MM = 3.0
MIN_STEEPNESS = np.sin(np.radians(10))
# The evidence at which the confidence is 0.5: for a line at the edge of the field of view, and for an interior one.
HALF_CONFIDENCE_MM, INTERIOR_HALF_CONFIDENCE_MM = 2.3, 5.5
DEFAULT_PROMINENCE = 0.85
SAME_LINE_COSINE, SAME_LINE_MM, MIN_DISPLACEMENT_MM = 0.95, 3.0, 1.5
RAY_COUNT, RAY_STEP_MM, RAY_MARGIN_MM = 24, 0.25, 2.0


def orient_needle(needle: Needle, image: np.ndarray, affine: np.ndarray, beam_axis: BeamAxis = None) -> Needle:
    """Return `needle` with its entry and tip assigned to the correct ends.

    With a `beam_axis`, the tip of a needle steeper than 10 degrees is its deeper end. Otherwise the entry is the end
    closer to the edge of the field of view, where `image` is 0, because a needle enters from outside. `tip_certain` is
    True if the depth is decisive or exactly one end is at the edge, unless these two criteria conflict.
    """
    entry_distance, tip_distance = _measure_edge_distances(needle, image, affine)
    edge_vote, depth_vote = int(entry_distance < EDGE_DISTANCE_MM) - int(tip_distance < EDGE_DISTANCE_MM), 0
    if beam_axis is not None:
        descent = needle.direction @ get_beam_direction(affine, beam_axis)
        depth_vote = int(np.sign(descent)) if abs(descent) > MIN_STEEPNESS else 0
    oriented = needle.reversed() if (depth_vote or tip_distance - entry_distance) < 0 else needle
    return replace(oriented, tip_certain=edge_vote + depth_vote != 0)


def track_needle_orientation(needle: Needle, previous_needles: Sequence[Needle]) -> Needle:
    """Orient `needle` by a collinear needle of the previous frame: the tip is unchanged, or the end that moved."""
    midpoint = needle.at(needle.length / 2)
    previous = min(previous_needles, key=lambda other: float(other.locate(midpoint)[1]), default=None)
    if previous is None or previous.locate(midpoint)[1] > SAME_LINE_MM:
        return needle
    if abs(cosine := needle.direction @ previous.direction) < SAME_LINE_COSINE:
        return needle
    aligned = needle if cosine > 0 else needle.reversed()
    tip_excess_mm = np.linalg.norm(aligned.tip - previous.tip) - np.linalg.norm(aligned.entry - previous.entry)
    if previous.tip_certain or tip_excess_mm > MIN_DISPLACEMENT_MM:
        return replace(aligned, tip_certain=True)
    has_entry_moved = bool(tip_excess_mm < -MIN_DISPLACEMENT_MM)
    return replace(aligned.reversed() if has_entry_moved else aligned, tip_certain=has_entry_moved)


def echo_prominence(needle: Needle, image: np.ndarray, affine: np.ndarray) -> float:
    """Return the ratio of the minimum to the median intensity drop over the radial directions around `needle`.

    The image is first averaged along the axis, which removes speckle. A needle's cross-section is then a point peak,
    and scores nearly 1. A line within a sheet or along its edge scores nearly 0, even if it is needle-like in a plane.
    """
    frame, inverse = compute_view_frame(needle, affine), np.linalg.inv(affine)
    count = round((needle.diameter / 2 + RAY_MARGIN_MM) / RAY_STEP_MM)
    angles = np.linspace(0, np.pi, RAY_COUNT // 2, endpoint=False)[:, None]
    steps = np.zeros((len(angles), 3, 3))
    steps[:, 2] = RAY_STEP_MM * (np.cos(angles) * frame[0] + np.sin(angles) * frame[2]) @ inverse[:3, :3].T
    centers = apply_affine(inverse, needle.at(np.linspace(0, needle.length, int(np.clip(2 * needle.length, 4, 64)))))
    shape = (1, 1, 2 * count + 1)
    profiles = sample_grids(image, centers.repeat(len(angles), 0), np.tile(steps, (len(centers), 1, 1)), shape)
    profiles = profiles.reshape(len(centers), len(angles), -1)
    # Normalize each cross-section by its local mean, so that a bright sheet across the needle does not dominate.
    profiles = (profiles / (profiles.mean((1, 2), keepdims=True) + 0.2 * profiles.mean() + 1e-12)).mean(0)
    rays = np.concatenate([profiles[:, count:], profiles[:, count::-1]])
    drops = rays[:, : 1 + count // 4].mean(0).max() - rays.min(1)
    return float(drops.min() / np.median(drops)) if np.median(drops) > 0 else 0.0


def judge_needle(needle: Needle, image: np.ndarray, affine: np.ndarray, check_echo: bool = True) -> Needle:
    """Return a candidate of `fit_needles` with its detection confidence: an uncalibrated score in [0, 1].

    The evidence is its length, times the squares of its mean probability and, with `check_echo`, its
    `echo_prominence`. A candidate with both ends far from the edge of the field of view requires more evidence.
    """
    is_at_edge = min(_measure_edge_distances(needle, image, affine)) < EDGE_DISTANCE_MM
    half_confidence = HALF_CONFIDENCE_MM if is_at_edge else INTERIOR_HALF_CONFIDENCE_MM
    prominence = max(echo_prominence(needle, image, affine), 0) if check_echo else DEFAULT_PROMINENCE
    odds = (needle.length * (needle.confidence * prominence) ** 2 / half_confidence) ** 4
    return replace(needle, confidence=float(odds / (1 + odds)))


def shift_confidence(confidence: float, offset: float) -> float:
    """Add `offset` to the log odds of `confidence`."""
    return float(special.expit(special.logit(confidence) + offset))


def _measure_edge_distances(needle: Needle, image: np.ndarray, affine: np.ndarray) -> tuple[float, float]:
    """Return the distances from the entry and from the tip to the edge of the field of view, along the chord."""
    entry_distance, _ = trace_field_of_view(image, affine, needle.entry, -needle.direction)
    tip_distance, _ = trace_field_of_view(image, affine, needle.tip, needle.direction)
    return entry_distance, tip_distance
