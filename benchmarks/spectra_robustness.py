"""Measure recalibration, rejection and unsupervised segmentation: ``drift|rejection|alignment|segmentation``."""

import argparse
import logging
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score

from benchmarks._harness import print_table
from benchmarks.spectra_accuracy import BUNDLE, SETS, write_data_list
from monai_ext import data
from monai_ext.apps import PeakMatrix, segment_peak_matrix
from monai_ext.bundle import infer_bundle, train_bundle
from monai_ext.ops.spectra.peaks import find_peaks
from monai_ext.phantoms import MaldiSection, maldi_phantom

# Each maps a position in [-1, 1] along the m/z axis and one along the scan to a shift in ppm.
DRIFTS: dict[str, Callable] = {
    "None": lambda mass, scan: 0,
    "+450 ppm": lambda mass, scan: 450,
    "-350 ppm": lambda mass, scan: -350,
    "-500 to +500 ppm along m/z": lambda mass, scan: 500 * mass,
    "-500 to +500 ppm across the pixels": lambda mass, scan: 500 * scan,
    "Curved along m/z, and varying between pixels": lambda mass, scan: 250 * (1 - 2 * mass**2 + np.sin(40 * scan)),
}
MATRIX_DISEASE, MATRIX_PEAKS = 99, 40
_counter = count()


def main(arguments: list[str]) -> None:
    """Print the table."""
    studies = {
        "drift": _measure_drift,
        "rejection": _measure_rejection,
        "alignment": _measure_alignment,
        "segmentation": _measure_segmentation,
    }
    parser = argparse.ArgumentParser("spectra_robustness", description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--disease", type=int, default=2, help="the seed of the phantoms; 0 was used for development")
    parser.add_argument("--centroid", action="store_true", help="convert the phantoms to peak lists")
    options = parser.parse_args(arguments)
    logging.getLogger("monai_ext").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(studies[options.study](Path(scratch), options))


def _write_section(path: Path, section: MaldiSection, centroid: bool, drift: Callable = DRIFTS["None"]) -> Path:
    masses, scans = np.linspace(-1, 1, len(section.mz)), np.linspace(-1, 1, len(section.intensities))
    spectra = []
    for scan, row in zip(scans, section.intensities, strict=True):
        mz = section.mz * (1 + 1e-6 * drift(masses, scan))
        if centroid:
            peaks = find_peaks(row, 3)
            spectra.append((np.interp(peaks.centers, np.arange(len(mz)), mz), peaks.prominences * peaks.widths))
        else:
            spectra.append((section.mz, np.interp(section.mz, mz, row)))
    data.write_imzml(path, spectra, section.coordinates, not centroid, centroid)
    return path


def _train_run(directory: Path, options: argparse.Namespace, transform: Callable = lambda section: section) -> Path:
    """Train on 12 sections, and validate on three."""
    for patient in range(15):
        section = transform(maldi_phantom(seed=patient, disease=options.disease))
        _write_section(directory / f"data/p{patient}.imzML", section, options.centroid)
        table = pd.DataFrame(section.coordinates, columns=["x", "y"])
        table.assign(label=np.where(section.is_tumor, "tumor", "stroma")).to_csv(
            directory / f"data/p{patient}.csv", index=False
        )
    train_bundle(BUNDLE, directory / "data", directory / "run")
    return directory / "run"


def _predict_classes(run: Path, paths: list[Path], **settings: bool) -> pd.Series:
    infer_bundle(run, paths, output := run.parent / f"out_{next(_counter)}", settings)
    return pd.read_csv(output / "predictions.csv").prediction


def _measure_drift(directory: Path, options: argparse.Namespace) -> list[dict]:
    run, rows = _train_run(directory, options), []
    sections = [maldi_phantom((6, 7), 100 + patient, disease=options.disease) for patient in range(20)]
    labels = np.concatenate([section.is_tumor for section in sections])
    for title, drift in DRIFTS.items():
        paths = [
            _write_section(directory / f"{index}.imzML", section, options.centroid, drift)
            for index, section in enumerate(sections)
        ]
        raw, corrected = _predict_classes(run, paths, recalibrate=False, reject=False), _predict_classes(run, paths)
        scores = [balanced_accuracy_score(labels, classes == "tumor") for classes in (raw, corrected)]
        rows.append(
            {"Drift": title, "Uncorrected": scores[0], "Recalibrated": scores[1], "No class": corrected.isna().mean()}
        )
    return rows


def _measure_rejection(directory: Path, options: argparse.Namespace) -> list[dict]:
    rng, other = np.random.default_rng(0), maldi_phantom((15, 15), 100, disease=MATRIX_DISEASE)
    mz, shape = other.mz, other.intensities.shape
    centers = rng.uniform(700, 1600, (MATRIX_PEAKS, 1))
    matrix = rng.lognormal(7, 0.7, MATRIX_PEAKS) @ np.exp(-0.5 * ((mz / centers - 1) / 90e-6) ** 2)
    baseline = 6 + 40 * np.exp((700 - mz) / 650)

    def add_matrix(section: MaldiSection) -> MaldiSection:
        section.intensities += rng.poisson(matrix, section.intensities.shape)
        return section

    def sample_tissue(fraction: float) -> np.ndarray:
        patients = (add_matrix(maldi_phantom((5, 5), 100 + seed, disease=options.disease)) for seed in range(20))
        return rng.binomial(np.concatenate([section.intensities for section in patients]).astype(int), fraction)

    run, rows = _train_run(directory, options, add_matrix), []
    inputs = {
        "Uniform noise": rng.uniform(0, 100, shape),
        "Baseline with counting noise": rng.poisson(baseline, shape),
        "Matrix only": rng.poisson(baseline + 3 * matrix, shape),
        "Other peptides, with the matrix": add_matrix(other).intensities,
        "Tissue of new patients": sample_tissue(1),
        "Tissue with a tenth of the ions": sample_tissue(0.1),
    }
    for title, values in inputs.items():
        section = MaldiSection(mz, values, np.argwhere(np.ones((len(values), 1))) + 1, np.zeros(len(values)))
        classes = _predict_classes(run, [_write_section(directory / "input.imzML", section, options.centroid)])
        rows.append({"Input": title, "Spectra": len(classes), "No class": classes.isna().mean()})
    return rows


def _measure_alignment(directory: Path, options: argparse.Namespace) -> list[dict]:
    """Measure the std of the positions of strong peaks, with the reference fitted to the other half of the patients."""
    rows = []
    for name in SETS[:2]:
        cases = data.read_spectra_cases(write_data_list(directory, name))
        training_patients = sorted({case["patient"] for case in cases})[::2]
        plan = data.plan_spectra_training(
            cases, [case for case in cases if case["patient"] in training_patients], recalibrate=True
        )
        axis, sources = (
            data.MassAxis.of(plan["axis"]),
            [data.open_spectra(case["image"]) for case in cases if case["patient"] not in training_patients],
        )
        rows.append({"Set": f"`{name}`", "Spectra": len(sources)})
        for title, reference in (("Before, ppm", None), ("After, ppm", data.SpectrumReference(plan["reference"]))):
            spectra = np.concatenate(
                [data.LazySpectra(source, axis, reference=reference).resampled([0]) for source in sources]
            )
            if reference is None:
                peaks = find_peaks(spectra.mean(0), 6)
                peaks = peaks.select(axis.centres[peaks.apexes] > 1500)  # below are the matrix and saturation
                peaks = peaks.select(np.argsort(-peaks.prominences)[:20])
            positions = np.empty((len(spectra), len(peaks.apexes)))
            for index, own in enumerate(find_peaks(spectrum, 3) for spectrum in spectra):
                is_near = np.abs(own.centers - peaks.centers[:, None]) < peaks.widths[:, None]
                centers = np.where(is_near.any(1), own.centers[(is_near * own.prominences).argmax(1)], np.nan)
                positions[index] = np.interp(centers, np.arange(len(axis)), axis.centres)
            rows[-1][title] = round(np.median(1e6 * np.nanstd(positions, 0) / np.nanmean(positions, 0)))
    return rows


def _measure_segmentation(directory: Path, options: argparse.Namespace) -> list[dict]:
    rows = []
    for pixel_std in (0.3, 1.2, 1.8):
        scores = []
        for seed in range(3):
            section = maldi_phantom((30, 36), seed, 12_000, options.disease, pixel_std)
            matrix = PeakMatrix(_write_section(directory / "a.imzML", section, options.centroid))
            peaks = matrix.read()
            normalized = section.intensities / section.intensities.mean(1, keepdims=True)
            features = (
                PCA(10, random_state=0).fit_transform(values)
                for values in (normalized, np.log(peaks + 0.1 * peaks.mean()))
            )
            clusterings = [KMeans(2, n_init=10, random_state=0).fit_predict(values) for values in features]
            clusterings.append(segment_peak_matrix(matrix, 2).segments)
            scores.append([adjusted_rand_score(section.is_tumor, clusters) for clusters in clusterings])
        titles = ("PCA and k-means", "The same on our aligned log peaks", "`msi segment`")
        rows.append({"`pixel_std`": pixel_std, **dict(zip(titles, np.mean(scores, 0).tolist(), strict=True))})
    return rows
