"""Alignment, peak picking and binning of spectra (spectra, points)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection

from monai_ext.data import MassAxis, MassCalibration
from monai_ext.data.planning.spectra_calibration import DEFAULT_MAX_SHIFT
from monai_ext.data.readers.spectra.source import is_profile
from monai_ext.ops.spectra.peaks import find_peaks
from monai_ext.transforms.dictionary import DictionaryTransform
from monai_ext.transforms.spectra.signal import ResampleSpectrum, RowTransform, check_positive

__all__ = ["AlignSpectrum", "AlignSpectrumd", "BinSpectrum", "BinSpectrumd", "PickPeaks", "PickPeaksd"]


class AlignSpectrum(ResampleSpectrum):
    """Recalibrate each spectrum to reference `peaks` with `MassCalibration`, and resample it to `axis`.

    A spectrum that does not match the peaks is only resampled.

    Args:
        axis: a `MassAxis` or its arguments.
        peaks: the reference m/z values.
        width: the full width of the peaks at half maximum, in ppm.
        max_shift: the largest shift in ppm that is searched.
        profile: whether the spectra are profiles rather than peak lists. By default, detected from the m/z values.
    """

    def __init__(
        self,
        axis: MassAxis | Mapping[str, Any],
        peaks: Sequence[float],
        width: float = 200.0,
        max_shift: float = DEFAULT_MAX_SHIFT,
        profile: bool | None = None,
    ) -> None:
        super().__init__(axis, profile)
        self.calibration = MassCalibration(peaks, width, max_shift)

    def resample(self, mz: np.ndarray, rows: np.ndarray) -> np.ndarray:
        profile = is_profile(np.sort(mz)) if self.profile is None else self.profile
        return self.calibration.resample(mz, rows.copy(), self.axis, profile)[0]


class BinSpectrum(ResampleSpectrum):
    """Sum spectra in bins of equal relative width, which preserves the ion count. ``axis.centres`` are their m/z.

    Args:
        low: the m/z of the first bin.
        high: the m/z of the last bin.
        ppm: the bin width in parts per million.
        profile: whether the spectra are profiles rather than peak lists. By default, detected from the m/z values.
    """

    def __init__(self, low: float, high: float, ppm: float, profile: bool | None = None) -> None:
        super().__init__(MassAxis.of_ppm(low, high, ppm), profile)


class PickPeaks(RowTransform):
    """Replace each peak of a profile by its height above its surroundings at its apex, and all other values by 0.

    Args:
        snr: the lowest ratio of that height to the standard deviation of the local noise.
    """

    def __init__(self, snr: float = 6.0) -> None:
        self.snr = check_positive("snr", snr)

    def apply(self, rows: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        picked = np.zeros(rows.shape, np.float32)
        for spectrum, target in zip(rows.detach().cpu().numpy(), picked, strict=True):
            peaks = find_peaks(spectrum, self.snr)
            target[peaks.apexes] = peaks.prominences
        return torch.from_numpy(picked).to(rows.device)


class AlignSpectrumd(DictionaryTransform):
    """Dictionary form of `AlignSpectrum`; ``mz_key`` holds the m/z values."""

    def __init__(
        self,
        keys: KeysCollection,
        axis: MassAxis | Mapping[str, Any],
        peaks: Sequence[float],
        mz_key: str = "mz",
        width: float = 200.0,
        max_shift: float = DEFAULT_MAX_SHIFT,
        profile: bool | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, AlignSpectrum(axis, peaks, width, max_shift, profile), allow_missing_keys, [mz_key])


class BinSpectrumd(DictionaryTransform):
    """Dictionary form of `BinSpectrum`; ``mz_key`` holds the m/z values."""

    def __init__(
        self,
        keys: KeysCollection,
        low: float,
        high: float,
        ppm: float,
        mz_key: str = "mz",
        profile: bool | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, BinSpectrum(low, high, ppm, profile), allow_missing_keys, [mz_key])


class PickPeaksd(DictionaryTransform):
    """Dictionary form of `PickPeaks`."""

    def __init__(self, keys: KeysCollection, snr: float = 6.0, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, PickPeaks(snr), allow_missing_keys)
