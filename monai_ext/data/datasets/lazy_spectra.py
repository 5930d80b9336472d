"""The spectra of one file, which are read, recalibrated and resampled to an m/z axis on demand."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Self

import numpy as np
import torch

from monai_ext.data.planning.spectra_axis import MassAxis
from monai_ext.data.planning.spectra_calibration import PPM, TERM_COUNT
from monai_ext.data.planning.spectra_reference import SpectrumReference
from monai_ext.data.readers.spectra.source import SAMPLED_SPECTRA, Source, is_profile, sample_indices, sample_mz
from monai_ext.utils.errors import InputError

__all__ = ["LazySpectra"]

logger = logging.getLogger(__name__)

CHUNK_VALUES = 2**20  # small enough to stay in the CPU cache between processing steps
MAX_MISSING_FRACTION = 0.5
MIN_SPECTRA_FOR_ABSENCE = 8

Rows = slice | Sequence[int] | np.ndarray


class LazySpectra:
    """A lazy substitute for a file's tensor (spectra, 1, bins), which may not fit in memory.

    Args:
        source: an open file. Raises `InputError` if it does not cover `axis`.
        axis: the m/z axis to resample to.
        transform: applied to each chunk of shape (spectra, bins).
        indices: the indices of the file's spectra to include. Defaults to all.
        reference: what the spectra are recalibrated to and compared with.

    Attributes:
        profile: whether the file contains profile spectra rather than peak lists.
        is_empty: a mask of the spectra, among those read so far, that have no signal on the axis.
        is_rejected: likewise, those that have signal but do not resemble the reference.
        shifts: likewise, the mean mass shift in ppm that recalibration removed.
        missing_peaks: the indices of the reference's expected peaks that the file lacks. They are imputed.
    """

    def __init__(
        self,
        source: Source,
        axis: MassAxis,
        transform: Callable | None = None,
        indices: np.ndarray | None = None,
        reference: SpectrumReference | None = None,
    ) -> None:
        self.source, self.axis, self.transform = source, axis, transform
        self.reference = reference or SpectrumReference()
        self.reference.check_polarity(source)
        self.device = torch.device("cpu")
        arrays = sample_mz(source)
        self.profile = is_profile(max(arrays, key=len), source.says_centroid)
        self._shared_mz = source.spectrum(0)[0] if source.is_continuous else None
        self._is_on_axis = self._shared_mz is not None and axis.matches(self._shared_mz)
        self._has_warned = False
        self._file_shift, self.missing_peaks = np.zeros(TERM_COUNT), np.empty(0, int)
        if self.reference.calibration and not (axis.peaks and self._is_on_axis):
            self._file_shift = self._estimate_file_shift()
        self._check_coverage(arrays)
        self._set_indices(np.arange(len(source)) if indices is None else np.asarray(indices))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: None) -> Self:
        """Support ``spectra[None]``, which evaluators use to add a batch dimension."""
        if index is not None:
            raise TypeError(f"LazySpectra supports only the index None, got {index!r}; call read(rows)")
        return self

    def to(self, device: torch.device | str) -> Self:
        """Set the `device` on which `read` returns tensors."""
        self.device = torch.device(device)
        return self

    def select(self, rows: Rows) -> Self:
        """Return the spectra at `rows`, without reading them."""
        selected = copy(self)
        selected._set_indices(self.indices[rows])
        return selected

    @property
    def coordinates(self) -> np.ndarray:
        """The x, y and z of each spectrum, (spectra, 3)."""
        return self.source.coordinates[self.indices]

    def chunks(self, values: int = CHUNK_VALUES) -> list[slice]:
        """Return consecutive slices of the spectra, each containing about `values` intensity values."""
        points = max(len(self.axis), 0 if self._shared_mz is None else len(self._shared_mz))
        size = max(1, values // points)
        return [slice(start, start + size) for start in range(0, len(self), size)]

    def read(self, rows: Rows = slice(None)) -> torch.Tensor:
        """Return the spectra at `rows`, resampled and transformed, as (rows, 1, bins)."""
        spectra = torch.from_numpy(self.resampled(rows)).to(self.device)
        return (self.transform(spectra) if self.transform else spectra)[:, None]

    def resampled(self, rows: Rows) -> np.ndarray:
        """Return the spectra at `rows`, recalibrated and resampled but not transformed, as (rows, bins)."""
        values, self.shifts[rows] = self._resample_spectra(self.indices[rows])
        sums = np.einsum("ij->i", values)
        self.is_empty[rows] = [total == 0 and not row.any() for total, row in zip(sums.tolist(), values, strict=True)]
        if self.reference.expected_peaks and len(self.missing_peaks):
            self.reference.expected_peaks.impute_peaks(values, self.missing_peaks)
        if pattern := self.reference.pattern:
            self.is_rejected[rows] = (pattern.compute_similarity(values) < pattern.threshold) & ~self.is_empty[rows]
        return values

    def correct_mz(self, mz: np.ndarray, shift: float | None = None) -> np.ndarray:
        """Return `mz` without the file's mass shift. A spectrum's `shift` in ppm replaces the file's mean shift."""
        coefficients = self._file_shift if shift is None else np.append(PPM * shift, self._file_shift[1:])
        return self.reference.calibration.correct_mz(mz, coefficients) if self.reference.calibration else mz

    def _set_indices(self, indices: np.ndarray) -> None:
        self.indices, self.shifts = indices, np.zeros(len(indices))
        self.is_empty, self.is_rejected = np.zeros((2, len(indices)), bool)

    def _read_blocks(self, indices: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the spectra at the file's `indices` as pairs of m/z and finite intensities (spectra, points)."""
        if self._shared_mz is None:
            blocks = [(mz, values.astype(np.float32)[None]) for mz, values in map(self.source.spectrum, indices)]
        else:
            blocks = [(self._shared_mz, self.source.intensities(indices))]
        for _, values in blocks:
            self.source.check_intact(values)
            if not np.isfinite(np.einsum("ij->i", values)).all():  # the fastest reduction that detects NaN
                if not self._has_warned:
                    message = "%s: has NaN or infinite intensities. NaN counts as 0; infinity voids its spectrum."
                    logger.warning(message, self.source.path)
                self._has_warned = True
                values[np.isnan(values) | np.isinf(values).any(1, keepdims=True)] = 0
        return blocks

    def _resample_spectra(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the spectra at the file's `indices` on the axis, and the shift of each in ppm."""
        calibration, blocks = self.reference.calibration, self._read_blocks(indices)
        if calibration is None or (self._shared_mz is not None and not self.profile):  # a shared list has one shift
            shifts = np.full(len(indices), self._file_shift[0])
            parts = [
                values
                if self._is_on_axis and not shifts.any()
                else self.axis.resample(self.correct_mz(mz), values, self.profile)
                for mz, values in blocks
            ]
        else:
            results = [calibration.resample(*block, self.axis, self.profile, self._file_shift) for block in blocks]
            parts, shifts = [values for values, _ in results], np.concatenate([shift[:, 0] for _, shift in results])
        return parts[0] if len(parts) == 1 else np.concatenate(parts), shifts / PPM

    def _estimate_file_shift(self) -> np.ndarray:
        """Return the typical coefficients of the file, which also serve the spectra that are too weak to match."""
        assert self.reference.calibration
        estimate = partial(self.reference.calibration.estimate, profile=self.profile)
        blocks = self._read_blocks(sample_indices(len(self.source), SAMPLED_SPECTRA))
        if self._shared_mz is not None:
            blocks = [(mz, values.mean(0, keepdims=True)) for mz, values in blocks]
        coefficients = np.concatenate([estimate(*block)[0] for block in blocks])
        is_matched = ~np.isnan(coefficients[:, 0])
        return np.median(coefficients[is_matched], 0) if is_matched.any() else np.zeros(TERM_COUNT)

    def _check_coverage(self, arrays: list[np.ndarray]) -> None:
        """Raise `InputError` if the file lacks part of the axis, unless the missing peaks can be imputed."""
        expected = None if self.profile else self.reference.expected_peaks
        if expected and self.axis.peaks:
            self.missing_peaks = self.axis.find_missing_peaks(self.source, arrays, self.correct_mz)
            if len(self.missing_peaks) > MAX_MISSING_FRACTION * len(self.axis):
                raise InputError(self.axis.describe_missing_peaks(self.source.path, self.missing_peaks))
        else:
            self.axis.check_covered(self.source, arrays, self.profile)
        if expected and len(self.source) >= MIN_SPECTRA_FOR_ABSENCE:
            values = self._resample_spectra(sample_indices(len(self.source), SAMPLED_SPECTRA))[0]
            is_absent = expected.is_common & ~expected.detect_peaks(values).any(0)
            # A file that lacks most peaks is foreign, and imputation would disguise that.
            if is_absent.sum() <= MAX_MISSING_FRACTION * expected.is_common.sum() and is_absent.any():
                self.missing_peaks = np.union1d(self.missing_peaks, self._confirm_absence(np.flatnonzero(is_absent)))

    def _confirm_absence(self, peaks: np.ndarray) -> np.ndarray:
        """Return those of the expected `peaks` that no spectrum has. A sample may miss a small piece of tissue."""
        assert self.reference.expected_peaks
        self._set_indices(np.arange(len(self.source)))
        for chunk in self.chunks():
            if len(peaks):
                values = self._resample_spectra(self.indices[chunk])[0]
                peaks = peaks[~self.reference.expected_peaks.detect_peaks(values)[:, peaks].any(0)]
        return peaks
