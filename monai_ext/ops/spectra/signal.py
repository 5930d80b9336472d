"""Baseline removal, normalization, smoothing and shifting along the last axis.

With ``overwrite``, a function may modify its input in place.
"""

import math
from functools import cache

import numpy as np
import torch
from torch.nn import functional

BLOCKS_PER_WINDOW = 17


def subtract_baseline(spectra: torch.Tensor, window: int, overwrite: bool = False) -> torch.Tensor:
    """Subtract the baseline from `spectra` (N, bins), and clamp the result at 0.

    The baseline is the smoothed morphological opening of the means of short blocks. Averaging prevents noise from
    biasing it low, and makes the cost independent of `window`, a width in bins that exceeds every peak's.
    """
    bins = spectra.shape[-1]
    size = max(1, min(round(window / BLOCKS_PER_WINDOW), bins))
    radius = max(1, round(window / size) // 2)
    if (result := _get_numba_buffer(spectra, overwrite)) is not None:
        from monai_ext.ops.spectra.loops import subtract_baseline_rows

        subtract_baseline_rows(result.numpy(), size, radius, _compute_interpolation_weights(size))
        return result

    def pad_edges(values: torch.Tensor, before: int, after: int) -> torch.Tensor:
        return functional.pad(values[None], (before, after), "replicate")[0]

    means = spectra[:, : bins - bins % size].unflatten(1, (-1, size)).mean(-1)
    # Erosion and dilation share one padding, so that a falling baseline is tracked up to the first bin.
    eroded = -functional.max_pool1d(-pad_edges(means, 2 * radius, 2 * radius), 2 * radius + 1, 1)
    opened, half = functional.max_pool1d(eroded, 2 * radius + 1, 1), radius // 2
    level = torch.minimum(functional.avg_pool1d(pad_edges(opened, half, half), 2 * half + 1, 1), means)
    weights = torch.from_numpy(_compute_interpolation_weights(size)).to(spectra)
    baseline = pad_edges(level, 1, 2).unfold(1, 3, 1) @ weights
    return (spectra - baseline.flatten(1)[:, :bins]).clamp(min=0)


@cache
def _compute_interpolation_weights(size: int) -> np.ndarray:
    """Return (3, size) weights of the previous, current and next block for linear interpolation between centers."""
    offset = (np.arange(size, dtype=np.float32) + 0.5) / size - 0.5
    return np.stack([(-offset).clip(0), 1 - np.abs(offset), offset.clip(0)])


def normalize_spectra(spectra: torch.Tensor, rms: bool = False, overwrite: bool = False) -> torch.Tensor:
    """Divide each of `spectra` (N, bins) by its mean absolute value or, with `rms`, by its root mean square."""
    if (result := _get_numba_buffer(spectra, overwrite)) is not None:
        from monai_ext.ops.spectra.loops import normalize_rows

        normalize_rows(result.numpy(), rms)
        return result
    result = spectra / spectra.abs().mean(1, keepdim=True).clamp(min=1e-30)
    return result / result.square().mean(1, keepdim=True).clamp(min=1).sqrt() if rms else result


def _supports_numba(spectra: torch.Tensor) -> bool:
    return spectra.is_cpu and not spectra.requires_grad and spectra.dtype == torch.float32


def _get_numba_buffer(spectra: torch.Tensor, overwrite: bool) -> torch.Tensor | None:
    """Return a tensor that a Numba kernel may modify in place, or None if `spectra` requires the torch path."""
    if not _supports_numba(spectra):
        return None
    return spectra.contiguous() if overwrite else torch.from_numpy(spectra.numpy().copy())


def smooth_spectra(spectra: torch.Tensor, sigma: float, overwrite: bool = False) -> torch.Tensor:
    """Apply a Gaussian filter of `sigma` bins to `spectra` (N, bins). Mirror padding preserves each spectrum's sum."""
    bins = spectra.shape[-1]
    radius = min(math.ceil(4 * sigma), bins)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    kernel = (kernel / kernel.sum()).astype(np.float32)
    if (result := _get_numba_buffer(spectra, overwrite)) is not None:
        from monai_ext.ops.spectra.loops import smooth_rows

        smooth_rows(result.numpy(), kernel)
        return result
    mirrored = torch.cat([spectra[:, :radius].flip(1), spectra, spectra[:, bins - radius :].flip(1)], 1)
    return functional.conv1d(mirrored[:, None], torch.from_numpy(kernel).to(spectra)[None, None])[:, 0]


def shift_and_scale(spectra: torch.Tensor, rows: np.ndarray, distances: np.ndarray, gains: np.ndarray) -> torch.Tensor:
    """Return ``spectra[rows]``, each shifted toward higher bins by its distance and multiplied by its gain.

    Interpolation is linear, and edge values are replicated.
    """
    bins = spectra.shape[-1]
    if _supports_numba(spectra):
        from monai_ext.ops.spectra.loops import shift_rows

        result = np.empty((len(rows), bins), np.float32)
        shift_rows(spectra.contiguous().numpy(), rows, distances, gains, result)
        return torch.from_numpy(result)
    row_index, shift, gain = (
        torch.as_tensor(part[:, None], device=spectra.device) for part in (rows, distances, gains)
    )
    sources = torch.arange(bins, device=spectra.device) - shift.floor().long()
    near, far = (spectra[row_index, (sources - step).clamp(0, bins - 1)] for step in (0, 1))
    return near.lerp(far, (shift - shift.floor()).to(spectra)) * gain.to(spectra)
