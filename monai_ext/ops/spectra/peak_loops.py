"""The Numba kernel of `peaks`. It equals SciPy's ``find_peaks`` and ``peak_widths``, twice as fast.

Most maxima are noise. The minima of coarse blocks bound their prominence, which rejects them without a search.
"""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def measure_peaks(values: np.ndarray, min_prominences: np.ndarray, radius: int) -> tuple[np.ndarray, ...]:
    """Return the fields of `Peaks` for the maxima whose prominence within `radius` bins reaches `min_prominences`."""
    apexes, results = np.empty(len(values) // 2, np.int64), np.empty((3, len(values) // 2))
    minima = np.array([values[start : start + radius].min() for start in range(0, len(values), radius)])
    count = 0
    for block in range(len(minima)):
        lowest_base = max(minima[max(block - 1, 0) : block + 1].min(), minima[block : block + 2].min())
        for apex in range(block * radius, min((block + 1) * radius, len(values))):
            height, min_prominence = values[apex], min_prominences[apex]
            if not (height - lowest_base >= min_prominence and _is_apex(values, apex)):
                continue
            left_base = _find_base(values, apex, max(apex - radius, 0) - 1, -1)
            prominence = height - max(left_base, _find_base(values, apex, min(apex + radius + 1, len(values)), 1))
            if prominence >= min_prominence:
                level = height - prominence / 2
                left, right = _find_crossing(values, apex, level, -1), _find_crossing(values, apex, level, 1)
                apexes[count], results[0, count], results[1, count] = apex, (left + right) / 2, right - left
                results[2, count] = prominence
                count += 1
    return apexes[:count], results[0, :count], results[1, :count], results[2, :count]


@numba.njit(cache=True)
def _is_apex(values: np.ndarray, index: int) -> bool:
    """Return whether `index` is a local maximum, or the middle of a plateau that is one."""
    before, after, height = index - 1, index + 1, values[index]
    while before >= 0 and after < len(values) and values[before] == height == values[after]:
        before, after = before - 1, after + 1
    if after < len(values) and values[after] == height:  # a plateau of even length
        after += 1
    return before >= 0 and after < len(values) and values[before] < height > values[after]


@numba.njit(cache=True)
def _find_base(values: np.ndarray, apex: int, stop: int, step: int) -> float:
    """Return the minimum between `apex` and the first higher value, or `stop`, in the direction `step`."""
    minimum, index = values[apex], apex + step
    while index != stop and values[index] <= values[apex]:
        minimum, index = min(minimum, values[index]), index + step
    return minimum


@numba.njit(cache=True)
def _find_crossing(values: np.ndarray, apex: int, level: float, step: int) -> float:
    """Return the interpolated position at which `values` first fall to `level`, which must exceed that side's base."""
    index = apex + step
    while values[index] > level:
        index += step
    return index - step * (level - values[index]) / (values[index - step] - values[index])
