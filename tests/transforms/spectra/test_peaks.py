import numpy as np
import pytest

from monai_ext.data import InputError, MassAxis
from monai_ext.transforms import AlignSpectrum, BinSpectrum, PickPeaks

AXIS = MassAxis(700, 3200, 20_000, 0.5)
PEAKS = np.geomspace(750, 3100, 30)


def generate_profile(ppm=0.0):
    centers = (PEAKS * (1 + 1e-6 * ppm))[:, None]
    peaks = 100 * np.exp(-0.5 * ((AXIS.centres / centers - 1) / 120e-6) ** 2).sum(0)
    return (peaks + np.random.default_rng(0).normal(10, 1, len(AXIS))).astype(np.float32)[None]


@pytest.mark.parametrize("ppm", [450, np.linspace(-500, 500, 30), 0.35e6 / PEAKS], ids=["offset", "slope", "dalton"])
def test_alignment_restores_peak_positions(ppm):
    shifted = generate_profile(ppm)
    heights = (AlignSpectrum(AXIS, PEAKS, 280)(shifted, AXIS.centres)[0] - 10) * (
        np.abs(AXIS.centres / PEAKS[:, None] - 1) < 6e-4
    )
    np.testing.assert_allclose(heights @ AXIS.centres / heights.sum(1), PEAKS, rtol=25e-6)
    np.testing.assert_array_equal(shifted, generate_profile(ppm))
    centroids = AlignSpectrum(AXIS, PEAKS, profile=False)(np.ones((1, 30)), PEAKS * (1 + 1e-6 * ppm))
    np.testing.assert_allclose(AXIS.centres[centroids[0] > 0], PEAKS, rtol=70e-6)


def test_alignment_leaves_noise_unchanged():
    noise = np.random.default_rng(0).random((1, len(AXIS)), np.float32)
    np.testing.assert_array_equal(AlignSpectrum(AXIS, PEAKS)(noise, AXIS.centres), noise)
    with pytest.raises(InputError, match="3 or more"):
        AlignSpectrum(AXIS, [1000, 1000, 2000])


def test_peak_picking_finds_exactly_the_peaks():
    picked = PickPeaks(12)(generate_profile())[0]
    np.testing.assert_allclose(AXIS.centres[picked > 0], PEAKS, rtol=70e-6)
    np.testing.assert_allclose(picked[picked > 0], 100, rtol=0.12)


def test_bins_have_the_requested_width_and_preserve_the_ion_count():
    binning = BinSpectrum(700, 3200, 50, profile=False)
    np.testing.assert_allclose(np.diff(binning.axis.centres) / binning.axis.centres[:-1], 50e-6, rtol=1e-3)
    binned = binning(np.arange(1.0, 31)[None], PEAKS)[0]
    np.testing.assert_allclose(binning.axis.centres[binned > 0], PEAKS, rtol=25.1e-6)
    assert binned[binned > 0].tolist() == list(range(1, 31))
