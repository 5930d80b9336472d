"""The peak intensities of every pixel of one or more sections, computed on demand, and their export as AnnData."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_ext.apps.spectra.sections import Sources, choose_section_axis, read_sections
from monai_ext.data import InputError, LazySpectra, SpectrumReference, atomic_write, refuse_to_overwrite
from monai_ext.data.planning.spectra import BASELINE_WINDOWS, MIN_WINDOW_PEAKS, check_alike
from monai_ext.data.planning.spectra_fit import PEAK_SNR, find_mean_peaks, fit_calibration
from monai_ext.data.readers.spectra.source import sample_indices
from monai_ext.transforms import LoadSpectra, NormalizeSpectrum, RemoveBaseline
from monai_ext.transforms.spectra.signal import check_positive
from monai_ext.utils.files import StrPath
from monai_ext.utils.packages import check_installed
from monai_ext.utils.progress import track_progress

__all__ = ["PeakMatrix", "export_anndata"]

CALIBRATION_SPECTRA, CALIBRATION_VALUES, MEAN_SPECTRA = 256, 2**24, 4096
WINDOW_WIDTHS = 0.75  # on either side of an apex; includes 92% of a Gaussian peak


class PeakMatrix:
    """The matrix (pixels, peaks) of sections. Rows are computed when they are read, so it may be larger than memory.

    The spectra are aligned to one another, a profile's baseline is removed, and the total ion count is normalized. The
    peaks are picked from the mean of up to 4,096 spectra, and a value is the sum over a peak's window.

    Args:
        sources: imzML files, directories or data lists.
        max_peaks: the number of most prominent peaks to keep.
        snr: the lowest ratio of a peak's prominence to the noise of the mean spectrum.
        bin_ppm: the bin width in ppm. Defaults to a profile's own spacing, a shared peak list's peaks, or else 20.
        recalibrate: whether to align the spectra.

    Attributes:
        sections: the cases, with ``image`` and ``name``.
        section_indices: (pixels,) indices into `sections`.
        coordinates: (pixels, 3) x, y and z as stored.
        peaks: a table of ``mz``, ``from_mz`` and ``to_mz``.
    """

    def __init__(
        self,
        sources: Sources,
        max_peaks: int = 2000,
        snr: float = PEAK_SNR,
        bin_ppm: float | None = None,
        recalibrate: bool = True,
    ) -> None:
        check_positive("max_peaks", max_peaks)
        self.sections = read_sections(sources)
        check_alike(self.sections)
        self._profile, self._axis = self.sections[0]["facts"]["profile"], choose_section_axis(self.sections, bin_ppm)
        self._open_sections([], None)
        self.coordinates = np.concatenate([spectra.coordinates for spectra in self._spectra])
        self.section_indices = np.repeat(np.arange(len(self.sections)), list(map(len, self._spectra)))
        sample = sample_indices(len(self), min(CALIBRATION_SPECTRA, CALIBRATION_VALUES // len(self._axis)))
        rows = np.concatenate([rows for _, rows in self._iterate_spectra(sample)])
        rows = rows[rows.any(1)]
        calibration = fit_calibration(rows, self._axis, self._profile) if recalibrate and len(rows) else None
        steps: list = [NormalizeSpectrum()]
        if self._profile:
            width = np.median(find_mean_peaks(rows.sum(0), self._axis, True).widths.tolist() or [1])
            steps.insert(0, RemoveBaseline(max(len(self._axis) // BASELINE_WINDOWS, round(MIN_WINDOW_PEAKS * width))))
        self._open_sections(steps, SpectrumReference({"calibration": calibration and calibration.to_dict()}))
        self._pick_peaks(max_peaks, check_positive("snr", snr))

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def shifts(self) -> np.ndarray:
        """The mass shift in ppm that was removed from each of the pixels read so far."""
        return np.concatenate([spectra.shifts for spectra in self._spectra])

    def iterate_blocks(self, pixels: np.ndarray | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the rows of the ascending `pixels`, by default all, in blocks, each with its slice of `pixels`."""
        from monai_ext.ops.spectra.loops import sum_ranges

        for block, rows in self._iterate_spectra(np.arange(len(self)) if pixels is None else pixels):
            yield block, sum_ranges(rows, self._starts, self._stops)

    def read(self, pixels: np.ndarray | None = None) -> np.ndarray:
        """Return the rows of the ascending `pixels`, by default all, as float32."""
        matrix = np.empty((len(self if pixels is None else pixels), len(self.peaks)), np.float32)
        for block, rows in self.iterate_blocks(pixels):
            matrix[block] = rows
        return matrix

    def _open_sections(self, steps: list, reference: SpectrumReference | None) -> None:
        load, self._spectra = LoadSpectra(self._axis, steps, reference=reference), []
        for case in self.sections:
            self._spectra.append(load(case["image"]))
            self._spectra[-1].source.close()  # the file count may exceed the limit on open files

    def _iterate_spectra(self, pixels: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        position, sections = 0, self.section_indices[pixels]
        for index, spectra in enumerate(self._spectra):
            rows = pixels[sections == index] - self.section_indices.searchsorted(index)
            for chunk in track_progress(spectra.select(rows).chunks(), "Reading spectra"):
                values = spectra.read(rows[chunk])[:, 0].numpy()
                yield slice(position, position := position + len(values)), values
            spectra.source.close()

    def _pick_peaks(self, max_peaks: int, snr: float) -> None:
        axis, sample = self._axis, sample_indices(len(self), MEAN_SPECTRA)
        mean = np.zeros(len(axis))
        for _, rows in self._iterate_spectra(sample):
            mean += rows.sum(0) / len(sample)
        peaks = find_mean_peaks(mean, axis, self._profile, snr)
        if not len(peaks.apexes):
            raise InputError(f"{self.sections[0]['image']}: the mean spectrum has no peak with snr={snr} or higher")
        radii, midpoints = WINDOW_WIDTHS * peaks.widths, (peaks.apexes[:-1] + peaks.apexes[1:]) // 2 + 1
        starts = np.minimum(peaks.apexes, np.ceil(peaks.centers - radii)).clip(np.append(0, midpoints))
        stops = (np.maximum(peaks.apexes, np.floor(peaks.centers + radii)) + 1).clip(0, np.append(midpoints, len(axis)))
        kept = np.sort(np.argsort(-peaks.prominences)[:max_peaks])
        self._starts, self._stops = starts[kept].astype(int), stops[kept].astype(int)
        lower, upper = axis.lower[self._starts], axis.upper[self._stops - 1]
        mz = np.interp(peaks.centers[kept], np.arange(len(axis)), axis.centres)
        mz = mz if self._profile or axis.peaks else self._average_centroids(sample, mz, lower, upper)
        self.peaks = pd.DataFrame({"mz": mz, "from_mz": lower, "to_mz": upper})

    def _average_centroids(
        self, pixels: np.ndarray, mz: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """Return the weighted mean of the stored m/z values in each window, which is more precise than its bins."""
        moments, totals = 1e-30 * mz, np.full(len(mz), 1e-30)
        for pixel, section in zip(pixels, self.section_indices[pixels], strict=True):
            spectra: LazySpectra = self._spectra[section]
            row = pixel - self.section_indices.searchsorted(section)
            masses, intensities = spectra.source.spectrum(row)
            masses = spectra.correct_mz(masses.astype(float), spectra.shifts[row])
            peaks = (lower.searchsorted(masses, "right") - 1).clip(0)
            weights = np.nan_to_num(intensities, posinf=0).clip(0) * (
                (lower[peaks] <= masses) & (masses < upper[peaks])
            )
            moments += np.bincount(peaks, weights * masses, len(mz))
            totals += np.bincount(peaks, weights, len(mz))
            spectra.source.close()
        return moments / totals


def export_anndata(sources: Sources, path: StrPath, **options: Any) -> tuple[int, int]:
    """Write the `PeakMatrix` of `sources` to an ``.h5ad`` file, one block at a time, and return its shape.

    ``obs`` has ``section``, ``x``, ``y``, ``z`` and ``shift_ppm``, ``obsm["spatial"]`` has x and y, and ``var`` has
    ``mz``, ``from_mz`` and ``to_mz``. The `options` are passed to `PeakMatrix`.
    """
    check_installed(["anndata", "h5py"], "msi export")
    import anndata
    import h5py

    if Path(path).suffix != ".h5ad":
        raise InputError(f"{path}: the output must be a file with the extension .h5ad")
    refuse_to_overwrite([Path(path)], "choose another output file")
    matrix = PeakMatrix(sources, **options)
    shape = len(matrix), len(matrix.peaks)
    with atomic_write(path) as temporary_path, h5py.File(temporary_path, "w") as file:
        anndata.io.write_elem(file, "/", anndata.AnnData(shape=shape, obsm={"spatial": matrix.coordinates[:, :2]}))
        anndata.io.write_elem(file, "X", np.empty((0, shape[1]), np.float32), dataset_kwargs={"maxshape": shape})
        file["X"].resize(shape)
        for block, rows in matrix.iterate_blocks():
            file["X"][block] = rows
        pixels = pd.DataFrame(matrix.coordinates, np.arange(len(matrix)).astype(str).astype(object), ["x", "y", "z"])
        names = pd.Index([case["name"] for case in matrix.sections], dtype=object)
        pixels.insert(0, "section", pd.Categorical.from_codes(matrix.section_indices, names))
        anndata.io.write_elem(file, "obs", pixels.assign(shift_ppm=matrix.shifts))
        anndata.io.write_elem(
            file, "var", matrix.peaks.set_axis(pd.Index([f"{mz:.9g}" for mz in matrix.peaks.mz], dtype=object))
        )
    return shape
