"""The trainings that the needle benchmarks share."""

import time
from pathlib import Path
from typing import Any

from benchmarks._needle_data import write_training_list
from monai_ext.bundle import load_weights, open_workflow, train_bundle
from monai_ext.bundle.location import read_json
from monai_ext.bundle.running import list_preset_files
from monai_ext.engines import CaseEvaluator
from monai_ext.handlers.needle.calibration import NeedleCalibrator, fit_confidence_offset


def train_on_brain_scans(method: str, run: Path, preset: str | None, settings: dict[str, Any]) -> Path:
    """Train `run` with simulated needles in needle-free brain scans, unless it exists."""
    if not run.exists():
        start, scans = time.process_time(), write_training_list(run.parent)
        train_bundle(f"needle_us_{method}", scans, run, preset, {"needle_free": True} | settings)
        steps = read_json(run / "training.json")["steps"]
        print(f"{steps} steps in {(time.process_time() - start) / 60:.1f} CPU minutes, validation included.")
    return run


def train_in_memory(
    method: str,
    data: Path,
    preset: str | None,
    settings: dict[str, Any],
    init: Path | None = None,
    calibrate: bool = False,
) -> tuple[CaseEvaluator, int]:
    """Run a bundle's trainer without a run directory or validation. Return the evaluator and steps."""
    bundle = f"needle_us_{method}"
    workflow = open_workflow(bundle, "train", settings | {"dataset_dir": data}, list_preset_files(bundle, preset))
    workflow.parser["train#handlers"] = [
        {"_target_": "monai_ext.handlers.EpochSeeder", "seed": "@seed"},
        {"_target_": "monai_ext.handlers.TimeBudget", "minutes": "@minutes"},
        {"_target_": "monai_ext.handlers.WarmupDecaySchedule", "optimizers": "@optimizers"},
        *(handler for handler in workflow.parser["train#handlers"] if handler["_target_"].endswith("Harvester")),
    ]
    workflow.initialize()
    if init:
        load_weights(workflow.parser.get_parsed_content("network_def"), init)
    workflow.trainer.run()
    get_component = workflow.parser.get_parsed_content
    if calibrate:
        network, load = get_component("network_def").eval(), get_component("labelled_preprocessing")
        calibrator = NeedleCalibrator(get_component("split")["val"], load, network, get_component("inferer"), "", {})
        offset = fit_confidence_offset(*calibrator.measure_confidences(network))
        get_component("fit").transform.confidence_offset = offset
    return get_component("validate#evaluator"), workflow.trainer.state.iteration
