"""Segment sections without labels, by principal components and spatially aware clustering."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import ndimage, special

from monai_ext.apps.spectra.peak_matrix import PeakMatrix
from monai_ext.apps.spectra.sections import Sources, read_sections
from monai_ext.data import InputError, atomic_write, claim_folder, refuse_to_overwrite, write_csv
from monai_ext.data.readers.spectra.source import sample_indices
from monai_ext.data.writers.spectra_maps import choose_map_origin, compute_grid, to_pixel_map, write_segment_map
from monai_ext.ops.spectra.components import compute_principal_components
from monai_ext.transforms import ApplyPixelCRF
from monai_ext.utils.files import StrPath

__all__ = ["Segmentation", "segment_peak_matrix", "segment_sections"]

MAX_SEGMENTS = 64
SAMPLED_VALUES, CLUSTERED_PIXELS, PIXELS_PER_SEGMENT = 2**24, 2**15, 512
COMPONENTS, SPATIAL_COMPONENTS = 64, 10
LOG_OFFSET = 0.1  # of the mean peak intensity; lower values are mostly noise
REFINEMENT_ROUNDS, CRF_WEIGHT = 3, 6.0
TOP_IONS = 20


@dataclass
class Segmentation:
    """The result of `segment_peak_matrix`.

    Attributes:
        segments: (pixels,) the segment of each pixel, from 1 for the largest. A pixel without signal has 0.
        ions: the 20 most elevated ions of each segment, as rows of ``segment``, ``mz``, ``fold`` and ``effect_size``.
    """

    segments: np.ndarray
    ions: list[dict[str, Any]]


def segment_peak_matrix(
    matrix: PeakMatrix, segment_count: int = 4, radius: float = 1.0, center_sections: bool = False
) -> Segmentation:
    """Cluster the pixels of all sections of `matrix` together.

    The logarithms of the peak intensities are reduced to principal components. Averaging these over each pixel's
    neighborhood suppresses noise, and k-means clusters the result. Because averaging blurs the borders, the unsmoothed
    pixels are then reassigned to the nearest centroid under a dense CRF.

    Args:
        matrix: the peak intensities.
        segment_count: the number of segments. Fewer may remain.
        radius: the standard deviation of the neighborhood in pixels; 0 ignores the positions.
        center_sections: subtract each file's mean, which removes batch effects if the files have similar composition.
    """
    from sklearn.cluster import KMeans

    _check_settings(segment_count, radius)
    scores, pixels, offset = _compute_scores(matrix)
    if len(pixels) < segment_count or not scores.shape[1]:
        raise InputError(f"{matrix.sections[0]['image']}: has too few distinct spectra for {segment_count} segments")
    sections, coordinates = matrix.section_indices[pixels], matrix.coordinates[pixels]
    for section in np.unique(sections) if center_sections else ():
        scores[sections == section] -= scores[sections == section].mean(0)
    coordinates[:, 2] = np.unique(np.column_stack([sections, coordinates[:, 2]]), axis=0, return_inverse=True)[1]
    sample = sample_indices(len(pixels), CLUSTERED_PIXELS)
    smoothed = _smooth_scores(scores, coordinates, radius, sample)
    basis = (
        compute_principal_components(torch.from_numpy(smoothed), max(SPATIAL_COMPONENTS, segment_count))[1].numpy().T
    )
    scores = scores @ basis
    clustering = KMeans(segment_count, n_init=10, random_state=0).fit(smoothed @ basis)
    clusters = clustering.predict(_smooth_scores(scores, coordinates, radius, np.arange(len(scores))))
    for _ in range(REFINEMENT_ROUNDS if radius else 0):
        clusters = _reassign_pixels(scores, clusters, coordinates, radius)
    ranks = np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))
    segments = np.zeros(len(matrix), np.uint8)
    segments[pixels] = ranks[clusters] + 1
    return Segmentation(segments, _rank_ions(matrix, segments, offset))


def _check_settings(segment_count: int, radius: float) -> None:
    if not (2 <= segment_count <= MAX_SEGMENTS and 0 <= radius <= 100):
        raise InputError(
            f"expected 2 to {MAX_SEGMENTS} segments and a radius of 0 to 100, got {segment_count} and {radius}"
        )


def _compute_scores(matrix: PeakMatrix) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the principal component scores of the pixels with signal, their indices, and the logarithm's offset."""
    sample = matrix.read(sample_indices(len(matrix), SAMPLED_VALUES // max(1024, len(matrix.peaks))))
    blocks = [(slice(None), sample)] if len(sample) == len(matrix) else matrix.iterate_blocks()
    features = sample[sample.any(1)]
    offset = LOG_OFFSET * float(np.abs(features).mean())
    mean, components = compute_principal_components(torch.from_numpy(_compute_logarithms(features, offset)), COMPONENTS)
    scores, has_signal = np.empty((len(matrix), len(components)), np.float32), np.empty(len(matrix), bool)
    for block, rows in blocks:
        scores[block] = (_compute_logarithms(rows, offset) - mean.numpy()) @ components.numpy().T
        has_signal[block] = rows.any(1)
    return scores if has_signal.all() else scores[has_signal], np.flatnonzero(has_signal), offset


def _compute_logarithms(intensities: np.ndarray, offset: float) -> np.ndarray:
    return np.log(intensities.clip(0) + np.float32(offset))


def _smooth_scores(scores: np.ndarray, coordinates: np.ndarray, radius: float, rows: np.ndarray) -> np.ndarray:
    """Return the Gaussian-weighted mean of `scores` around each of `rows`, over the measured pixels with equal z."""
    smoothed = scores[rows]
    for plane in np.unique(coordinates[rows, 2]) if radius else ():
        members, targets = np.flatnonzero(coordinates[:, 2] == plane), np.flatnonzero(coordinates[rows, 2] == plane)
        cells = coordinates[:, :2] - coordinates[members, :2].min(0)
        x, y = cells[rows[targets]].T
        is_measured = ~np.isnan(to_pixel_map(np.ones((len(members), 1)), cells[members] + 1)[0])
        weights = ndimage.gaussian_filter(is_measured.astype(np.float32), radius, mode="constant")[y, x]
        for column in range(scores.shape[1]):
            grid = np.zeros(is_measured.shape, np.float32)
            grid[cells[members, 1], cells[members, 0]] = scores[members, column]
            smoothed[targets, column] = ndimage.gaussian_filter(grid, radius, mode="constant")[y, x] / weights
    return smoothed


def _reassign_pixels(scores: np.ndarray, clusters: np.ndarray, coordinates: np.ndarray, radius: float) -> np.ndarray:
    """Return the clusters under a Gaussian model with one pooled variance and a dense CRF."""
    clusters = np.unique(clusters, return_inverse=True)[1]
    if not clusters.any():
        return clusters
    centroids = np.stack([scores[clusters == cluster].mean(0) for cluster in range(clusters.max() + 1)])
    variance = np.square(scores - centroids[clusters]).mean() + 1e-6 * scores.var()
    logits = (scores @ centroids.T - np.square(centroids).sum(1) / 2) / variance
    return np.asarray(ApplyPixelCRF(CRF_WEIGHT, radius)(special.softmax(logits, 1), coordinates)).argmax(1)


def _rank_ions(matrix: PeakMatrix, segments: np.ndarray, offset: float) -> list[dict[str, Any]]:
    """Compare a sample of each segment with the other segments. The effect size is Cohen's d of the logarithms."""
    statistics, sizes = [], np.bincount(segments)[1:]
    for segment, size in enumerate(sizes, 1):
        rows = matrix.read(np.flatnonzero(segments == segment)[sample_indices(size, PIXELS_PER_SEGMENT)])
        logarithms = _compute_logarithms(rows, offset)
        statistics.append([rows.mean(0), logarithms.mean(0), logarithms.var(0)])
    means, log_means, variances = np.array(statistics, float).transpose(1, 0, 2)
    std, ions = np.sqrt(np.average(variances, 0, sizes)) + 1e-3, []
    for index in range(len(sizes)) if len(sizes) > 1 else ():
        other_sizes = sizes * (np.arange(len(sizes)) != index)
        effects = (log_means[index] - np.average(log_means, 0, other_sizes)) / std
        other_means = np.average(means, 0, other_sizes)
        for peak in (peak for peak in np.argsort(-effects)[:TOP_IONS] if effects[peak] > 0):
            fold = round(float(means[index, peak] / other_means[peak]), 2) if other_means[peak] > 0 else np.nan
            ion = {
                "mz": round(float(matrix.peaks.mz[peak]), 5),
                "fold": fold,
                "effect_size": round(float(effects[peak]), 2),
            }
            ions.append({"segment": f"segment_{index + 1}", **ion})
    return ions


def segment_sections(
    sources: Sources,
    output_dir: StrPath,
    segment_count: int = 4,
    radius: float = 1.0,
    center_sections: bool = False,
    **options: Any,
) -> Segmentation:
    """Run `segment_peak_matrix`, and write each section's map and pixel table, ``ions.csv`` and ``cases.csv``.

    Args:
        sources: imzML files, directories or data lists.
        output_dir: the directory for the results; created if missing.
        segment_count: see `segment_peak_matrix`.
        radius: see `segment_peak_matrix`.
        center_sections: see `segment_peak_matrix`.
        options: passed to `PeakMatrix`.
    """
    _check_settings(segment_count, radius)
    suffixes = ("labels.csv", "segments.png", "segments.tif")
    names = ["cases.csv", "ions.csv", *(f"{case['name']}_{end}" for case in read_sections(sources) for end in suffixes)]
    with claim_folder(output_dir) as directory:
        refuse_to_overwrite(directory / name for name in names)
        matrix = PeakMatrix(sources, **options)
        result, cases = segment_peak_matrix(matrix, segment_count, radius, center_sections), []
        for index, case in enumerate(matrix.sections):
            pixels = matrix.section_indices == index
            _write_section(directory / case["name"], result.segments[pixels], matrix.coordinates[pixels])
            image = Path(os.path.relpath(case["image"].resolve(), directory.resolve())).as_posix()
            groups = {key: case[key] for key in ("patient", "lab") if key in case}
            cases.append({"image": image, "label": f"{case['name']}_labels.csv", **groups})
        write_csv(directory / "ions.csv", result.ions, ["segment", "mz", "fold", "effect_size"])
        write_csv(directory / "cases.csv", cases)
    return result


def _write_section(stem: Path, segments: np.ndarray, coordinates: np.ndarray) -> None:
    table = pd.DataFrame(coordinates, columns=["x", "y", "z"]).assign(segment=segments)
    table = table[table.segment > 0].drop_duplicates(["x", "y", "z"])  # a pixel table has one label per position
    coordinates = coordinates - (origin := choose_map_origin(coordinates)) + 1
    grid = np.zeros(compute_grid(coordinates)[1][::-1], np.uint8)
    grid[tuple((table[["x", "y", "z"]].to_numpy() - origin).T[::-1])] = table.segment
    is_3d = len(grid) > 1
    write_segment_map(Path(f"{stem}_segments.{'tif' if is_3d else 'png'}"), grid if is_3d else grid[0])
    table["label"] = "segment_" + table.segment.astype(str)
    with atomic_write(f"{stem}_labels.csv") as temporary_path:
        table[[*"xyz"[: 2 + is_3d], "label"]].to_csv(temporary_path, index=False)
