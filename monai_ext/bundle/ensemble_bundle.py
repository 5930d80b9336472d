"""Combine the folds of a cross-validation into one bundle that predicts with their ensemble."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.bundle.card import write_card
from monai_ext.bundle.config_format import write_config
from monai_ext.bundle.location import METADATA, WEIGHTS, list_members, read_config, read_metadata
from monai_ext.bundle.provenance import DATA_LICENSE
from monai_ext.bundle.run_directory import COPIED_FILES
from monai_ext.bundle.split_record import SPLIT_FILE, read_split
from monai_ext.data import atomic_write, refuse_to_overwrite, write_json
from monai_ext.utils.builtin_bundles import CALIBRATION

BUNDLE_PATHS = ("configs", "models", "docs/README.md", "LICENSE", SPLIT_FILE)


def check_bundle_paths(directory: Path) -> None:
    """Reject a directory in which `write_ensemble_bundle` would replace files that it did not write."""
    if not ((directory / METADATA).is_file() and list_members(directory)):
        refuse_to_overwrite([directory / name for name in BUNDLE_PATHS], "choose another output directory")


def write_ensemble_bundle(directory: Path, runs: Sequence[Path], results: Mapping[str, Any]) -> None:
    """Write the first run's model to `directory`, with the other `runs`, its subdirectories, as further members.

    Nothing is written for a bundle whose predictions cannot be averaged.
    """
    first_run = runs[0]
    configs = {name: read_config(first_run, name) for name in ("inference", "evaluate")}
    if "ensemble" not in configs["inference"]:
        return
    # The metadata is written first, so that a resumed job may overwrite these files; the weights are written last.
    metadata, split = read_metadata(first_run), read_split(first_run)
    metadata["monai_ext"]["members"] = [run.name for run in runs[1:]]
    metadata["eval_metrics"] = {name: value for name, value in results["scores"].items() if value is not None}
    write_json(directory / METADATA, metadata)
    # Every case is in the training set of some member.
    write_json(directory / SPLIT_FILE, split | {"train": split["train"] + split["val"], "val": []})
    members = {**configs["inference"]["evaluator"]["ensemble"], "runs": [], "config": "evaluate"}
    configs["evaluate"]["evaluator"]["ensemble"] = members
    for name, config in configs.items():
        if "needs_probabilities" in config:
            config["needs_probabilities"] = True
        write_config(directory, name, config)
    for name in (*COPIED_FILES, DATA_LICENSE, "configs/train.json"):
        _copy_file(first_run / name, directory / name)
    write_card(directory, results, {}, {})
    _copy_file(first_run / CALIBRATION, directory / CALIBRATION)
    _copy_file(first_run / WEIGHTS, directory / WEIGHTS)


def _copy_file(source: Path, destination: Path) -> None:
    if source.is_file():
        with atomic_write(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
