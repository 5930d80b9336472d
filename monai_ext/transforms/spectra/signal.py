"""Standard preprocessing of spectra. Each transform takes (spectra, bins); a single spectrum is (1, bins)."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import Transform
from monai.utils import convert_to_dst_type

from monai_ext.data import InputError, MassAxis
from monai_ext.ops.crf.graph import convert_to_plain_tensor
from monai_ext.ops.spectra.signal import normalize_spectra, smooth_spectra, subtract_baseline
from monai_ext.transforms.dictionary import DictionaryTransform

__all__ = [
    "NormalizeSpectrum",
    "NormalizeSpectrumd",
    "RemoveBaseline",
    "RemoveBaselined",
    "ResampleSpectrum",
    "ResampleSpectrumd",
    "SmoothSpectrum",
    "SmoothSpectrumd",
]


def convert_to_rows(spectra: NdarrayOrTensor) -> torch.Tensor:
    """Convert `spectra` to a float32 tensor (spectra, bins) without metadata."""
    if type(spectra) is torch.Tensor and spectra.dtype == torch.float32 and spectra.ndim == 2 and spectra.numel():
        return spectra
    values = convert_to_plain_tensor(spectra).float()
    if values.ndim == 0 or not values.numel():
        raise InputError(f"expected spectra along the last axis, got the shape {tuple(values.shape)}")
    return values.reshape(-1, values.shape[-1])


def restore_format(rows: torch.Tensor, spectra: NdarrayOrTensor) -> NdarrayOrTensor:
    """Give `rows` the leading dimensions, array type and metadata of `spectra`."""
    result = rows.reshape(*spectra.shape[:-1], -1)
    if type(spectra) is np.ndarray:
        return result.numpy()
    return result if type(spectra) is torch.Tensor else convert_to_dst_type(result, spectra, dtype=result.dtype)[0]


def check_positive(name: str, value: Any) -> Any:
    """Return `value`, or raise `InputError` naming the setting `name` if it is not a positive finite number."""
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf):
        raise InputError(f"{name} must be a positive number, got {value!r}")
    return value


class RowTransform(Transform):
    """Base class of transforms that process each spectrum independently and preserve its length."""

    def __call__(self, spectra: NdarrayOrTensor) -> NdarrayOrTensor:
        return restore_format(
            self.apply(convert_to_rows(spectra), isinstance(spectra, np.ndarray)), spectra
        )  # NumPy input was copied

    @abstractmethod
    def apply(self, rows: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        """Transform the tensor `rows` (spectra, bins). With `overwrite`, it may be modified in place."""


class NormalizeSpectrum(RowTransform):
    """Scale each spectrum to a mean of 1 or a root mean square of 1. An all-zero spectrum is unchanged.

    Args:
        method: ``tic`` for the total ion count, which uses absolute values, or ``rms``.
    """

    def __init__(self, method: str = "tic") -> None:
        if str(method).lower() not in ("tic", "rms"):
            raise InputError(f"normalization must be tic or rms, got {method!r}")
        self.method = method.lower()

    def apply(self, rows: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        return normalize_spectra(rows, self.method == "rms", overwrite)


class RemoveBaseline(RowTransform):
    """Subtract the slowly varying baseline with a top-hat filter, and clamp the result at 0.

    Args:
        window: the filter width in bins. It must exceed the width of the widest peak.
    """

    def __init__(self, window: int = 500) -> None:
        self.window = check_positive("baseline_window", window)

    def apply(self, rows: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        return subtract_baseline(rows, min(self.window, rows.shape[1]), overwrite)


class SmoothSpectrum(RowTransform):
    """Apply a Gaussian filter, which preserves the ion count.

    Args:
        sigma: the standard deviation in bins.
    """

    def __init__(self, sigma: float = 1.0) -> None:
        self.sigma = check_positive("smoothing", sigma)

    def apply(self, rows: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        return smooth_spectra(rows, self.sigma, overwrite)


class ResampleSpectrum(Transform):
    """Resample spectra from their m/z values to `axis` with `MassAxis.resample`, which preserves the ion count.

    Args:
        axis: a `MassAxis` or its arguments.
        profile: whether the spectra are profiles rather than peak lists. By default, detected from the m/z values.
    """

    def __init__(self, axis: MassAxis | Mapping[str, Any], profile: bool | None = None) -> None:
        self.axis, self.profile = MassAxis.of(axis), profile

    def __call__(self, spectra: NdarrayOrTensor, mz: NdarrayOrTensor) -> NdarrayOrTensor:  # type: ignore[override]
        rows, masses = convert_to_rows(spectra), convert_to_plain_tensor(mz).cpu().numpy().ravel()
        if not np.isfinite(masses).all():
            raise InputError("m/z values must be finite")
        if len(masses) != rows.shape[1]:
            raise InputError(f"expected {rows.shape[1]} m/z values to match the intensities, got {len(masses)}")
        return restore_format(torch.tensor(self.resample(masses, rows.cpu().numpy())).to(rows.device), spectra)

    def resample(self, mz: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return `rows` (spectra, points) on the axis."""
        return self.axis.resample(mz, rows, self.profile)


class NormalizeSpectrumd(DictionaryTransform):
    """Dictionary form of `NormalizeSpectrum`."""

    def __init__(self, keys: KeysCollection, method: str = "tic", allow_missing_keys: bool = False) -> None:
        super().__init__(keys, NormalizeSpectrum(method), allow_missing_keys)


class RemoveBaselined(DictionaryTransform):
    """Dictionary form of `RemoveBaseline`."""

    def __init__(self, keys: KeysCollection, window: int = 500, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, RemoveBaseline(window), allow_missing_keys)


class SmoothSpectrumd(DictionaryTransform):
    """Dictionary form of `SmoothSpectrum`."""

    def __init__(self, keys: KeysCollection, sigma: float = 1.0, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, SmoothSpectrum(sigma), allow_missing_keys)


class ResampleSpectrumd(DictionaryTransform):
    """Dictionary form of `ResampleSpectrum`; ``mz_key`` holds the m/z values."""

    def __init__(
        self,
        keys: KeysCollection,
        axis: MassAxis | Mapping[str, Any],
        mz_key: str = "mz",
        profile: bool | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, ResampleSpectrum(axis, profile), allow_missing_keys, [mz_key])
