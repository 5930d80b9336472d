"""Train a bundle's published presets, its default and a trivial baseline on real data, and score held-out patients.

A model is ``baseline``, ``default`` or a preset, and ``+no_dilation`` after it removes its dilation. The scores with
and without the contour or the CRF come from the same runs. The needle tasks are simulated.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from benchmarks import _trivial_baselines as baselines
from benchmarks._harness import get_data_directory, print_table
from benchmarks._metastasis_data import unpack_pcam, write_scored_slides
from benchmarks.spectra_accuracy import write_data_list
from benchmarks.volume_accuracy import prepare_case_list
from monai_ext.bundle import (
    Experiment,
    Variant,
    choose_device,
    find_bundle,
    open_workflow,
    parse_settings,
    run_experiment,
)
from monai_ext.data import read_table, write_csv
from monai_ext.phantoms import write_needle_phantoms

VALIDATION_COUNT = 8


class Task(NamedTuple):
    bundle: str
    prepare_data: Callable[[Path], Path]
    scores: Sequence[str]
    score_baseline: Callable | None
    presets: Sequence[str] = ("paper",)
    folds: int | None = None
    settings: Mapping[str, object] = MappingProxyType({})


def _get_segmentation_data(name: str) -> Callable[[Path], Path]:
    return lambda directory: prepare_case_list(name, directory)


def _write_patch_list(directory: Path, with_slides: bool = False) -> Path:
    """List PatchCamelyon for training and validation, and other patches of it or assembled slides as the test set."""
    sources = {
        "train": (unpack_pcam(directory / "large", "train", "pcam_large"), 4 if with_slides else 2),
        "val": (unpack_pcam(directory / "large", "valid", "pcam_large"), 12),
    }
    if not with_slides:
        sources["test"] = unpack_pcam(directory, "valid"), 1
    rows = [
        {"image": path, "label": path.parent.name, "patient": f"{split}_{index}", "split": split}
        for split, (source, step) in sources.items()
        for index, path in enumerate(sorted(source.glob("*/*.jpg"))[::step])
    ]
    if with_slides:
        slides = read_table(write_scored_slides(directory), {"image": (), "label": (), "split": ()}, "image").values()
        rows += [row | {"patient": row["image"].partition("_node")[0]} for row in slides if row["split"] == "test"]
    write_csv(directory / "cases.csv", rows)
    return directory / "cases.csv"


LESION_SCORES = ("dice_without_contour", "dice_with_contour")
TASKS = {
    "glioma": Task(
        "lesion_2d_segmentation", _get_segmentation_data("lgg_brain_mr"), LESION_SCORES, baselines.score_flair_threshold
    ),
    "nodules": Task(
        "lesion_2d_segmentation",
        _get_segmentation_data("lidc_nodule_ct"),
        LESION_SCORES,
        baselines.score_nodule_threshold,
    ),
    "salient": Task(
        "salient_object_segmentation",
        _get_segmentation_data("ecssd"),
        ("f1_without_contour", "f1_with_contour", "mae"),
        baselines.score_mean_mask,
    ),
    "hippocampus": Task(
        "volume_vnet_segmentation", _get_segmentation_data("msd_hippocampus"), ("dice",), baselines.score_mean_mask
    ),
    "patches": Task("lymph_node_metastasis_wsi", _write_patch_list, ("auc", "f1"), baselines.score_color_regression),
    "slides": Task(
        "lymph_node_metastasis_wsi",
        lambda directory: _write_patch_list(directory, with_slides=True),
        [f"{score}_{variant}" for score in ("dice", "froc") for variant in ("without_crf", "with_crf")],
        None,
    ),
    **{
        f"teeth_{model}": Task(
            f"teeth_{model}_segmentation",
            lambda directory: get_data_directory() / "dental" / "iosseg",
            ("tooth_iou", "identification"),
            baselines.score_nearest_vertices,
        )
        for model in ("instance", "semantic")
    },
    **{
        f"needle_{model}": Task(
            f"needle_us_{model}",
            lambda directory: write_needle_phantoms(directory / "phantoms", 50),
            ("network_f1", "f1", "found"),
            baselines.score_echo_threshold,
            presets,
            settings={"beam_axis": 1},
        )
        for model, presets in {"triplanar": ["paper"], "fcn": ["paper", "gabor"]}.items()
    },
    "spectra": Task(
        "msi_tumor_classification",
        lambda directory: write_data_list(directory, "breast_seldi"),
        ("balanced_accuracy", "auc"),
        baselines.score_nearest_mean_spectrum,
        ("pca_lda", "isotopenet", "dilationnet1", "dilationnet2", "bilstm"),
        folds=4,
    ),
}


def main(arguments: list[str]) -> None:
    """Print a table of the runs, and one of the models."""
    parser = argparse.ArgumentParser("paper_presets", description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("models", nargs="*", help="by default the baseline, the default and the published presets")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=float, help="the wall-clock budget of each run")
    budget.add_argument("--steps", type=int, help="the steps of each run; by default those of its config")
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds, counted from the setting seed")
    parser.add_argument("--set", action="append", default=[], metavar="ID=VALUE", help="a setting for every run")
    parser.add_argument("--keep", type=Path, help="directory in which to keep the runs and the report")
    options = parser.parse_args(arguments)
    logging.getLogger("monai_ext").setLevel(logging.ERROR)
    task = TASKS[options.task]
    models = options.models or ["baseline", "default", *task.presets]
    settings = {"device": str(choose_device(options.device)), "minutes": options.minutes, **task.settings}
    if options.steps:
        settings |= {"epochs": VALIDATION_COUNT, "steps_per_epoch": -(-options.steps // VALIDATION_COUNT)}
    settings |= parse_settings(options.set)
    print(f"{options.task}, {settings}", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, rows = Path(temporary_directory), []
        data = task.prepare_data(directory)
        if "baseline" in models and task.score_baseline:
            rows.append(_score_baseline(task, data))
        if variants := {model: _define_variant(model, task) for model in models if model != "baseline"}:
            experiment = Experiment(task.bundle, variants, options.task, task.scores, task.folds)
            results = run_experiment(experiment, data, options.keep or directory / "runs", options.seeds, (), settings)
            print_table([_format_scores(row, task) for row in results["runs"]])
            print()
            rows += results["variants"]
        print_table([_format_scores(row, task) for row in rows])


def _format_scores(row: dict, task: Task) -> dict:
    return row | {score: f"{row[score]:.4f}" for score in task.scores if row.get(score) is not None}


def _define_variant(model: str, task: Task) -> Variant:
    preset = model.removesuffix("+no_dilation")
    no_dilation = None if task.bundle == "msi_tumor_classification" else []
    return Variant(preset, {} if preset == model else {"network_def#dilations": no_dilation})


def _score_baseline(task: Task, data: Path) -> dict:
    """Score the baseline on the splits that the bundle uses."""
    start, scores = time.monotonic(), []
    for fold in [f"{index + 1}/{task.folds}" for index in range(task.folds)] if task.folds else [None]:
        settings = {"dataset_dir": data, "bundle_root": find_bundle(task.bundle), "fold": fold, **task.settings}
        get_component = open_workflow(task.bundle, "train", settings).parser.get_parsed_content
        split = get_component("split")
        held_out = [case for case in get_component("cases") if case.get("split") == "test"] or split["val"]
        scores.append(task.score_baseline(split["train"], held_out, get_component))
    return {"variant": "baseline", task.scores[0]: np.mean(scores), "seconds": round(time.monotonic() - start)}
