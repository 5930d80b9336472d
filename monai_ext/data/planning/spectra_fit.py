"""Fit the parts of a `SpectrumReference` to a sample of spectra (spectra, bins) on a model's axis."""

from typing import Any

import numpy as np

from monai_ext.data.planning.spectra_axis import MassAxis
from monai_ext.data.planning.spectra_calibration import DEFAULT_MAX_SHIFT, PPM, MassCalibration, format_numbers
from monai_ext.data.planning.spectra_reference import ExpectedPeaks, PeakPattern
from monai_ext.ops.spectra.peaks import Peaks, find_peaks

PEAK_SNR = 6.0
MIN_PEAKS, MAX_CALIBRATION_PEAKS, MAX_PATTERN_PEAKS, MAX_EXPECTED_PEAKS = 6, 96, 256, 2**14
MASS_SEGMENTS = 8
MAX_AUTOMATIC_SHIFT, SHIFT_PER_WIDTH = 5000.0, 1.5
LISTED_PEAK_WIDTH = 100.0  # ppm
ALIGNMENT_ROUNDS = 2
VALLEY_WIDTHS = 3
THRESHOLD_QUANTILE, THRESHOLD_FACTOR, NOISE_STDS = 0.05, 0.7, 3.5


def normalize_totals(rows: np.ndarray) -> np.ndarray:
    """Return `rows` divided by their total ion counts."""
    return rows / np.abs(rows).sum(1, keepdims=True).clip(1e-30)


def find_mean_peaks(mean: np.ndarray, axis: MassAxis, profile: bool, snr: float = PEAK_SNR) -> Peaks:
    """Return the peaks of a `mean` spectrum. On a shared peak list, every bin with signal is a peak."""
    if axis.peaks:
        bins = np.flatnonzero(mean > 0)
        return Peaks(bins, bins.astype(float), np.zeros(len(bins)), mean[bins])
    if not profile:  # merges the adjacent bins over which one ion's centroids scatter
        mean = np.convolve(mean, [0.25, 0.5, 0.25])[1:-1]
    return find_peaks(mean, snr)


def fit_calibration(rows: np.ndarray, axis: MassAxis, profile: bool) -> MassCalibration | None:
    """Return reference peaks at the median calibration of `rows`, or None if they have too few peaks in common."""
    rows = normalize_totals(rows)
    calibration = _choose_reference_peaks(rows.mean(0), axis, profile)
    if axis.peaks:
        return calibration
    # Large shifts blur the mean, and a single spectrum may be noisy, so both are tried as the starting point.
    roots = np.sqrt(np.abs(rows))
    typical = _choose_reference_peaks(rows[(roots @ roots.mean(0)).argmax()], axis, profile)
    results = [_iterate_alignment(rows, axis, profile, start) for start in (calibration, typical) if start]
    return max(results, key=lambda result: result[0], default=(0, None))[1]


def _iterate_alignment(
    rows: np.ndarray, axis: MassAxis, profile: bool, calibration: MassCalibration | None
) -> tuple[float, MassCalibration | None]:
    """Alternate between aligning `rows` and picking their mean's peaks. Return the mean score and the last peaks."""
    for _ in range(ALIGNMENT_ROUNDS):
        assert calibration
        # Two spectra may be shifted in opposite directions from the median.
        wide = MassCalibration(calibration.peaks, calibration.widths, 1.5 * calibration.max_shift)
        coefficients = wide.estimate(axis.centres, rows, True)[0]
        if not (is_matched := ~np.isnan(coefficients[:, 0])).any():
            return 0, None
        coefficients = np.nan_to_num(coefficients - np.median(coefficients[is_matched], 0))
        mean = wide.warp(rows.copy(), axis, coefficients).mean(0)
        if (calibration := _choose_reference_peaks(mean, axis, profile)) is None:
            return 0, None
    assert calibration
    return calibration.estimate(axis.centres, rows, True)[1].mean() / len(calibration.peaks) ** 0.25, calibration


def _choose_reference_peaks(mean: np.ndarray, axis: MassAxis, profile: bool) -> MassCalibration | None:
    peaks = find_mean_peaks(mean, axis, profile)
    if len(peaks.apexes) < MIN_PEAKS:
        return None
    mz = np.interp(peaks.centers, np.arange(len(axis)), axis.centres)
    widths = peaks.widths * (axis.upper - axis.lower)[peaks.apexes] / mz / PPM
    widths = np.full(len(mz), LISTED_PEAK_WIDTH) if axis.peaks else widths
    typical_width = np.median(widths[_rank_peaks(peaks, len(axis))[:MAX_CALIBRATION_PEAKS]])
    max_shift = round(float(np.clip(SHIFT_PER_WIDTH * typical_width, DEFAULT_MAX_SHIFT, MAX_AUTOMATIC_SHIFT)))
    starts, stops = (np.searchsorted(axis.centres[peaks.apexes], mz * (1 + side * max_shift * PPM)) for side in (-1, 1))
    highest = [peaks.prominences[start:stop].max(initial=0) for start, stop in zip(starts, stops, strict=True)]
    dominant = np.flatnonzero(peaks.prominences >= highest)
    chosen = np.sort(dominant[_rank_peaks(peaks.select(dominant), len(axis))[:MAX_CALIBRATION_PEAKS]])
    if len(chosen) < MIN_PEAKS:
        return None
    return MassCalibration(**MassCalibration(mz[chosen], widths[chosen], max_shift).to_dict())  # rounded as stored


def _rank_peaks(peaks: Peaks, bin_count: int) -> np.ndarray:
    """Order `peaks` by prominence relative to their part of the axis, so that the first ones cover the mass range."""
    segments, scores = peaks.apexes * MASS_SEGMENTS // bin_count, np.empty(len(peaks.apexes))
    for segment in np.unique(segments):
        prominences = peaks.prominences[segments == segment]
        scores[segments == segment] = prominences / np.sort(prominences)[-MIN_PEAKS:].mean() ** 0.5
    return np.argsort(-scores, kind="stable")


def fit_pattern(rows: np.ndarray, labels: np.ndarray, axis: MassAxis, profile: bool) -> dict[str, Any] | None:
    """Return the arguments of a `PeakPattern` that accepts every class of `rows`, or None if they share no pattern."""
    rows = normalize_totals(rows)
    mean = rows.mean(0)
    peaks = find_mean_peaks(mean, axis, profile)
    if not axis.peaks:
        peaks = peaks.select(np.sort(_rank_peaks(peaks, len(axis))[:MAX_PATTERN_PEAKS]))
    if len(peaks.apexes) < MIN_PEAKS:
        return None
    radii, valleys = (peaks.widths * (0.3 if profile else 0.75)).astype(int), None
    if not axis.peaks:
        valleys = np.array(
            [_find_valleys(mean, *peak) for peak in zip(peaks.apexes, peaks.widths, radii, strict=True)]
        ).T
    heights = PeakPattern(peaks.apexes, [], radii, None if valleys is None else valleys.ravel()).measure_heights(
        mean[None]
    )[0]
    if (is_peak := heights > 0).sum() < MIN_PEAKS:
        return None
    pattern: dict[str, Any] = {
        "bins": format_numbers(peaks.apexes[is_peak], 9),
        "heights": format_numbers(heights[is_peak]),
        "radii": format_numbers(radii[is_peak], 9),
        "valleys": None if valleys is None else format_numbers(valleys[:, is_peak].ravel(), 9),
    }
    similarities = PeakPattern(**pattern).compute_similarity(rows)
    by_class = [similarities[labels == label] for label in np.unique(labels)]
    if (lowest_median := min(map(np.median, by_class))) <= 0:
        return None
    # Labeled regions may contain pixels of noise, which must not lower the threshold to their own level.
    floor = min(NOISE_STDS / is_peak.sum() ** 0.5, lowest_median / 2)
    lowest = min(np.quantile(values[values > floor], THRESHOLD_QUANTILE) for values in by_class)
    # Squaring widens the margin for training spectra that vary more.
    return pattern | {"threshold": round(float(max(floor, THRESHOLD_FACTOR * lowest**2)), 3)}


def _find_valleys(mean: np.ndarray, apex: int, width: float, radius: int) -> tuple[int, int]:
    """Return the centers of the lowest windows of `radius` on either side of `apex`."""
    distances = np.arange(2 * radius + 1, 2 * radius + 2 + round(VALLEY_WIDTHS * width))
    centers = (apex + np.outer([-1, 1], distances)).clip(radius, len(mean) - 1 - radius)
    sums = mean[(centers[..., None] + np.arange(-radius, radius + 1)).clip(0, len(mean) - 1)].sum(2)
    return centers[0, sums[0].argmin()], centers[1, sums[1].argmin()]


def fit_expected_peaks(
    rows: np.ndarray, labels: np.ndarray, cases: np.ndarray, axis: MassAxis
) -> dict[str, Any] | None:
    """Return the arguments of `ExpectedPeaks` for peak lists, given the class and the case index of each of `rows`."""
    from monai_ext.ops.spectra.loops import sum_ranges

    mean = normalize_totals(rows).mean(0)
    bins, radii = np.arange(len(axis)), np.zeros(len(axis), int)
    if not axis.peaks:
        peaks = find_mean_peaks(mean, axis, False)
        peaks = peaks.select(np.sort(np.argsort(-peaks.prominences)[:MAX_EXPECTED_PEAKS]))
        bins, radii = peaks.apexes, (0.75 * peaks.widths).astype(int)
    is_present = ExpectedPeaks(bins, [], radii, []).detect_peaks(rows)
    is_common = np.all([is_present[labels == label].mean(0) > 0.5 for label in np.unique(labels)], 0)
    is_common &= np.all([is_present[cases == case].any(0) for case in np.unique(cases)], 0)
    if not (is_stored := is_common | bool(axis.peaks)).any():
        return None
    fractions = sum_ranges(mean[None], bins - radii, bins + radii + 1)[0]
    columns = {"bins": bins, "fractions": fractions, "radii": radii, "is_common": is_common.astype(int)}
    return {
        name: format_numbers(values[is_stored], 4 if name == "fractions" else 9) for name, values in columns.items()
    }
