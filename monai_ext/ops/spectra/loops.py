"""Numba kernels for spectra. Each processes one spectrum at a time, which stays in the CPU cache for all passes.

Baseline removal, resampling and smoothing are at least four times as fast as with SciPy or NumPy. Normalization
is 1.5 times as fast, and runs in place on each chunk during inference.
"""

import numba
import numpy as np

MAX_STEP_RATIO = 1.5  # a larger ratio between adjacent steps indicates a gap of omitted zeros
L1_CACHE_VALUES = 2048


@numba.njit(cache=True, nogil=True, error_model="numpy")
def compute_resampling_weights(
    mz: np.ndarray, lower: np.ndarray, upper: np.ndarray, is_profile: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the point indices, bin indices and weights that resample sorted `mz` to sorted, disjoint bins.

    If `is_profile`, a point extends halfway to its neighbors, and its weight in a bin is the overlapping fraction.
    """
    points, bins = len(mz), len(lower)
    sources, targets = np.empty(points + 2 * bins, np.uint32), np.empty(points + 2 * bins, np.uint32)
    weights = np.empty(points + 2 * bins, np.float32)
    count = first = 0
    for point in range(points):
        start = stop = mz[point]
        if is_profile and points > 2:
            # At either end, the missing outer step is replaced by the second step inward.
            before = mz[point] - mz[point - 1] if point > 0 else mz[2] - mz[1]
            after = mz[point + 1] - mz[point] if point < points - 1 else mz[point - 1] - mz[point - 2]
            if before > MAX_STEP_RATIO * after:
                before = after
            elif after > MAX_STEP_RATIO * before:
                after = before
            start, stop = start - before / 2, stop + after / 2
        while first < bins and upper[first] <= start:
            first += 1
        target = first
        while target < bins and lower[target] <= stop and count < len(weights):
            overlap = min(stop, upper[target]) - max(start, lower[target])
            if overlap > 0 or stop == start:
                sources[count], targets[count] = point, target
                weights[count] = overlap / (stop - start) if stop > start else 1
                count += 1
            target += 1
    return sources[:count], targets[:count], weights[:count]


@numba.njit(cache=True, nogil=True)
def apply_resampling_weights(
    rows: np.ndarray, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Add `rows` (spectra, points) to `out` (spectra, bins), using the result of `compute_resampling_weights`."""
    for row in range(len(rows)):
        for entry in range(len(weights)):
            out[row, targets[entry]] += weights[entry] * rows[row, sources[entry]]


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def subtract_baseline_rows(rows: np.ndarray, size: int, radius: int, weights: np.ndarray) -> None:
    """Apply `signal.subtract_baseline` in place, with blocks of `size` bins."""
    bins = rows.shape[1]
    blocks, half = bins // size, radius // 2
    means, eroded = np.empty(blocks + 4 * radius, np.float32), np.empty(blocks + 2 * radius, np.float32)
    opened, level = np.empty(blocks + 2 * half, np.float32), np.empty(blocks + 3, np.float32)
    left_weights, center_weights, right_weights = weights[0], weights[1], weights[2]
    for index in range(len(rows)):
        row = rows[index]
        inner, smoothed, dilated = means[2 * radius :], level[1:], opened[half:]
        for block in range(blocks):
            part, total = row[block * size :], np.float32(0)
            for i in range(size):
                total += part[i]
            inner[block] = total / size
        _replicate_edges(means, 2 * radius, blocks)
        for i in range(len(eroded)):
            eroded[i] = means[i]
        for step in range(1, 2 * radius + 1):
            shifted = means[step:]
            for i in range(len(eroded)):
                eroded[i] = shifted[i] if shifted[i] < eroded[i] else eroded[i]
        for i in range(blocks):
            dilated[i], smoothed[i] = eroded[i], 0
        for step in range(1, 2 * radius + 1):
            shifted = eroded[step:]
            for i in range(blocks):
                dilated[i] = shifted[i] if shifted[i] > dilated[i] else dilated[i]
        _replicate_edges(opened, half, blocks)
        for step in range(2 * half + 1):
            shifted = opened[step:]
            for i in range(blocks):
                smoothed[i] += shifted[i]
        for i in range(blocks):
            smoothed[i] = min(smoothed[i] / (2 * half + 1), inner[i])
        _replicate_edges(level, 1, blocks)
        for block in range(blocks + 1):
            part, left, middle, right = row[block * size :], level[block], level[block + 1], level[block + 2]
            for i in range(min(size, len(part))):
                residual = part[i] - (left * left_weights[i] + middle * center_weights[i] + right * right_weights[i])
                part[i] = residual if residual > 0 else np.float32(0)


@numba.njit(cache=True, nogil=True)
def _replicate_edges(values: np.ndarray, start: int, count: int) -> None:
    """Pad ``values[start : start + count]`` to both ends of `values` by replicating its edge values."""
    for i in range(start):
        values[i] = values[start]
    for i in range(start + count, len(values)):
        values[i] = values[start + count - 1]


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def normalize_rows(rows: np.ndarray, rms: bool) -> None:
    """Apply `signal.normalize_spectra` in place."""
    for index in range(len(rows)):
        row, total = rows[index], 0.0
        for i in range(len(row)):
            size = np.float64(abs(row[i]))
            total += size * size if rms else size
        factor = np.float32(1 / max(np.sqrt(total / len(row)) if rms else total / len(row), 1e-30))
        for i in range(len(row)):
            row[i] *= factor


@numba.njit(cache=True, nogil=True, fastmath=True)
def smooth_rows(rows: np.ndarray, kernel: np.ndarray) -> None:
    """Apply `signal.smooth_spectra` in place. `kernel` is symmetric, with a radius of at most the number of bins."""
    bins, radius = rows.shape[1], len(kernel) // 2
    padded = np.empty(bins + 2 * radius, np.float32)
    for index in range(len(rows)):
        row, inner = rows[index], padded[radius:]
        for i in range(radius):
            padded[radius - 1 - i], inner[bins + i] = row[i], row[bins - 1 - i]
        for i in range(bins):
            inner[i] = row[i]
        for start in range(0, bins, L1_CACHE_VALUES):
            part, middle = row[start : start + L1_CACHE_VALUES], kernel[radius]
            for i in range(len(part)):
                part[i] *= middle
            for step in range(radius):
                before, after, weight = padded[start + step :], padded[start + 2 * radius - step :], kernel[step]
                for i in range(len(part)):
                    part[i] += weight * (before[i] + after[i])


@numba.njit(cache=True, nogil=True, fastmath=True)
def shift_rows(
    spectra: np.ndarray, rows: np.ndarray, distances: np.ndarray, gains: np.ndarray, out: np.ndarray
) -> None:
    """Write the result of `signal.shift_and_scale` to `out`."""
    bins = spectra.shape[1]
    if not (len(rows) == len(distances) == len(gains) and 0 <= rows.min() <= rows.max() < len(spectra)):
        raise IndexError("rows must be valid indices into spectra, with one distance and one gain each")
    for index in range(len(rows)):
        spectrum, shifted, gain = spectra[rows[index]], out[index], gains[index]
        integer_shift = int(np.floor(distances[index]))
        start, stop = min(bins, max(0, integer_shift + 1)), max(0, min(bins, bins + integer_shift))
        shifted[:start], shifted[stop:] = gain * spectrum[0], gain * spectrum[-1]
        far_weight = np.float32(gain * (distances[index] - integer_shift))
        near_weight = np.float32(gain - far_weight)
        inner, near, far = shifted[start:stop], spectrum[start - integer_shift :], spectrum[start - integer_shift - 1 :]
        for i in range(len(inner)):
            inner[i] = near_weight * near[i] + far_weight * far[i]


@numba.njit(cache=True, nogil=True)
def sum_ranges(rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the sums of ``rows[:, start:stop]`` as float32 (spectra, ranges). NaN and infinity count as 0."""
    sums = np.empty((len(rows), len(starts)), np.float32)
    for index in range(len(rows)):
        for column in range(len(starts)):
            total = 0.0
            for point in range(max(0, starts[column]), min(rows.shape[1], stops[column])):
                total += rows[index, point] if np.isfinite(rows[index, point]) else 0
            sums[index, column] = total
    return sums
