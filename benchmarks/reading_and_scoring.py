"""Time readers, metrics and the report at a typical size and at ten times that, against MONAI or scikit-learn."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import metrics as monai_metrics
from monai.transforms import LoadImage
from PIL import Image
from scipy import ndimage
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks._harness import print_growth, time_interleaved
from monai_ext import metrics
from monai_ext.bundle import write_results
from monai_ext.data import read_cases, read_inputs, split_cases, write_csv
from monai_ext.phantoms import histology_phantom, volume_phantom
from monai_ext.transforms import LoadScan

Jobs = dict[str, Callable[[], object]]


def _make_volume(factor: int) -> tuple[np.ndarray, np.ndarray]:
    """Make an image and a mask of 590,000 voxels times `factor`."""
    image, label = volume_phantom((2, 2, 2))
    zoom = (32 * factor) ** (1 / 3)
    image = ndimage.zoom(image, zoom, order=0)
    return image + np.random.default_rng(0).integers(20, size=image.shape, dtype=np.int16), ndimage.zoom(
        label, zoom, order=0
    ) > 0


def make_image_jobs(extension: str, directory: Path, factor: int) -> Jobs:
    Image.fromarray(np.moveaxis(np.tile(histology_phantom(512).image, (factor, 1)), 0, -1)).save(
        directory / f"a{extension}"
    )
    return _make_loader_jobs(directory / f"a{extension}")


def make_volume_jobs(extension: str, directory: Path, factor: int) -> Jobs:
    nibabel.Nifti1Image(_make_volume(factor)[0], np.eye(4)).to_filename(directory / f"a{extension}")
    return _make_loader_jobs(directory / f"a{extension}")


def _make_loader_jobs(path: Path) -> Jobs:
    return {"ours": partial(LoadScan(), path), "peer": partial(LoadImage(ensure_channel_first=True), path)}


def make_listing_jobs(source: str, directory: Path, factor: int) -> Jobs:
    rows = []
    for index in range(1000 * factor):
        rows.append({key: f"{key}s/case{index // 5}_{index % 5}.png" for key in ("image", "label")})
        for file in rows[-1].values():
            (directory / file).parent.mkdir(exist_ok=True)
            (directory / file).write_text(file)
    if source == "inputs":
        return {"ours": partial(read_inputs, directory / "images")}
    if source:
        write_csv(directory / source, rows)
    return {"ours": lambda: split_cases(read_cases(directory / source))}


def make_mask_score_jobs(score_type: str, _directory: Path, factor: int) -> Jobs:
    label = _make_volume(factor)[1]
    pair = np.roll(label, 2, 0), label
    batches = [torch.from_numpy(mask)[None, None] for mask in pair]
    if score_type == "overlap":
        peers = [monai_metrics.compute_dice, monai_metrics.compute_iou]
    else:
        peers = [
            partial(monai_metrics.compute_hausdorff_distance, include_background=True, percentile=95),
            partial(monai_metrics.compute_surface_dice, class_thresholds=[2.0], include_background=True),
        ]
    return {
        "ours": partial(getattr(metrics, f"{score_type}_scores"), *pair),
        "peer": lambda: [metric(*batches) for metric in peers],
    }


def make_patch_score_jobs(_directory: Path, factor: int) -> Jobs:
    random = np.random.default_rng(0)
    labels = random.integers(2, size=30_000 * factor)
    scores = (labels + random.normal(size=len(labels)) + 3).clip(0, 7) / 7
    peer = lambda: (roc_auc_score(labels, scores), f1_score(labels, scores > 0.5))  # noqa: E731
    return {"ours": partial(metrics.binary_scores, labels, scores), "peer": peer}


def make_report_jobs(directory: Path, factor: int) -> Jobs:
    scoring, mask = metrics.SegmentationScoring(["background", "lesion"]), torch.ones(1, 4, 4)
    row = scoring.case({"pred": mask, "label": mask})
    rows = [{"name": str(index), "patient": str(index // 5), **row} for index in range(1000 * factor)]
    return {"ours": partial(write_results, directory, "Report", rows, scoring, {})}


JOBS: dict[str, Callable[[Path, int], Jobs]] = {
    "`LoadScan`, a 512 px PNG": partial(make_image_jobs, ".png"),
    "`LoadScan`, a 512 px JPEG": partial(make_image_jobs, ".jpg"),
    "`LoadScan`, 0.6 million voxels of NIfTI": partial(make_volume_jobs, ".nii"),
    "The same, gzipped": partial(make_volume_jobs, ".nii.gz"),
    "`read_cases` and the split, a directory of 1,000": partial(make_listing_jobs, ""),
    "The same from a CSV": partial(make_listing_jobs, "cases.csv"),
    "`read_inputs`, 1,000 files": partial(make_listing_jobs, "inputs"),
    "Dice and IoU, 0.6 million voxels": partial(make_mask_score_jobs, "overlap"),
    "HD95 and surface Dice": partial(make_mask_score_jobs, "surface"),
    "AUC and F1 of 30,000 patches": make_patch_score_jobs,
    "Intervals and report of 1,000 cases": make_report_jobs,
}


def time_jobs(make_jobs: Callable[[Path, int], Jobs], factor: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_dir:
        return time_interleaved(make_jobs(Path(temporary_dir), factor), repeats=3 if factor == 1 else 1)


def main(arguments: list[str]) -> None:
    print_growth({title: [time_jobs(make_jobs, 1), time_jobs(make_jobs, 10)] for title, make_jobs in JOBS.items()})
