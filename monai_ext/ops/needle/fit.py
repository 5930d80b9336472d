"""Needle fitting to a probability map: RANSAC, then weighted least squares.

scikit-image's RANSAC counts inliers of a line; this one scores the longest weighted run, on lines or parabolas.
"""

from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes

from monai_ext.ops.needle.shape import Needle, normalize_vectors
from monai_ext.utils.errors import InputError

__all__ = ["fit_needles"]

# For each axis model, the minimum bow at which the axis is a parabola.
MIN_BOW_MM = {"straight": np.inf, "auto": 0.35, "parabolic": 0.0}
MIN_BENT_LENGTH = 15.0
MAX_BOW = 0.12  # as a fraction of the length
MIN_PROBABILITY = 0.1
GAP_COST = 0.2  # a gap is bridged if a confident segment of a quarter of its length follows
MAX_POINTS, MAX_SEEDS, MAX_TRIALS, REFINEMENT_STEPS = 200_000, 1500, 512, 5
MAX_INLIER_RADIUS, MAX_DIAMETER_MM = 3.5, 6.0


def check_axis_model(axis: str) -> str:
    """Return `axis`, or raise `InputError` if it is not a shaft model of `fit_needles`."""
    if axis not in MIN_BOW_MM:
        raise InputError(f"axis must be one of {', '.join(MIN_BOW_MM)}; got {axis!r}")
    return axis


def fit_needles(
    probabilities: np.ndarray,
    affine: np.ndarray,
    count: int = 1,
    axis: str = "auto",
    diameter: float = 2.0,
    seed: int = 0,
) -> list[Needle]:
    """Fit up to `count` unoriented needle candidates; see `orient_needle` and `judge_needle`.

    The thesis selects the cylinder with the most voxels. This function selects the one with the longest run of voxels,
    so that a thin needle outranks a large blob. A candidate's ``confidence`` is the mean of its maximum probability per
    mm of length, times the fraction of the surrounding probability mass that it contains, which is low for a sheet.

    Args:
        probabilities: (X, Y, Z) values in [0, 1], or a binary mask.
        affine: the affine from voxels to mm.
        count: maximum number of candidates.
        axis: ``straight``, ``parabolic``, or ``auto``, which is straight unless the shaft bows by over 0.35 mm.
        diameter: diameter of the RANSAC inlier cylinder, in mm.
        seed: random seed of RANSAC.
    """
    check_axis_model(axis)
    flat_indices = np.flatnonzero(probabilities > MIN_PROBABILITY)
    indices = np.unravel_index(flat_indices, probabilities.shape)
    weights = probabilities[indices].astype(float)
    rng, needles = np.random.default_rng(seed), []
    selected = np.argsort(1e-6 * rng.random(len(weights)) - weights)[:MAX_POINTS]  # breaks ties randomly
    points, weights = apply_affine(affine, np.column_stack([index[selected] for index in indices])), weights[selected]
    step, voxel_mm3 = max(1.0, 1.25 * voxel_sizes(affine).max()), abs(np.linalg.det(affine[:3, :3]))
    # RANSAC uses the most probable point of each cell, so its cost is independent of the resolution.
    cells = np.floor((points - points.min(0, initial=0)) / 0.9).astype(np.int64)
    seeds = np.sort(np.unique(cells @ [1, 1 << 20, 1 << 40], return_index=True)[1])[:MAX_SEEDS]
    oversized_count = 0
    for _ in range(count):
        estimate = _run_ransac(points[seeds], weights[seeds], diameter, step, axis == "parabolic", rng)
        if estimate is None:
            break
        needle = _refine_needle(estimate, points, weights, step, voxel_mm3, MIN_BOW_MM[axis])
        if needle and needle.diameter > MAX_DIAMETER_MM:  # a mostly positive map: no needle, and slow to fit
            if (oversized_count := oversized_count + 1) == 2:
                break
        elif needle:
            needles.append(needle)
        for fitted in filter(None, (estimate, needle)):
            seeds = seeds[fitted.depth(points[seeds]) < -1]
    return needles


def _run_ransac(
    points: np.ndarray, weights: np.ndarray, diameter: float, step: float, allow_bow: bool, rng: np.random.Generator
) -> Needle | None:
    if len(points) < 2:
        return None
    trials = np.arange(min(MAX_TRIALS, 16 * len(points)))
    centroid = points.mean(0)
    points = (points - centroid).astype(np.float32)
    first = points[rng.choice(len(points), len(trials), p=weights / weights.sum())]
    squared = (points**2).sum(1) + (first**2).sum(1)[:, None] - 2 * first @ points.T
    priorities = rng.random(squared.shape, np.float32) * weights.astype(np.float32)
    # A second point close to the first is more likely to be on the same needle.
    allowed = (squared > 2**2) & (squared < (60 if allow_bow else 12) ** 2)
    if not allowed.any():
        return None
    chords = points[(priorities * allowed).argmax(1)] - first
    chords[~allowed.any(1)] = 1
    lengths, directions = np.linalg.norm(chords, axis=1)[:, None], normalize_vectors(chords)
    along = directions @ points.T - (directions * first).sum(1)[:, None]
    squared -= along**2
    bows = np.zeros_like(first)
    if allow_bow:  # a third point near the midpoint sets the bow of every second trial
        bend = 4 * along * (lengths - along) / lengths**2
        allowed = (bend > 0.8) & (squared < (MAX_BOW * lengths) ** 2) & (trials % 2 == 0)[:, None]
        third = (priorities * allowed).argmax(1)
        offsets = points[third] - first - along[trials, third, None] * directions
        bows = offsets * allowed.any(1)[:, None] / bend[trials, third, None].clip(0.8)
        squared += bend * (bend * (bows**2).sum(1)[:, None] - 2 * (bows @ points.T - (bows * first).sum(1)[:, None]))
    trial, point = np.nonzero(squared < (diameter / 2) ** 2)
    lowest = along[trial, point].min()
    bins = ((along[trial, point] - lowest) / step).astype(int)
    peaks = np.zeros((len(trials), bins.max() + 1))
    # A slightly higher weight near the axis selects the best of the trials along one needle.
    np.maximum.at(peaks, (trial, bins), weights[point] * (1 - squared[trial, point] / diameter**2))
    scores, starts, stops = _find_best_runs(peaks)
    best = scores.argmax()
    origin = first[best] + centroid
    line = Needle(origin, origin + chords[best], diameter, bows[best].astype(float))
    return _build_needle(line.at(lowest + step * np.linspace(starts[best], stops[best], 3)), diameter)


def _find_best_runs(peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the score, start and stop of the run of bins in each row with the maximum sum minus `GAP_COST` per bin."""
    sums = np.pad((peaks - GAP_COST).cumsum(1), [(0, 0), (1, 0)])
    gains = sums[:, 1:] - np.minimum.accumulate(sums, 1)[:, :-1]
    stops = gains.argmax(1) + 1
    starts = np.where(np.arange(sums.shape[1]) < stops[:, None], sums, np.inf).argmin(1)
    return gains.max(1), starts, stops


def _build_needle(points: np.ndarray, diameter: float) -> Needle:
    """Build a needle from the (3, 3) `points`: its entry, midpoint and tip."""
    entry, midpoint, tip = points
    bow, direction = midpoint - (entry + tip) / 2, normalize_vectors(tip - entry)
    bow -= (bow @ direction) * direction
    return Needle(entry, tip, diameter, bow * (np.linalg.norm(bow) > 1e-6))


def _refine_needle(
    needle: Needle, points: np.ndarray, weights: np.ndarray, step: float, voxel_mm3: float, min_bow: float
) -> Needle | None:
    nearby = needle.locate(points)[1] < 3 * MAX_INLIER_RADIUS
    points, weights, inlier_radius = points[nearby], weights[nearby], 0.25 + needle.diameter / 2
    for _ in range(REFINEMENT_STEPS):
        along, distance = needle.locate(points)
        inliers = np.flatnonzero(distance < inlier_radius)
        if len(inliers) < 3:
            return None
        bins = ((along[inliers] - along[inliers].min()) / step).astype(int)
        peaks = np.zeros(bins.max() + 1)
        np.maximum.at(peaks, bins, weights[inliers])
        mass = np.bincount(bins, weights[inliers])
        peaks *= np.minimum(1, mass / (0.4 * np.percentile(mass[mass > 0], 75)))  # suppresses isolated voxels
        _, (start,), (stop,) = _find_best_runs(peaks[None])
        in_run = (bins >= start) & (bins < stop)
        inliers, bins, peaks = inliers[in_run], bins[in_run] - start, peaks[start:stop]
        min_weight = 0.5 * np.percentile(peaks, 75)
        axis = _fit_axis(points[inliers], weights[inliers], needle.direction, min_weight, min_bow)
        if axis is None:
            return None
        length, counts = float(np.linalg.norm(axis[2] - axis[0])), np.bincount(bins, weights[inliers] >= min_weight)
        # The cross-section uses the confident bins, except the last one, which is partly empty.
        confident = counts[:-1][peaks[:-1] >= min_weight]
        area = confident.mean() / step if len(confident) else counts.sum() / length
        needle = _build_needle(axis, 2 * float(np.sqrt(area * voxel_mm3 / np.pi)))
        inlier_radius = float(np.clip(0.5 + 0.7 * needle.diameter, 1.0, MAX_INLIER_RADIUS))
    along, distance = needle.locate(points)
    is_within_length = (along >= 0) & (along <= needle.length)
    inner, outer = (
        weights[is_within_length & (distance < limit)].sum() for limit in (inlier_radius, inlier_radius + 2)
    )
    return replace(needle, confidence=float(peaks.mean() * inner / max(outer, 1e-9)))


def _fit_axis(
    points: np.ndarray, weights: np.ndarray, direction: np.ndarray, min_weight: float, min_bow: float
) -> np.ndarray | None:
    """Fit a line or parabola, and return its entry, midpoint and tip. Points of at least `min_weight` set the ends."""
    along = (points - points[0]) @ direction
    confident = along[weights >= min_weight]
    if len(confident) < 3 or np.ptp(confident) < 1.5:
        return None
    end_margin = np.ptp(confident) / len(np.unique(confident.round(2))) / 2  # extends past the last voxel center
    ends = np.linspace(confident.min() - end_margin, confident.max() + end_margin, 3)

    def fit_polynomial(degree: int) -> np.ndarray:
        root = np.sqrt(weights)[:, None]
        terms = np.linalg.lstsq(np.vander(along, degree + 1) * root, points * root, rcond=None)[0]
        return np.vander(ends, degree + 1) @ terms

    if np.ptp(ends) >= MIN_BENT_LENGTH:
        curve = fit_polynomial(2)
        if min_bow <= np.linalg.norm(curve[1] - (curve[0] + curve[2]) / 2) <= MAX_BOW * np.ptp(ends):
            return curve
    return fit_polynomial(1)
