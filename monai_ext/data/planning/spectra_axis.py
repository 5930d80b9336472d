"""The m/z axis that a model's spectra are resampled to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from monai_ext.data.readers.spectra.source import Source, is_profile, iterate_mz
from monai_ext.utils.errors import InputError

__all__ = ["MassAxis"]

MAX_BINS = 2**20
POWERS = (1.0, 0.5, 0.0, -0.5, -1.0)  # linear, time of flight, constant ppm, Orbitrap, FT-ICR
PEAK_TOLERANCE = 200e-6
MAX_UNCOVERED_FRACTION = 0.005
MAX_GAP_FRACTION = 0.02
MAX_NAMED_PEAKS = 10
ISOTOPE_SPACING = 1.00335  # the m/z spacing of isotope peaks


class MassAxis:
    """An m/z axis whose bins are evenly spaced in a power of m/z, or centered on the peaks of a list.

    Args:
        low: the m/z of the first bin's center.
        high: the m/z of the last bin's center.
        bins: the number of bins.
        power: 1 for equal widths, 0.5 for a time-of-flight analyzer, 0 for equal widths in ppm.
        peaks: space-separated m/z values. Each gets a bin that extends up to 200 ppm on either side.
        needed: for spectra that omit zeros, the range that a file's m/z values must span. If None, a file must cover
            all but 0.5% of the bins at either end without a gap, or contain all `peaks`.

    Attributes:
        centres: (bins,) m/z values of the bin centers. `lower` and `upper` are the bin edges.

    Example:
        >>> axis = MassAxis(100, 103, 4)
        >>> axis.resample(np.array([100.9, 101.2, 102.8]), np.array([1, 2, 4]))
        array([0., 3., 0., 4.], dtype=float32)
    """

    def __init__(
        self,
        low: float,
        high: float,
        bins: int,
        power: float = 1.0,
        peaks: str | None = None,
        needed: Sequence[float] | None = None,
    ) -> None:
        if not (isinstance(bins, int) and 2 <= bins <= MAX_BINS and 0 < low < high < np.inf):
            raise InputError(
                f"an m/z axis requires 0 < low < high and 2 to {MAX_BINS:,} bins, got low={low}, high={high}, "
                f"bins={bins!r}"
            )
        self.power, self.peaks = power, peaks
        if peaks:
            self.centres = np.array(peaks.split(), float)
        else:
            warped = np.linspace(warp_mz(low, power), warp_mz(high, power), bins)
            self.centres = (warped ** (1 / power) if power else np.exp(warped)).clip(low, high)
        midpoints = (self.centres[1:] + self.centres[:-1]) / 2
        self.lower = np.append(2 * self.centres[0] - midpoints[0], midpoints)
        self.upper = np.append(midpoints, 2 * self.centres[-1] - midpoints[-1])
        if peaks:
            self.lower = np.maximum(self.lower, self.centres * (1 - PEAK_TOLERANCE))
            self.upper = np.minimum(self.upper, self.centres * (1 + PEAK_TOLERANCE))
        self._cached_weights: tuple | None = None
        self.needed = needed and [float(mz) for mz in needed]

    @classmethod
    def of(cls, axis: "MassAxis | Mapping[str, Any]") -> "MassAxis":
        """Return `axis` if it is a `MassAxis`, or construct one from the result of `to_dict`."""
        return axis if isinstance(axis, MassAxis) else cls(**axis)

    @classmethod
    def of_peaks(cls, mz: np.ndarray) -> "MassAxis":
        """Create an axis with one bin for each of the sorted `mz` values."""
        return cls(mz[0], mz[-1], len(mz), peaks=" ".join(f"{value:.9g}" for value in mz))

    @classmethod
    def of_ppm(cls, low: float, high: float, ppm: float) -> "MassAxis":
        """Create an axis from `low` to `high` whose bins are `ppm` parts per million wide."""
        if not (0 < low < high < np.inf and 0 < ppm < np.inf):
            raise InputError(f"binning requires 0 < low < high and ppm > 0, got low={low}, high={high}, ppm={ppm}")
        return cls(low, high, max(2, round(np.log(high / low) / np.log1p(1e-6 * ppm)) + 1), 0.0)

    def __len__(self) -> int:
        return len(self.centres)

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor arguments as JSON values."""
        bounds = {"low": float(f"{self.centres[0]:.12g}"), "high": float(f"{self.centres[-1]:.12g}"), "bins": len(self)}
        spacing = {"peaks": self.peaks} if self.peaks else {"power": self.power}
        return bounds | spacing | ({"needed": self.needed} if self.needed else {})

    def matches(self, mz: np.ndarray) -> bool:
        """Return whether `mz` equals the bin centers within 2% of a bin width, so that resampling is unnecessary."""
        if len(mz) != len(self):
            return False
        return bool((np.abs(mz - self.centres) <= 0.02 * (self.upper - self.lower) + 1e-8 * self.centres).all())

    def check_covered(self, source: Source, sample: Sequence[np.ndarray], profile: bool) -> None:
        """Raise `InputError` if `source` lacks part of the axis, which would be mistaken for a range without ions.

        `sample`, some of the file's sorted m/z arrays, is checked first, and the other spectra only if necessary.
        """
        if self.peaks and not profile:
            if len(missing := self.find_missing_peaks(source, sample)):
                raise InputError(self.describe_missing_peaks(source.path, missing))
            return
        self._check_range(chain(sample, iterate_mz(source)), source.path)
        if profile and not (self.peaks or self.needed) and all(np.array_equal(mz, sample[0]) for mz in sample[1:]):
            skipped = np.diff(np.searchsorted(self.centres, sample[0]))
            if skipped.max() > max(MAX_GAP_FRACTION * len(self), 10 * np.median(skipped) + 10):
                start, stop = sample[0][skipped.argmax() :][:2]
                raise InputError(
                    f"{source.path}: has no data from m/z {start:.6g} to {stop:.6g}, so it does not cover the axis"
                )

    def _check_range(self, arrays: Iterable[np.ndarray], path: object) -> None:
        margin, low, high = int(MAX_UNCOVERED_FRACTION * len(self)), np.inf, -np.inf
        first, last = self.needed or (self.upper[margin], self.lower[-1 - margin])
        for mz in arrays:
            low, high = min(low, mz[0]), max(high, mz[-1])
            if low <= first and high >= last:
                return
        raise InputError(
            f"{path}: its m/z range, {low:.6g} to {high:.6g}, does not cover the model's, "
            f"{self.centres[0]:.6g} to {self.centres[-1]:.6g}"
        )

    def find_missing_peaks(
        self, source: Source, sample: Sequence[np.ndarray], correct_mz: Callable = np.asarray
    ) -> np.ndarray:
        """Return the indices of the bins that contain none of the m/z values of `source`, after `correct_mz`."""
        missing = np.arange(len(self))
        for mz in map(correct_mz, chain(sample, iterate_mz(source))):
            missing = missing[np.searchsorted(mz, self.upper[missing]) == np.searchsorted(mz, self.lower[missing])]
            if not len(missing) or self.matches(mz):
                return missing[:0]
        return missing

    def describe_missing_peaks(self, path: object, bins: np.ndarray) -> str:
        """Return the error message for a file that lacks the peaks at `bins`."""
        examples = ", ".join(f"{mz:.7g}" for mz in self.centres[bins[:MAX_NAMED_PEAKS]])
        return (
            f"{path}: is missing {len(bins)} of the model's {len(self)} peaks, such as m/z {examples}; "
            "select the same peaks in all files"
        )

    def resample(self, mz: np.ndarray, intensities: np.ndarray, profile: bool | None = None) -> np.ndarray:
        """Resample `intensities` (..., points) to float32 (..., bins), preserving the sum within the axis range.

        If `profile` is true, each point is distributed over the m/z interval that it represents; otherwise it is
        assigned to one bin. By default, the mode is detected from `mz`.
        """
        if intensities.shape[-1] != len(mz):
            raise InputError(f"expected {intensities.shape[-1]} m/z values to match the intensities, got {len(mz)}")
        if self.matches(mz):
            return np.asarray(intensities, np.float32)
        from monai_ext.ops.spectra.loops import apply_resampling_weights

        result = np.zeros((*intensities.shape[:-1], len(self)), np.float32)
        if len(mz):
            rows = np.require(intensities, np.float32, ["C", "W"]).reshape(-1, len(mz))
            points, bins, weights = self._get_weights(mz, profile)
            apply_resampling_weights(rows, points, bins, weights, result.reshape(-1, len(self)))
        return result

    def _get_weights(self, mz: np.ndarray, profile: bool | None) -> tuple[np.ndarray, ...]:
        """Return `compute_resampling_weights` for `mz`, cached because consecutive spectra often share m/z values."""
        from monai_ext.ops.spectra.loops import compute_resampling_weights

        if (cached := self._cached_weights) and cached[1] == profile and np.array_equal(cached[0], mz):
            return cached[2]
        mz = np.array(mz, float)
        order = np.argsort(mz, kind="stable") if (mz[1:] < mz[:-1]).any() else None
        sorted_mz = mz if order is None else mz[order]
        points, *rest = compute_resampling_weights(
            sorted_mz, self.lower, self.upper, is_profile(sorted_mz) if profile is None else profile
        )
        weights = points if order is None else order[points].astype(points.dtype), *rest
        self._cached_weights = mz, profile, weights
        return weights


def warp_mz(mz: Any, power: float) -> Any:
    """Transform `mz` to the scale on which an axis with this `power` is evenly spaced."""
    return np.float_power(mz, power) if power else np.log(mz)
