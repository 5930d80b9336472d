"""Leave-one-out on eight real volumes of a catheter in one phantom, against a Frangi filter with RANSAC.

The voxel size is unpublished. The volumes are given 0.5 mm, the default working spacing, and errors are in voxels.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.affines import apply_affine
from skimage.filters import frangi

from benchmarks._harness import get_data_directory, print_table
from benchmarks._needle_training import train_in_memory, train_on_brain_scans
from monai_ext.bundle import open_workflow, parse_settings
from monai_ext.bundle.weights import load_weights
from monai_ext.data import write_csv
from monai_ext.metrics import voxel_scores
from monai_ext.transforms import FitNeedled, LoadNeedleCase

SPACING = 0.5
AFFINE = np.diag([SPACING] * 3 + [1.0])
MAX_MASK_DISTANCE = 2.0  # voxels, from the middle of a detection to the mask
FRANGI_SIGMAS, FRANGI_PERCENTILES = ((1.0, 1.5), (1.5, 2.0, 2.5)), (99.5, 99.9, 99.95)
ARMS = ("frangi", "simulator", "real", "both")


def main(arguments: list[str]) -> None:
    """Print one row per arm."""
    parser = argparse.ArgumentParser("needle_catheter", description=__doc__)
    parser.add_argument("method", choices=["fcn", "triplanar"])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--output-dir", type=Path, default=Path("needle_accuracy"), help="as for needle_accuracy")
    parser.add_argument("--name", help="the run that is trained on the simulator; trained if missing")
    parser.add_argument("--steps", type=int, default=200, help="training steps per fold")
    parser.add_argument("--set", action="append", default=[], metavar="ID=VALUE", help="setting of the folds")
    options = parser.parse_args(arguments)
    cases, run = _write_cases(options.output_dir / "catheter"), options.output_dir / (options.name or options.method)
    settings = {"epochs": 1, "steps_per_epoch": options.steps, "harvested_fraction": 0.0, "phantom_backgrounds": 0}
    rows = []
    for arm in options.arms:
        if arm in ("simulator", "both"):
            train_on_brain_scans(options.method, run, None, {})
        if arm == "frangi":
            rows.append({"Arm": "frangi, best candidate", **summarize_scores(_score_frangi(cases))})
            continue
        if arm == "simulator":
            workflow = open_workflow(run, "evaluate", {"dataset_dir": _write_fold(cases, cases[0]), "subset": "all"})
            evaluator = workflow.parser.get_parsed_content("evaluator")
            load_weights(evaluator.network, run)
            items = [evaluator.process(case) for case in cases]
        else:
            overrides = settings | ({"simulated_share": 0.0} if arm == "real" else {}) | parse_settings(options.set)
            items = list(_predict_folds(options.method, cases, overrides, run if arm == "both" else None))
        fit_best = FitNeedled("pred", min_confidence=0, details=True)  # the baseline's rule: always report one
        best_items = [fit_best(item | {"pred": item["probabilities"]}) for item in items]
        for name, results in {arm: items, f"{arm}, best candidate": best_items}.items():
            rows.append({"Arm": name, **summarize_scores([score_detection(item) for item in results])})
    print_table(rows)


def score_detection(item: dict[str, Any]) -> dict[str, float]:
    """Score the most confident detection. The axis error is the mean distance of the label's two ends from its axis."""
    label, needles = item["label"].numpy()[0] > 0, item["all_needles"][0]
    scores = {"f1": voxel_scores(item["probabilities"].cpu().numpy()[0] > 0.5, label)["f1"], "axis_error": np.inf}
    is_on_mask = [
        np.linalg.norm(apply_affine(AFFINE, np.argwhere(label)) - needle.at(needle.length / 2), axis=1).min()
        <= MAX_MASK_DISTANCE * SPACING
        for needle in needles
    ]
    if needles and is_on_mask[0]:
        ends = np.stack([item["truth"].entry, item["truth"].tip])
        scores["axis_error"] = float(needles[0].locate(ends)[1].mean() / SPACING)
    return scores | {"false_positives": is_on_mask.count(False)}


def summarize_scores(scores: list[dict[str, float]]) -> dict[str, Any]:
    """Aggregate the results of `score_detection`."""
    errors = np.array([score["axis_error"] for score in scores])
    return {
        "Found": int(np.isfinite(errors).sum()),
        "Axis within 2 voxels": int((errors <= 2).sum()),
        "Voxel F1 of the map": float(np.mean([score["f1"] for score in scores])),
        "False positives": sum(score["false_positives"] for score in scores),
        "Axis errors": " ".join(f"{error:.1f}" for error in errors),
    }


def _write_cases(directory: Path) -> list[dict[str, Any]]:
    directory.mkdir(parents=True, exist_ok=True)
    source, cases = get_data_directory() / "catheter_us3d", []
    for mask in sorted(source.glob("*_mask.nii.gz")):
        name = mask.name.removesuffix("_mask.nii.gz")
        files = {"image": f"{name}.nii.gz", "label": mask.name}
        for file_name in files.values():
            voxels = np.asarray(nibabel.load(source / file_name).dataobj)  # type: ignore[attr-defined]
            nibabel.Nifti1Image(voxels, AFFINE).to_filename(directory / file_name)
        cases.append({key: directory.absolute() / file_name for key, file_name in files.items()} | {"patient": name})
    return cases


def _write_fold(cases: list[dict[str, Any]], held_out: dict[str, Any]) -> Path:
    """List the cases other than `held_out`. The one before it is for validation, which calibrates the confidence."""
    path, validation = held_out["image"].parent / "fold.csv", cases[cases.index(held_out) - 1]
    write_csv(
        path, [case | {"split": "val" if case is validation else "train"} for case in cases if case is not held_out]
    )
    return path


def _predict_folds(
    method: str, cases: list[dict[str, Any]], settings: dict[str, Any], init: Path | None
) -> Iterator[dict[str, Any]]:
    for case in cases:
        evaluator, _ = train_in_memory(method, _write_fold(cases, case), None, settings, init, calibrate=True)
        yield evaluator.process(case)


def _score_frangi(cases: list[dict[str, Any]]) -> list[dict[str, float]]:
    """Score the baseline with its best parameters on all eight volumes. It always reports its best candidate."""
    results: dict[tuple, list[dict[str, float]]] = {}
    for item in map(LoadNeedleCase(), cases):
        for sigmas in FRANGI_SIGMAS:
            response = frangi(item["image"].numpy()[0], sigmas, black_ridges=False)[None]
            for percentile in FRANGI_PERCENTILES:
                pred = item["image"].new_tensor(response > np.percentile(response, percentile))
                for check_echo in (False, True):
                    fit = FitNeedled("pred", min_confidence=0, check_echo=check_echo, details=True)
                    scores = score_detection(fit(item | {"pred": pred}))
                    results.setdefault((sigmas, percentile, check_echo), []).append(scores)
    return max(results.values(), key=lambda scores: list(summarize_scores(scores).values())[:3])
