"""Slide classification, spectra exploration and tooth measurements at a usual size and ten times that: ``[WORD...]``.

The inputs are phantoms and random features. Only the jobs whose title contains a WORD are run.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from scipy import signal

from benchmarks._harness import print_growth, time_interleaved
from monai_ext.apps import export_anndata, segment_sections, write_ion_images
from monai_ext.data import JawLabels, MassAxis, measure_jaw, read_slide_features
from monai_ext.networks import AttentionMIL
from monai_ext.phantoms import arch_phantom, maldi_phantom, planted_markers, write_maldi_phantoms
from monai_ext.transforms import AlignSpectrum, BinSpectrum, PickPeaks
from monai_ext.visualize import render_attention

Jobs = Iterator[tuple[str, dict[str, Callable[[], object]]]]
FEATURE_COUNT = 1024


def create_slide_jobs(directory: Path, factor: int) -> Jobs:
    count, rng = 10_000 * factor, np.random.default_rng(0)
    with h5py.File(path := directory / "slide.h5", "w") as file:
        file["features"] = rng.random((count, FEATURE_COUNT), np.float32)
        file["coords"] = 256 * np.column_stack(np.divmod(np.arange(count), round(count**0.5)))

    def read_datasets() -> list[np.ndarray]:
        with h5py.File(path) as file:
            return [dataset[()] for dataset in file.values()]

    yield "Reading features of 10,000 patches", {"ours": partial(read_slide_features, path), "peer": read_datasets}
    slide, network = read_slide_features(path), AttentionMIL(FEATURE_COUNT, 2).eval().requires_grad_(False)
    yield "AttentionMIL on 10,000 patches", {"ours": partial(network, torch.from_numpy(slide.features).T[None])}
    yield "Attention heatmap of 10,000 patches", {"ours": partial(render_attention, slide, rng.random(count))}


def create_section_jobs(directory: Path, factor: int) -> Jobs:
    write_maldi_phantoms(directory, 1, size=(20, 25 * factor))
    path, outputs = directory / "section00.imzML", (directory / f"out_{index}.h5ad" for index in itertools.count())
    yield "msi images of 500 spectra", {"ours": lambda: write_ion_images(path, next(outputs), list(planted_markers()))}
    yield "msi segment of 500 spectra", {"ours": lambda: segment_sections(path, next(outputs))}
    yield "msi export of 500 spectra", {"ours": lambda: export_anndata(path, next(outputs))}


def create_spectrum_jobs(directory: Path, factor: int) -> Jobs:
    section = maldi_phantom((4, 8 * factor))
    mz, rows = section.mz, np.asarray(section.intensities, np.float32)
    align = AlignSpectrum(MassAxis.of_ppm(mz[0], mz[-1], 50), list(planted_markers()))
    yield "AlignSpectrum, 32 spectra", {"ours": partial(align, rows, mz)}
    yield "BinSpectrum, 32 spectra", {"ours": partial(BinSpectrum(mz[0], mz[-1], 200), rows, mz)}
    jobs = {"ours": partial(PickPeaks(), rows), "peer": lambda: [signal.find_peaks(row, prominence=50) for row in rows]}
    yield "PickPeaks, 32 spectra", jobs


def create_jaw_jobs(directory: Path, factor: int) -> Jobs:
    mesh, numbers = arch_phantom(spacing=0.17 / factor**0.5)
    yield "measure_jaw, 100,000 vertices", {"ours": partial(measure_jaw, mesh, JawLabels(numbers, "lower"))}


def main(words: list[str]) -> None:
    times: dict[str, list[dict[str, float]]] = {}
    for create_jobs in (create_slide_jobs, create_section_jobs, create_spectrum_jobs, create_jaw_jobs):
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                for title, jobs in create_jobs(Path(directory), factor):
                    if any(word in title for word in words or [""]):
                        times.setdefault(title, []).append(time_interleaved(jobs, 1))
    print_growth(times)
