"""Measure the effect of JPEG 2000 compression on tumor detection: the three scenarios of the thesis, section 3.4."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.bundle.location import FORMAT_VERSION
from monai_ext.bundle.results import RESULT_FILES, write_result_files
from monai_ext.bundle.running import Settings, list_preset_files, open_workflow, train_bundle, unwrap_input_errors
from monai_ext.bundle.weights import load_weights
from monai_ext.data import InputError, claim_folder, refuse_to_overwrite, sample_patches
from monai_ext.inferers import PatchProbabilityInferer
from monai_ext.metrics import binary_scores, bootstrap_intervals
from monai_ext.transforms import JPEG2000Compress
from monai_ext.transforms.metastasis.jpeg2000 import THESIS_RATIOS, compute_pooled_ratio
from monai_ext.utils.files import StrPath
from monai_ext.utils.progress import track_progress
from monai_ext.visualize import Report
from monai_ext.visualize.metastasis import plot_compression_curves, plot_compression_scores

__all__ = ["highest_safe_ratio", "run_compression_study"]

logger = logging.getLogger(__name__)


@unwrap_input_errors()
def run_compression_study(
    bundle: StrPath,
    data: StrPath | None,
    output: StrPath,
    ratios: Sequence[float] = THESIS_RATIOS,
    shared_ratio: float = 48,
    max_f1_drop: float = 0.03,
    preset: str | None = None,
    settings: Settings = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train one run per ratio, score the scenarios on held-out patches, and return the study's ``metrics.json``.

    Scenario 1 trains without compression, 2 at the ratio of each test, and 3 at `shared_ratio`. The patches come
    from the cases marked ``test``, or else from the validation patients, which are not used for model selection.

    Args:
        bundle: ``lymph_node_metastasis_wsi``, or a run of it.
        data: a data list or directory of slides or patches.
        output: the directory for the runs, ``metrics.json``, ``metrics.csv`` and ``report.html``.
        ratios: the compression ratios to test. 1 is always included.
        shared_ratio: the training ratio of scenario 3.
        max_f1_drop: the `max_drop` of `highest_safe_ratio`.
        preset: the training preset.
        settings: config overrides for each training run.
        resume: skip the completed runs, and resume the incomplete one.
    """
    if data is None:
        raise InputError("dataset_dir is not set: specify the data with --dataset_dir")
    codecs = {ratio: JPEG2000Compress(ratio) for ratio in (1, *ratios)}
    ratios, settings = sorted(codecs), {**(settings or {}), "select": False}
    training_ratios = sorted({*ratios, JPEG2000Compress(shared_ratio).ratio})
    runs = {ratio: Path(str(output), f"ratio_{ratio:g}") for ratio in training_ratios}
    patches, load = _sample_test_patches(bundle, data, preset, settings)
    table = {column: np.array([patch[column] for patch in patches]) for column in ("patient", "label")}
    with claim_folder(output) as output_directory:
        if not resume:
            existing_outputs = [*runs.values(), *(output_directory / name for name in RESULT_FILES)]
            refuse_to_overwrite(existing_outputs, "choose another output directory, or add --resume true to continue")
        for ratio, run in runs.items():
            # Resuming a finished run trains no step, but rejects other data or settings.
            logger.info("Training at %g:1.", ratio)
            train_bundle(bundle, data, run, preset, {**settings, "jpeg2000_ratio": ratio, "resume": resume})
        scenarios: dict[int, dict[float, np.ndarray]] = {1: {}, 2: {}, 3: {}}
        rows, models = [], {ratio: _load_model(run) for ratio, run in runs.items()}
        for ratio in ratios:
            ratio_by_scenario = {1: 1, 2: ratio, 3: shared_ratio}
            scenario_models = {trained_at: models[trained_at] for trained_at in ratio_by_scenario.values()}
            probabilities, actual_ratio = _predict_patches(scenario_models, patches, load, codecs[ratio])
            for scenario, trained_at in ratio_by_scenario.items():
                scenarios[scenario][ratio] = probabilities[trained_at]
                row = {"scenario": scenario, "trained_at": trained_at, "ratio": ratio, "ratio_reached": actual_ratio}
                rows.append(row | _compute_scores({**table, "probability": probabilities[trained_at]}))
        rows.sort(key=lambda row: row["scenario"])
        return _write_results(output_directory, rows, table, scenarios, max_f1_drop)


def highest_safe_ratio(f1: Mapping[float, float], reference: float, max_drop: float = 0.03) -> float | None:
    """Return the highest ratio up to which every `f1` is at least `reference` - `max_drop`, or None if there is none.

    >>> highest_safe_ratio({1: 0.956, 24: 0.927, 32: 0.908, 48: 0.93}, reference=0.956)
    24
    """
    safe_ratio = None
    for ratio in sorted(f1):
        if not f1[ratio] >= reference - max_drop:
            break
        safe_ratio = ratio
    return safe_ratio


def _sample_test_patches(
    bundle: StrPath, data: StrPath, preset: str | None, settings: Mapping
) -> tuple[list[dict], Any]:
    parser = open_workflow(bundle, "train", {**settings, "dataset_dir": data}, list_preset_files(bundle, preset)).parser
    get_component = parser.get_parsed_content
    cases = [case for case in get_component("cases") if case.get("split") == "test"] or get_component("split")["val"]
    mpp, size = get_component("model_mpp"), get_component("patch_size")
    patches = sample_patches(cases, mpp, size, get_component("validation_patches"), get_component("label_rule"))
    if len({patch["label"] for patch in patches}) < 2:
        raise InputError(f"{data}: the held-out split must contain both normal and tumor patches")
    return patches, get_component("load_patch")


def _load_model(run: Path) -> tuple[Any, torch.device]:
    get_component = open_workflow(run, "inference").parser.get_parsed_content
    load_weights(get_component("network_def"), run)
    return get_component("network_def").to(get_component("device")), get_component("device")


@torch.no_grad()
def _predict_patches(
    models: Mapping[float, tuple], patches: Sequence[dict], load: Any, codec: JPEG2000Compress
) -> tuple[dict[float, np.ndarray], float]:
    """Return each model's tumor probabilities for `patches` after compression by `codec`, and the actual ratio."""
    probabilities, actual_ratios = {training_ratio: np.zeros(len(patches)) for training_ratio in models}, []
    inferer = PatchProbabilityInferer()
    for index, patch in enumerate(track_progress(patches, f"Testing at {codec.ratio:g}:1")):
        image, ratio = codec.compress(load(patch)["image"])
        actual_ratios.append(ratio)
        for training_ratio, (network, device) in models.items():
            probabilities[training_ratio][index] = inferer(torch.as_tensor(image)[None].to(device), network)[0, 1]
    return probabilities, compute_pooled_ratio(actual_ratios)


def _compute_scores(table: Mapping[str, np.ndarray]) -> dict[str, float]:
    def score_table(resampled: Mapping[str, np.ndarray]) -> dict[str, float]:
        return binary_scores(resampled["label"], resampled["probability"])

    scores, intervals = score_table(table), bootstrap_intervals(score_table, table)
    row: dict[str, float] = {}
    for name in ("f1", "auc"):
        low, high = intervals.get(name, (np.nan, np.nan))
        row |= {name: scores[name], f"{name}_low": low, f"{name}_high": high}
    return row


def _write_results(
    output_directory: Path, rows: list[dict], table: Mapping[str, np.ndarray], scenarios: dict, max_f1_drop: float
) -> dict[str, Any]:
    scores, descriptions = {}, {}
    training_descriptions = "without compression", "at the ratio of each test", f"at {rows[-1]['trained_at']:g}:1"
    for scenario, training in zip(scenarios, training_descriptions, strict=True):
        name = f"highest_safe_ratio_{scenario}"
        f1 = {row["ratio"]: row["f1"] for row in rows if row["scenario"] == scenario}
        scores[name] = highest_safe_ratio(f1, rows[0]["f1"], max_f1_drop) or np.nan
        descriptions[name] = f"Scenario {scenario}: trained {training}."
    notes = [
        f"{len(table['label'])} held-out patches of {len(set(table['patient']))} patients.",
        f"A ratio is safe if, up to it, F1 stays within {max_f1_drop:g} of training and testing without compression.",
    ]
    figures = {
        "F1 and AUC, with 95% intervals": plot_compression_scores(rows),
        "Precision and recall": plot_compression_curves(table["label"], scenarios),
    }
    content = {"format_version": FORMAT_VERSION, "scores": scores, "notes": notes, "ratios": rows}
    report = Report("JPEG 2000 study", notes, scores, {}, descriptions, figures, {"Ratios": rows})
    write_result_files(output_directory, rows, report, content)
    return content
