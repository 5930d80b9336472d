"""What a run records about its training spectra, to recalibrate and validate later input."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from monai_ext.data.planning.spectra_calibration import MassCalibration, Numbers, parse_number_text
from monai_ext.data.readers.spectra.source import Source
from monai_ext.utils.errors import InputError

__all__ = ["SpectrumReference"]


class PeakPattern:
    """The peaks of the training spectra, for measuring whether a spectrum resembles them.

    On an evenly spaced axis, a peak's height is measured above the two adjacent valleys, so noise averages to 0 at any
    level or baseline. A shared peak list has no valleys, so the heights are compared with one another instead.

    Args:
        bins: the bin index of each peak.
        heights: each peak's mean height in the training spectra.
        radii: the number of bins on either side that a height includes.
        valleys: the bin indices of all left valleys and then all right valleys, or None for a shared peak list.
        threshold: the lowest similarity that is accepted.
    """

    def __init__(
        self, bins: Numbers, heights: Numbers, radii: Numbers, valleys: Numbers | None = None, threshold: float = 0.0
    ) -> None:
        self.threshold, self._has_valleys = threshold, valleys is not None
        centers = parse_number_text(bins).astype(int)
        centers = centers if valleys is None else np.append(centers, parse_number_text(valleys).astype(int))
        radii = np.resize(parse_number_text(radii).astype(int), len(centers))
        self._starts, self._stops, self._heights = centers - radii, centers + radii + 1, parse_number_text(heights)

    def measure_heights(self, rows: np.ndarray) -> np.ndarray:
        """Return the height of each peak in float32 `rows` (spectra, bins)."""
        from monai_ext.ops.spectra.loops import sum_ranges

        sums = sum_ranges(rows, self._starts, self._stops).astype(float)
        if not self._has_valleys:
            return sums
        apexes, left, right = np.split(sums, 3, axis=1)
        return apexes - (left + right) / 2

    def compute_similarity(self, rows: np.ndarray) -> np.ndarray:
        """Return the cosine similarity of each spectrum to the pattern: about 1 for a match, and 0 for noise."""
        heights = self.measure_heights(rows)
        if self._has_valleys:  # every peak has equal weight, so that a few matrix peaks do not amount to a match
            features, template = (
                np.copysign(np.sqrt(np.abs(heights) / self._heights), heights),
                np.ones(len(self._heights)),
            )
        else:
            features, template = _compute_centered_logarithms(heights), _compute_centered_logarithms(self._heights)
        return features @ template / (np.linalg.norm(features, axis=1) * np.linalg.norm(template) + 1e-300)


def _compute_centered_logarithms(heights: np.ndarray) -> np.ndarray:
    """Return logarithms that do not depend on the scale of `heights`. Those below a tenth of the mean count little."""
    logarithms = np.log1p(np.abs(heights) / (0.1 * np.abs(heights).mean(-1, keepdims=True) + 1e-300))
    return logarithms - logarithms.mean(-1, keepdims=True)


class ExpectedPeaks:
    """The peaks of a model that was trained on peak lists.

    Args:
        bins: the bin index of each peak.
        fractions: each peak's mean fraction of the total ion count.
        radii: the number of bins on either side that belong to the peak.
        is_common: 1 for a peak that every training case has in most spectra of each class, and otherwise 0.
    """

    def __init__(self, bins: Numbers, fractions: Numbers, radii: Numbers, is_common: Numbers) -> None:
        self.bins, self.radii = (parse_number_text(values).astype(int) for values in (bins, radii))
        self.fractions, self.is_common = parse_number_text(fractions), parse_number_text(is_common) > 0

    def detect_peaks(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask (spectra, peaks) of the peaks that have signal in `rows`."""
        from monai_ext.ops.spectra.loops import sum_ranges

        return sum_ranges(rows, self.bins - self.radii, self.bins + self.radii + 1) != 0

    def impute_peaks(self, rows: np.ndarray, missing: np.ndarray) -> None:
        """Give the peaks with the indices `missing` their mean fraction of the total ion count, in place."""
        totals = np.abs(rows).sum(1, keepdims=True) / max(0.05, 1 - self.fractions[missing].sum())
        rows[:, self.bins[missing]] = totals * self.fractions[missing]


class SpectrumReference:
    """The parsed ``reference`` of a training plan. Each part is None if it does not apply or is disabled.

    Args:
        reference: the stored values.
        recalibrate: whether to correct mass shifts.
        reject: whether to check the polarity and the similarity to the training spectra.
        max_shift: overrides the largest shift in ppm that recalibration searches.
    """

    def __init__(
        self,
        reference: Mapping[str, Any] | None = None,
        recalibrate: bool = True,
        reject: bool = True,
        max_shift: float | None = None,
    ) -> None:
        calibration, pattern, expected, polarity = map(
            (reference or {}).get, ("calibration", "pattern", "expected_peaks", "polarity")
        )
        overrides = {} if max_shift is None else {"max_shift": max_shift}
        self.calibration = MassCalibration(**calibration | overrides) if calibration and recalibrate else None
        self.pattern = PeakPattern(**pattern) if pattern and reject else None
        self.expected_peaks = ExpectedPeaks(**expected) if expected else None
        self.polarity = polarity if reject else None

    def check_polarity(self, source: Source) -> None:
        """Raise `InputError` if `source` declares another polarity than the training files."""
        if self.polarity and source.polarity not in (None, self.polarity):
            raise InputError(
                f"{source.path}: was measured in {source.polarity} ion mode, but the training files in "
                f"{self.polarity} mode; if its header is wrong, set reject=false"
            )
