"""Peak picking in one profile spectrum."""

from typing import NamedTuple

import numpy as np

NOISE_BLOCKS, MIN_NOISE_BLOCK = 32, 128
MAD_TO_STD = 1.4826 / 2**0.5  # of the differences between bins


class Peaks(NamedTuple):
    """Arrays with one value per peak. Positions and widths are in bins.

    Attributes:
        apexes: the index of the highest bin.
        centers: the midpoint at half prominence.
        widths: the full width at half prominence.
        prominences: the height above the higher of the two adjacent minima.
    """

    apexes: np.ndarray
    centers: np.ndarray
    widths: np.ndarray
    prominences: np.ndarray

    def select(self, indices: np.ndarray) -> "Peaks":
        """Return the peaks at `indices`."""
        return Peaks(*(values[indices] for values in self))


def estimate_noise(spectrum: np.ndarray) -> np.ndarray:
    """Return the std of the noise at each bin, from the median absolute difference between nearby bins."""
    differences = np.abs(np.diff(spectrum, append=spectrum[-1:]))
    block_count = max(1, min(NOISE_BLOCKS, len(spectrum) // MIN_NOISE_BLOCK))
    size = len(spectrum) // block_count
    blocks = np.sort(differences[: block_count * size].reshape(block_count, size))  # faster than np.median
    medians = (blocks[:, (size - 1) // 2] + blocks[:, size // 2]) / 2
    return MAD_TO_STD * np.interp(np.arange(len(spectrum)), (np.arange(block_count) + 0.5) * size, medians)


def find_peaks(spectrum: np.ndarray, snr: float) -> Peaks:
    """Return the local maxima of `spectrum` whose prominence is at least `snr` times the noise.

    >>> find_peaks(np.array([0, 0, 0, 1, 4, 1, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0.0]), 6).apexes
    array([ 4, 12])
    """
    from monai_ext.ops.spectra.peak_loops import measure_peaks

    spectrum = spectrum.astype(float)
    floor = 1e-6 * np.abs(spectrum).max() + 1e-300  # excludes rounding errors
    min_prominences = np.maximum(snr * estimate_noise(spectrum), floor)
    return Peaks(*measure_peaks(spectrum, min_prominences, max(51, len(spectrum) // 25) // 2))
