"""Write the ion images, the total ion count image and the mean spectrum of sections."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from monai_ext.apps.spectra.sections import PEAK_LIST_BIN_PPM, Sources, read_sections
from monai_ext.data import (
    MassAxis,
    atomic_write,
    claim_folder,
    open_spectra,
    read_ion_intensities,
    refuse_to_overwrite,
    to_pixel_map,
)
from monai_ext.data.planning.spectra import choose_axis
from monai_ext.data.readers.spectra.ion_images import iterate_blocks
from monai_ext.data.readers.spectra.source import iterate_mz, summarize_mz
from monai_ext.data.writers.spectra_maps import choose_map_origin, write_channel_map, write_intensity_image
from monai_ext.utils.files import StrPath
from monai_ext.utils.progress import track_progress

__all__ = ["SectionSummary", "summarize_section", "write_ion_images"]


class SectionSummary(NamedTuple):
    """The result of `summarize_section`.

    Attributes:
        mz: the m/z values of the mean spectrum.
        mean: the mean of the stored intensities.
        total_ion_counts: the sum of each spectrum's intensities.
    """

    mz: np.ndarray
    mean: np.ndarray
    total_ion_counts: np.ndarray


def summarize_section(path: StrPath) -> SectionSummary:
    """Return the mean spectrum and the total ion counts of an imzML file, without recalibration or normalization.

    The mean of a continuous file has its m/z values, that of other profiles their spacing, and that of other peak lists
    bins of 20 ppm.
    """
    source, axis = open_spectra(path), None
    facts = summarize_mz(source)
    if not source.is_continuous:
        ends = np.array([(mz[mz > 0][0], mz[-1]) for mz in iterate_mz(source) if mz[-1] > 0])
        axis = MassAxis.of_ppm(ends.min() * (1 - 1e-6), ends.max() * (1 + 1e-6), PEAK_LIST_BIN_PPM)
        if facts["profile"]:
            spacing = choose_axis([{"image": path, "facts": facts}], True, (ends.min(), ends.max()), None)
            axis = MassAxis(ends.min(), ends.max(), len(spacing), spacing.power)
    totals, mean = np.empty(len(source)), np.zeros(len(axis or source.spectrum(0)[0]))
    for rows, mz, values in iterate_blocks(source):
        totals[rows] = values.sum(1)
        if not np.isfinite(totals[rows]).all():
            totals[rows] = np.nan_to_num(values, copy=False, posinf=0, neginf=0).sum(1)
        mean += axis.resample(mz, values.sum(0), facts["profile"]) if axis else values.sum(0)
    return SectionSummary(axis.centres if axis else mz, mean / len(source), totals)


def write_ion_images(
    sources: Sources,
    output_dir: StrPath,
    mz: Sequence[float] = (),
    ppm: float | None = None,
    dalton: float | None = None,
) -> list[Path]:
    """Write each section's total ion count image, mean spectrum and ion images, and return the paths.

    Args:
        sources: imzML files, directories or data lists.
        output_dir: the directory for the results; created if missing.
        mz: the m/z value of each ion image.
        ppm: see `read_ion_intensities`.
        dalton: see `read_ion_intensities`.
    """
    sections, mz = read_sections(sources), list(dict.fromkeys(map(float, mz)))
    names, paths = ["tic", *(f"mz_{value:.10g}" for value in mz)], []
    with claim_folder(output_dir) as directory:
        suffixes = ["mean.csv", "mean.png", *(name + extension for name in names for extension in (".tif", ".png"))]
        refuse_to_overwrite(directory / f"{case['name']}_{suffix}" for case in sections for suffix in suffixes)
        for case in track_progress(sections, "Reading sections"):
            source, ions = open_spectra(case["image"]), read_ion_intensities(case["image"], mz, ppm, dalton)
            summary, origin = summarize_section(case["image"]), choose_map_origin(source.coordinates)
            for name, values in zip(names, [summary.total_ion_counts, *ions.T], strict=True):
                image = to_pixel_map(values[:, None], source.coordinates - origin + 1)
                paths.append(directory / f"{case['name']}_{name}.tif")
                write_channel_map(paths[-1], image, {"channels": [name]}, origin, source.pixel_size)
                if image.ndim == 3:
                    paths.append(paths[-1].with_suffix(".png"))
                    write_intensity_image(paths[-1], image[0])
            paths += _write_mean_spectrum(directory / f"{case['name']}_mean.csv", summary, case["facts"]["profile"])
    return paths


def _write_mean_spectrum(path: Path, summary: SectionSummary, profile: bool) -> list[Path]:
    mz, mean = (values if profile else values[summary.mean != 0] for values in summary[:2])
    with atomic_write(path) as temporary_path:
        np.savetxt(temporary_path, np.column_stack([mz, mean]), "%.9g", ",", header="m/z,intensity", comments="")
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    axes = figure.subplots()
    line = (mz, mean) if profile else (mz.repeat(3), np.outer(mean, [0, 1, 0]).ravel())
    axes.plot(*line, linewidth=0.6)
    axes.set(xlabel="m/z", ylabel="mean intensity")
    with atomic_write(path.with_suffix(".png")) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
    return [path, path.with_suffix(".png")]
