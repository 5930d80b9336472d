"""Read ion images, the total ion count and the mean spectrum in one pass over a file."""

from collections.abc import Iterator, Sequence

import numpy as np

from monai_ext.data.readers.spectra.source import Source, open_spectra, sample_mz
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["read_ion_intensities"]

BLOCK_VALUES = 2**19
DEFAULT_TOLERANCE_PPM = 100.0


def iterate_blocks(source: Source) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield consecutive spectra that share m/z values: their indices, the sorted m/z, and float32 intensities."""
    shared_mz = source.spectrum(0)[0] if source.is_continuous else None
    size = 1 if shared_mz is None else max(1, BLOCK_VALUES // len(shared_mz))
    for start in range(0, len(source), size):
        if shared_mz is None:
            mz, values = source.spectrum(start)
            values = values.astype(np.float32, copy=False)[None]
        else:
            mz, values = shared_mz, source.intensities(np.arange(start, min(len(source), start + size)))
        source.check_intact(values)
        if (mz[1:] < mz[:-1]).any():
            mz, values = np.sort(mz), np.ascontiguousarray(values[:, np.argsort(mz, kind="stable")])
        yield slice(start, start + len(values)), mz, values


def read_ion_intensities(
    path: StrPath, mz: Sequence[float] | np.ndarray, ppm: float | None = None, dalton: float | None = None
) -> np.ndarray:
    """Return (spectra, ions): the sum of the stored intensities within a tolerance of each of `mz`.

    `to_pixel_map` converts the result to images. The spectra are neither recalibrated nor normalized.

    Args:
        path: an imzML file.
        mz: the m/z value of each ion.
        ppm: the tolerance on either side, in parts per million. Defaults to 100.
        dalton: the tolerance on either side in m/z units, instead of `ppm`.
    """
    from monai_ext.ops.spectra.loops import sum_ranges

    source, centers = open_spectra(path), np.array(mz, float, ndmin=1)
    if ppm is not None and dalton is not None:
        raise InputError(f"set either ppm or dalton, got ppm={ppm} and dalton={dalton}")
    ppm = DEFAULT_TOLERANCE_PPM if ppm is None else ppm
    radii = centers * ppm * 1e-6 if dalton is None else np.full(len(centers), dalton)
    if not (np.isfinite([centers, radii]).all() and (centers > 0).all() and (radii > 0).all()):
        raise InputError(f"m/z values and their tolerance must be positive, got mz={mz} and tolerance {dalton or ppm}")
    lower, upper = centers - radii, centers + radii
    if source.is_continuous:
        _check_windows(source, centers, radii)
    intensities = np.empty((len(source), len(centers)), np.float32)
    previous_mz = None
    for rows, block_mz, values in iterate_blocks(source) if len(centers) else ():
        if block_mz is not previous_mz:
            previous_mz, starts, stops = block_mz, block_mz.searchsorted(lower), block_mz.searchsorted(upper, "right")
        intensities[rows] = sum_ranges(values, starts, stops)
    return intensities


def _check_windows(source: Source, centers: np.ndarray, radii: np.ndarray) -> None:
    """Reject a window between the m/z values of a continuous file, whose image would suggest that the ion is absent."""
    stored = sample_mz(source)[0]
    for center, radius in zip(centers, radii, strict=True):
        nearest = stored[np.abs(stored - center).argmin()]
        if abs(nearest - center) > radius:
            raise InputError(
                f"{source.path}: has no m/z value within {radius:.3g} of {center:.9g}; the nearest is {nearest:.9g}, "
                f"{1e6 * abs(nearest / center - 1):.0f} ppm away"
            )
