import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_ext.data import InputError, MassAxis
from monai_ext.ops.spectra.signal import shift_and_scale
from monai_ext.transforms import (
    NormalizeSpectrum,
    RemoveBaseline,
    ResampleSpectrum,
    SmoothSpectrum,
)


@pytest.mark.parametrize("seed", range(6))
def test_resampling_preserves_ion_count_and_peak_position(seed):
    rng = np.random.default_rng(seed)
    axis = MassAxis(90, 420, int(rng.integers(300, 3000)), [1, 0.5, 0, -0.5, -1, 0.5][seed])
    mz = np.linspace(10, 20, rng.integers(500, 2000)) ** 2 if seed % 2 else rng.uniform(100, 400, 800)
    apex = rng.uniform(150, 350)
    spectra = np.stack([rng.exponential(1, len(mz)), np.exp(-0.5 * ((mz - apex) / 3) ** 2)])
    resample, order = ResampleSpectrum(axis), rng.permutation(len(mz))
    result = resample(spectra, mz)
    np.testing.assert_allclose(result.sum(1), spectra.sum(1), rtol=1e-5)
    assert np.average(axis.centres, weights=result[1]) == pytest.approx(np.average(mz, weights=spectra[1]), abs=0.3)
    np.testing.assert_allclose(resample(spectra[:, order], mz[order]), result, atol=1e-5)
    if not seed % 2:
        np.testing.assert_allclose(
            result[0], np.histogram(mz, [*axis.lower, axis.upper[-1]], weights=spectra[0])[0], atol=1e-5
        )


def test_profile_is_distributed_evenly_except_in_gaps():
    mz = np.delete(np.arange(100.0, 200), range(40, 60))
    axis = MassAxis(100.125, 198.875, 396)
    result, is_gap = axis.resample(mz, np.ones(80)), (axis.centres > 139.5) & (axis.centres < 159.5)
    np.testing.assert_allclose(result, np.where(is_gap, 0, 0.25), atol=1e-6)


def test_normalization_gives_unit_mean_or_rms():
    spectra = np.array([[3e30, 0, 4e30, 1e30], [0, 0, 0, 0], [-1, 1, 3, 3]], np.float32)
    np.testing.assert_allclose(NormalizeSpectrum()(spectra), [[1.5, 0, 2, 0.5], [0] * 4, [-0.5, 0.5, 1.5, 1.5]], 1e-6)
    np.testing.assert_allclose((NormalizeSpectrum("RMS")(spectra) ** 2).mean(1), [1, 0, 1], 1e-6)
    with pytest.raises(InputError, match="tic or rms"):
        NormalizeSpectrum("median")


@pytest.mark.parametrize("bins", [4000, 4097])
def test_baseline_removal_preserves_peaks(bins):
    position = np.arange(bins)
    peaks = sum(50 * np.exp(-0.5 * ((position - apex) / 4) ** 2) for apex in (300, 1500, 1530, 3900))
    result = RemoveBaseline(200)((peaks + 40 * np.exp(-position / 1500) + 10)[None])[0]
    np.testing.assert_allclose(result, peaks, atol=1.2)


@pytest.mark.parametrize("seed", range(8))
def test_numba_kernels_match_torch(seed):
    rng = np.random.default_rng(seed)
    spectra = torch.randn(3, int(rng.integers(1, 2 ** (2 + seed)))).exp() - 1
    window = int(rng.integers(1, spectra.shape[1] + 1))
    for step in (RemoveBaseline(window), NormalizeSpectrum("tic"), NormalizeSpectrum("rms"), SmoothSpectrum(2.5)):
        torch.testing.assert_close(step(spectra), step(spectra.clone().requires_grad_()))


@pytest.mark.parametrize("bins", [1, 2, 5, 40])
def test_short_spectra_are_supported(bins):
    flat = np.ones((2, bins), np.float32)
    np.testing.assert_allclose(RemoveBaseline(500)(flat), 0, atol=1e-6)
    np.testing.assert_allclose(SmoothSpectrum(3)(flat), 1, atol=1e-6)


def test_smoothing_and_shifting_agree_with_scipy():
    spectra = np.random.default_rng(0).exponential(1, (4, 50)).astype(np.float32)
    np.testing.assert_allclose(SmoothSpectrum(2)(spectra), ndimage.gaussian_filter1d(spectra, 2), atol=1e-5)
    rows, distances, gains = np.array([3, 0, 0, 1, 2]), np.array([0, 1.3, -2.75, 70, -70]), np.linspace(0.5, 2, 5)
    expected = [
        ndimage.shift(spectra[row], distance, order=1, mode="nearest")
        for row, distance in zip(rows, distances, strict=True)
    ]
    for dtype in (torch.float32, torch.float64):  # the Numba and torch implementations
        shifted = shift_and_scale(torch.tensor(spectra, dtype=dtype), rows, distances, gains)
        np.testing.assert_allclose(shifted, expected * gains[:, None], atol=1e-5)
    with pytest.raises(IndexError):
        shift_and_scale(torch.tensor(spectra), rows + 1, distances, gains)
