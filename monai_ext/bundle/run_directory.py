"""The output directory of a training run, which is itself a complete bundle."""

import importlib.metadata
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.bundle.card import write_card
from monai_ext.bundle.config_format import write_config
from monai_ext.bundle.config_tree import map_strings
from monai_ext.bundle.context import get_running_config
from monai_ext.bundle.derived_configs import check_preprocessing, derive_config
from monai_ext.bundle.location import (
    FORMAT_VERSION,
    METADATA,
    WEIGHTS,
    check_format,
    read_config,
    read_json,
    read_metadata,
)
from monai_ext.bundle.provenance import DATA_LICENSE, read_inherited_terms
from monai_ext.bundle.running import execute_workflow, open_workflow
from monai_ext.bundle.settings import escape_config, escape_metadata
from monai_ext.bundle.weights import load_tensors, save_tensors
from monai_ext.data import InputError, write_json, write_text
from monai_ext.utils.files import StrPath, remove_partial_files
from monai_ext.utils.paths import is_visible

__all__ = ["RunFolder"]

logger = logging.getLogger(__name__)

# The ids that hold local paths, each with a machine-independent value.
PATH_IDS = {
    "bundle_root": {"_target_": "monai_ext.bundle.own_root"},
    "output_dir": "output",
    "dataset_dir": None,
    **dict.fromkeys(("cache_dir", "slide_dir", "feature_dir", "encoder_weights")),
    "init": "@bundle_root",
}
# These belong to one invocation, not to the model, so a run keeps its bundle's values for them.
INVOCATION_IDS = (*PATH_IDS, "mpp", "series", "needle_free", "device", "resume", "simulated", "network")
_PRIVATE_IDS = ("reference",)  # paths that only an unfinished run needs
_MUTABLE_ON_RESUME = ("init", "minutes", "epochs", "learning_rate", "num_workers", "cuda_graph", "val_interval")
COPIED_FILES = ("LICENSE", "configs/logging.conf", "configs/multi_gpu_train.json")
MIN_GAIN = 0.002  # the score improvement that enables an optional postprocessing step


class RunFolder:
    """Stores a run's checkpoint, and writes its configs, metadata and model card. A train config instantiates it.

    Args:
        path: the run directory.
        bundle_root: the directory of the bundle being trained.
        resume: continue an existing run in `path`. If False, an existing run is rejected.
    """

    def __init__(self, path: StrPath, bundle_root: StrPath, resume: bool = False) -> None:
        self.path = Path(str(path)).absolute()
        self.source = Path(bundle_root)
        self.resume = resume
        self.checkpoint_path = self.path / "checkpoint.pt"
        self.config = get_running_config()

    def check(self) -> None:
        """Reject a directory that contains anything but the run to resume, and preprocessing that inference lacks."""
        check_preprocessing(self._build_train_config(), read_config(self.source, "inference"))
        if self.checkpoint_path.exists():
            if not self.resume:
                raise InputError(f"{self.path}: already contains a run; add --resume, or choose another directory")
            if exports := [path for path in (self.path / "models").glob("model.*") if path != self.path / WEIGHTS]:
                raise InputError(f"{exports[0]}: would no longer match the run's weights; move it away to resume")
        elif self.path.is_dir() and any(is_visible(entry.name) for entry in self.path.iterdir()):
            raise InputError(f"{self.path}: is not empty and contains no run to resume; choose another directory")

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        """Replace the checkpoint atomically."""
        content = {"format_version": FORMAT_VERSION, "config": self._build_train_config(), **state}
        save_tensors(content, self.checkpoint_path)

    def load_checkpoint(self, resolved: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the checkpoint, or None if there is none. A changed setting raises `InputError`, unless mutable."""
        if not self.checkpoint_path.exists():
            return None
        checkpoint = load_tensors(self.checkpoint_path)
        check_format(self.checkpoint_path, checkpoint.get("format_version"))
        for key, value in self._build_train_config().items():
            previous_value = checkpoint["config"].get(key)
            if value != previous_value and key not in (*_MUTABLE_ON_RESUME, *resolved):
                change = f"{key} changed" if isinstance(value, dict) else f"{key} was {previous_value!r}, not {value!r}"
                raise InputError(
                    f"{self.path}: cannot resume with other settings ({change}); use --init to fine-tune it"
                )
        return checkpoint

    def inherit_licence(self, init: Path) -> None:
        """Copy the license terms of the bundle `init`, which provides the initial weights, into the run."""
        if terms := read_inherited_terms(init, self.source):
            write_text(self.path / DATA_LICENSE, terms)

    def write_bundle(self, resolved: Mapping[str, Any], metadata: Mapping[str, Any], finished: bool = False) -> None:
        """Write the configs with the `resolved` ids as plain values, and the bundle's metadata updated."""
        for subdirectory in ("configs", "models", "docs"):
            remove_partial_files(self.path / subdirectory)
        initial_train = read_config(self.source, "train")
        train = self._build_train_config() | escape_config(resolved)
        for name in ("inference", "evaluate"):
            derived = derive_config(read_config(self.source, name), train, initial_train, resolved.keys(), _PRIVATE_IDS)
            write_config(self.path, name, derived)
        train |= {key: None for key in _PRIVATE_IDS if finished and key in train}
        train["init"] = "@bundle_root"  # training a run fine-tunes it
        write_config(self.path, "train", train)
        for name in COPIED_FILES:
            if (self.source / name).is_file():
                write_text(self.path / name, (self.source / name).read_text(encoding="utf-8"))
        content = read_metadata(self.source)
        for stale_key in ("eval_metrics", "data_source"):
            content.pop(stale_key, None)
        content.get("monai_ext", {}).pop("members", None)  # a run trains the first member of an ensemble only
        content.get("monai_ext", {}).pop("origin", None)  # `metadata` has the run's own
        for key, package in {"monai_version": "monai", "pytorch_version": "torch", "numpy_version": "numpy"}.items():
            content[key] = importlib.metadata.version(package)
        write_json(self.path / METADATA, merge_metadata(content, escape_metadata(metadata)))

    def finish(
        self,
        cases: Sequence[dict],
        resolved: Mapping[str, Any],
        metadata: Mapping[str, Any],
        choices: Mapping[str, Sequence[str]],
        facts: Mapping[str, Any],
        device: object,
    ) -> None:
        """Evaluate the selected weights with the run's evaluate config, decide the `choices`, and write the card.

        Args:
            cases: the validation cases.
            resolved: see `write_bundle`.
            metadata: see `write_bundle`.
            choices: for each Boolean setting, the names of the scores with it enabled and disabled. It is enabled if
                that improves the score by more than `MIN_GAIN`.
            facts: the training summary for the model card.
            device: the device for the evaluation.
        """
        results = self._evaluate_weights(cases, resolved, metadata, device)
        scores = results["scores"]
        decisions = {}
        for key, (enabled_name, disabled_name) in choices.items():
            enabled, disabled = scores[enabled_name] or 0, scores[disabled_name] or 0
            decisions[key] = enabled - disabled > MIN_GAIN
            logger.info(
                "%s is %s: %s %.3f, %s %.3f.", key, decisions[key], enabled_name, enabled, disabled_name, disabled
            )
        if any(resolved[key] != value for key, value in decisions.items()):
            resolved = {**resolved, **decisions}
            results = self._evaluate_weights(cases, resolved, metadata, device)
        eval_metrics = {name: value for name, value in results["scores"].items() if value is not None}
        self.write_bundle(resolved, {**metadata, "eval_metrics": eval_metrics}, finished=True)
        write_card(self.path, results, resolved, facts)

    def _evaluate_weights(
        self, cases: Sequence[dict], resolved: Mapping[str, Any], metadata: Mapping[str, Any], device: object
    ) -> dict[str, Any]:
        self.write_bundle(resolved, metadata)
        output = self.path / "validation"
        shutil.rmtree(output, ignore_errors=True)
        settings = {"dataset_dir": self.path, "output_dir": output, "device": device, "subset": "all"}
        workflow = open_workflow(self.path, "evaluate", settings)
        workflow.parser["cases"] = {"_target_": lambda: cases}  # a component, so that MONAI parses no case name
        execute_workflow(workflow)
        return read_json(output / "metrics.json")

    def _build_train_config(self) -> dict[str, Any]:
        initial_train = read_config(self.source, "train")
        invocation_defaults = {key: initial_train[key] for key in INVOCATION_IDS if key in initial_train}
        return map_strings(str, self.config | invocation_defaults)  # MONAI's CLI passes tuples; JSON has lists


def merge_metadata(content: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Return `content` with `update` applied recursively. A ``channel_def`` is replaced as a whole."""
    merged = dict(content)
    for key, value in update.items():
        is_section = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key != "channel_def"
        merged[key] = merge_metadata(merged[key], value) if is_section else value
    return merged
