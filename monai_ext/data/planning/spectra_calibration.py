"""Recalibrate spectra to a list of reference peaks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from monai_ext.data.planning.spectra_axis import MassAxis
from monai_ext.utils.errors import InputError

__all__ = ["MassCalibration"]

PPM = 1e-6
DEFAULT_MAX_SHIFT, MAX_SHIFT_LIMIT = 1000.0, 20_000.0
MIN_MATCH_SCORE = 4.0  # the best of all shifts scores about 3 on noise
MAX_EXTRAPOLATION, TERM_COUNT = 1.1, 4

Numbers = str | Sequence[float] | np.ndarray


def format_numbers(values: np.ndarray, digits: int = 4) -> str:
    """Return `values` as one string, which MONAI's config parser handles much faster than a list."""
    return " ".join(f"{value:.{digits}g}" for value in values.tolist())


def parse_number_text(values: Numbers) -> np.ndarray:
    """Return the result of `format_numbers`, or a sequence of numbers, as an array."""
    return np.array(values.split() if isinstance(values, str) else values, float, ndmin=1)


class MassCalibration:
    """Estimate and correct each spectrum's mass shift, which in ppm is a cubic polynomial of log m/z.

    Args:
        peaks: the reference m/z values, as numbers or one space-separated string. They should be spread over the mass
            range, and each should be the highest peak within `max_shift`. A match requires three or more.
        widths: the full width at half maximum in ppm, for all peaks or for each.
        max_shift: the largest shift in ppm that is searched.
    """

    def __init__(self, peaks: Numbers, widths: Numbers | float = 200.0, max_shift: float = DEFAULT_MAX_SHIFT) -> None:
        self.peaks, self.widths = parse_number_text(peaks), parse_number_text(widths)  # type: ignore[arg-type]
        values = np.append(self.peaks, self.widths)
        if len(set(self.peaks)) < 3 or len(self.widths) not in (1, len(self.peaks)) or not (values > 0).all():
            raise InputError("recalibration requires 3 or more positive peaks, with one positive width or one for each")
        if not (isinstance(max_shift, int | float) and 0 < max_shift <= MAX_SHIFT_LIMIT):
            raise InputError(f"max_shift must be above 0 and at most {MAX_SHIFT_LIMIT:.0f} ppm, got {max_shift!r}")
        self.max_shift = max_shift
        self._log_range = np.log([self.peaks.min(), self.peaks.max()])
        self._peak_table = np.column_stack(np.broadcast_arrays(self.peaks, PPM * self.widths))
        self._peak_basis = self._compute_basis(self.peaks)

    def to_dict(self) -> dict[str, Any]:
        """Return the constructor arguments as JSON values."""
        peaks, widths = format_numbers(self.peaks, 9), format_numbers(self.widths)
        return {"peaks": peaks, "widths": widths, "max_shift": self.max_shift}

    def estimate(self, mz: np.ndarray, rows: np.ndarray, profile: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients (spectra, 4) of `rows` (spectra, points), and the score of each match.

        The first coefficient is the mean relative shift. All are NaN if no shift matches the reference peaks.
        """
        from monai_ext.ops.spectra.calibration import estimate_shifts

        mz = np.require(mz, float, ["C", "W"])
        if (mz[1:] < mz[:-1]).any():
            mz, rows = np.sort(mz), rows[:, np.argsort(mz, kind="stable")]
        rows = np.require(rows, np.float32, ["C", "W"])
        coefficients, scores = estimate_shifts(
            mz, rows, self._peak_table, self._peak_basis, PPM * self.max_shift, profile
        )
        coefficients[~(scores >= MIN_MATCH_SCORE)] = np.nan
        return coefficients, scores

    def correct_mz(self, mz: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return `mz` without the shift that one spectrum's `coefficients` describe."""
        return mz / (1 + coefficients @ self._compute_basis(mz))

    def warp(self, rows: np.ndarray, axis: MassAxis, coefficients: np.ndarray) -> np.ndarray:
        """Remove the shifts from float32 `rows` (spectra, bins) on the evenly spaced `axis`, in place."""
        from monai_ext.ops.spectra.calibration import WARP_BLOCK, warp_rows

        bins = (np.arange(0, len(axis), WARP_BLOCK) + WARP_BLOCK // 2).clip(max=len(axis) - 1)
        bins_per_shift = axis.centres[bins] / (axis.upper[bins] - axis.lower[bins])
        warp_rows(rows, coefficients @ (self._compute_basis(axis.centres[bins]) * bins_per_shift))
        return rows

    def resample(
        self, mz: np.ndarray, rows: np.ndarray, axis: MassAxis, profile: bool, default: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `rows` (spectra, points) recalibrated and resampled to `axis`, and the coefficients of each.

        A spectrum without a match gets the `default` coefficients. `rows` may be overwritten.
        """
        coefficients = self.estimate(mz, rows, profile)[0]
        coefficients = np.where(np.isnan(coefficients), default, coefficients)
        if profile and not axis.peaks:
            return self.warp(axis.resample(mz, rows, True), axis, coefficients), coefficients
        pairs = zip(rows, coefficients, strict=True)
        return np.stack([axis.resample(self.correct_mz(mz, shift), row, profile) for row, shift in pairs]), coefficients

    def _compute_basis(self, mz: np.ndarray) -> np.ndarray:
        low, high = self._log_range
        u = (2 * np.log(np.maximum(mz, 1e-9, dtype=float)) - low - high) / (high - low)
        u = u.clip(-MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
        return np.stack([np.ones(len(u)), u, u * u - 1 / 3, u * (u * u - 0.6)])  # Legendre polynomials
