"""Numba kernels that estimate and correct the mass shift of each spectrum.

A shift is relative, and is a cubic polynomial of u, the logarithm of m/z scaled to [-1, 1] over the reference peaks. A
grid search over offset, slope and curvature decides which peaks correspond, so that an isotope is not mistaken for its
neighbor. A robust fit to the matched apexes then refines all coefficients.
"""

import numba
import numpy as np

RADIUS = 20  # the grid's cells on either side of a shift of 0
CELLS = 2 * RADIUS + 1
GROUPS = 16  # the peaks are summed in groups of similar m/z before the grid search
PENALTY = 0.03  # per cell of slope or curvature, in units of the score; breaks ties in favor of a pure offset
MIN_LINEAR_FRACTION = 0.85  # of the groups' best scores; if a line achieves less, curves are searched too
RIDGE = 1.0  # the weight, in peaks, that shrinks the refinement of all terms but the offset
WARP_BLOCK = 64  # bins that share one displacement


@numba.njit(cache=True, nogil=True, error_model="numpy")
def estimate_shifts(
    mz: np.ndarray, rows: np.ndarray, peaks: np.ndarray, basis: np.ndarray, max_shift: float, is_profile: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients (spectra, terms) and the score of the match, whose std is 1 for a random shift.

    Args:
        mz: (points,) sorted m/z values.
        rows: (spectra, points) intensities.
        peaks: (peaks, 2) the m/z and relative width of each reference peak.
        basis: (terms, peaks) the polynomials of degree 0, 1 (u itself), 2 and so on at each peak.
        max_shift: the largest relative shift.
        is_profile: whether the signal is continuous between the points.
    """
    count, step = len(peaks), max_shift / RADIUS
    edges, fractions = _locate_cells(mz, peaks, step, is_profile)
    groups, group_basis, sizes = np.empty(count, np.int64), np.zeros((3, GROUPS)), np.zeros(GROUPS)
    for peak in range(count):
        group = groups[peak] = min(GROUPS - 1, int((basis[1, peak] + 1) / 2 * GROUPS))
        sizes[group] += 1
        for term in range(3):
            group_basis[term, group] += (basis[term, peak] - group_basis[term, group]) / sizes[group]
    coefficients, scores = np.zeros((len(rows), len(basis))), np.zeros(len(rows))
    table = np.empty((count, CELLS), np.float32)
    for index in range(len(rows)):
        sums, row = np.zeros((GROUPS, CELLS + 4 * RADIUS), np.float32), rows[index]
        _standardize_windows(row, edges, fractions, table)
        for peak in range(count):
            target = sums[groups[peak], 2 * RADIUS :]
            for cell in range(CELLS):
                target[cell] += table[peak, cell]
        total, offset, slope, curvature = _search_grid(sums, group_basis, PENALTY * np.sqrt(count))
        scores[index] = total / np.sqrt(count)
        coefficients[index, 0], coefficients[index, 1] = offset * step, slope * step
        coefficients[index, 2] = curvature * step
        for _ in range(3):  # a large correction brings further peaks within reach
            if _refine_coefficients(mz, row, peaks, basis, edges, table, step, is_profile, coefficients[index]) < step:
                break
    return coefficients, scores


@numba.njit(cache=True, nogil=True, fastmath=True)
def _search_grid(sums: np.ndarray, basis: np.ndarray, penalty: float) -> tuple[float, int, int, int]:
    """Return the highest total of the groups' padded `sums` along a curve, and its offset, slope and curvature."""
    totals, bound = np.empty(CELLS, np.float32), 0.0
    for group in range(GROUPS):
        highest = np.float32(0)
        for cell in range(2 * RADIUS, 2 * RADIUS + CELLS):
            highest = max(highest, sums[group, cell])
        bound += float(highest)
    best, best_offset, best_slope, best_curvature = 0.0, 0, 0, 0
    for curvature in (0, -3, 3, -6, 6, -9, 9, -12, 12, -15, 15, -18, 18):
        for slope in range(-RADIUS, RADIUS + 1, 2 if curvature else 1):
            for cell in range(CELLS):
                totals[cell] = -penalty * (abs(slope) + abs(curvature))
            for group in range(GROUPS):
                shifted = sums[group, int(2 * RADIUS + 0.5 + slope * basis[1, group] + curvature * basis[2, group]) :]
                for cell in range(CELLS):
                    totals[cell] += shifted[cell]
            for cell in range(CELLS):
                if totals[cell] > best:
                    best, best_offset, best_slope, best_curvature = totals[cell], cell - RADIUS, slope, curvature
        if not curvature and best > MIN_LINEAR_FRACTION * bound:
            break
    return best, best_offset, best_slope, best_curvature


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _locate_cells(mz: np.ndarray, peaks: np.ndarray, step: float, is_profile: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the first point of each cell around each peak, and an empty cell's interpolation weight, or -1."""
    edges, fractions = np.empty((len(peaks), CELLS + 1), np.int64), np.empty((len(peaks), CELLS + 1), np.float32)
    for peak in range(len(peaks)):
        center = peaks[peak, 0]
        point = np.searchsorted(mz, center * (1 - (RADIUS + 1) * step))
        for cell in range(CELLS + 1):
            while point < len(mz) and mz[point] < center * (1 + (cell - RADIUS - 0.5) * step):
                point += 1
            edges[peak, cell], fractions[peak, cell] = point, -1
            gap = mz[point] - mz[point - 1] if 0 < point < len(mz) else np.inf
            if is_profile and gap < 1.5 * center * peaks[peak, 1]:  # a wider gap stands for omitted zeros
                fractions[peak, cell] = (center * (1 + (cell - RADIUS) * step) - mz[point - 1]) / gap
    return edges, fractions


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _standardize_windows(row: np.ndarray, edges: np.ndarray, fractions: np.ndarray, table: np.ndarray) -> None:
    """Write the smoothed maxima of each peak's cells to `table` as z-scores, which gives all peaks equal weight."""
    values = np.empty(CELLS + 2, np.float32)
    for peak in range(len(table)):
        for cell in range(CELLS):
            start, stop, value = edges[peak, cell], edges[peak, cell + 1], np.float32(0)
            if start < stop:
                value = row[start]
                for point in range(start + 1, stop):
                    value = max(value, row[point])
            elif fractions[peak, cell] >= 0:
                value = row[start - 1] + fractions[peak, cell] * (row[start] - row[start - 1])
            values[cell + 1] = value
        values[0], values[-1] = values[1], values[-2]
        window, total, squares = table[peak], 0.0, 0.0
        for cell in range(CELLS):
            window[cell] = values[cell] + values[cell + 1] + values[cell + 1] + values[cell + 2]
            total += window[cell]
        mean = total / CELLS
        for cell in range(CELLS):
            squares += (window[cell] - mean) ** 2
        scale = np.sqrt(CELLS / squares) if squares > 1e-10 * mean * mean else 0.0
        for cell in range(CELLS):
            window[cell] = (window[cell] - mean) * scale


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _refine_coefficients(
    mz: np.ndarray,
    row: np.ndarray,
    peaks: np.ndarray,
    basis: np.ndarray,
    edges: np.ndarray,
    table: np.ndarray,
    step: float,
    is_profile: bool,
    coefficients: np.ndarray,
) -> float:
    """Fit `coefficients` in place to the apexes near their predicted positions, and return the total change."""
    count = len(peaks)
    residuals, weights, reaches = np.zeros(count), np.zeros(count), np.empty(count)
    for peak in range(count):
        center, width, shift = peaks[peak, 0], peaks[peak, 1], 0.0
        for term in range(len(basis)):
            shift += coefficients[term] * basis[term, peak]
        reach = reaches[peak] = max(1.5 * step, 0.6 * width)
        first, last = round((shift - reach) / step) + RADIUS, round((shift + reach) / step) + RADIUS
        first, last = max(0, min(CELLS, first)), max(0, min(CELLS, last + 1))
        apex = _find_apex(mz, row, edges[peak, first], edges[peak, last], center * width if is_profile else 0.0)
        if apex > 0:
            residuals[peak] = apex / center - 1 - shift
            for cell in range(first, last):
                weights[peak] = max(weights[peak], min(table[peak, cell], 2.0) / 2)
    typical_reach = reaches.mean()
    for peak in range(count):  # a narrow peak is located more precisely
        weights[peak] *= min(4.0, (typical_reach / reaches[peak]) ** 2)
    change = np.zeros(len(basis))
    for scale in (1.0, 0.5, 0.25):  # of a Cauchy loss
        for _ in range(3):  # coordinate descent, which converges quickly because the basis is nearly orthogonal
            for term in range(len(basis)):
                ridge = RIDGE * term + 1e-9
                gradient, curvature = -ridge * change[term], ridge
                for peak in range(count):
                    weight = weights[peak] * basis[term, peak] / (1 + (residuals[peak] / (scale * reaches[peak])) ** 2)
                    gradient += weight * residuals[peak]
                    curvature += weight * basis[term, peak]
                change[term] += gradient / curvature
                coefficients[term] += gradient / curvature
                for peak in range(count):
                    residuals[peak] -= gradient / curvature * basis[term, peak]
    return np.abs(change).sum()


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _find_apex(mz: np.ndarray, row: np.ndarray, start: int, stop: int, width: float) -> float:
    """Return the m/z of the highest peak in ``row[start:stop]``, or 0. A `width` selects its top's centroid."""
    if start >= stop:
        return 0.0
    top = start
    for point in range(start, stop):
        top = point if row[point] > row[top] else top
    if not width:
        return mz[top] if row[top] > 0 else 0.0
    if (top > 0 and row[top - 1] > row[top]) or (top < len(mz) - 1 and row[top + 1] > row[top]):
        return 0.0
    first, last, floor = top, top, row[top]
    while first > 0 and mz[top] - mz[first - 1] < width:
        first -= 1
        floor = min(floor, row[first])
    while last < len(mz) - 1 and mz[last + 1] - mz[top] < width:
        last += 1
        floor = min(floor, row[last])
    total = moment = 0.0
    for point in range(first, last + 1):
        height = max(0.0, row[point] - 0.5 * (row[top] + floor))
        total, moment = total + height, moment + height * mz[point]
    return moment / total if total > 0 else mz[top]


@numba.njit(cache=True, nogil=True, fastmath=True)
def warp_rows(rows: np.ndarray, displacements: np.ndarray) -> None:
    """Replace each bin of `rows` by the value `displacements` (spectra, blocks of `WARP_BLOCK`) bins above it."""
    bins = rows.shape[1]
    source = np.empty(bins, np.float32)
    for index in range(len(rows)):
        row = rows[index]
        for i in range(bins):
            source[i] = row[i]
        for block in range(displacements.shape[1]):
            offset = int(np.floor(displacements[index, block]))
            weight, start = np.float32(displacements[index, block] - offset), block * WARP_BLOCK
            target, start = row[start : start + WARP_BLOCK], start + offset
            if start >= 0 and start + WARP_BLOCK < bins:
                near, far = source[start:], source[start + 1 :]
                for i in range(len(target)):
                    target[i] = near[i] + weight * (far[i] - near[i])
            else:
                for i in range(len(target)):
                    low, high = source[max(0, min(bins - 1, start + i))], source[max(0, min(bins - 1, start + i + 1))]
                    target[i] = low + weight * (high - low)
