"""Load and save weights as plain tensors, never as pickled objects."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.networks import copy_model_state

from monai_ext.bundle.context import get_running_config
from monai_ext.bundle.location import (
    WEIGHTS,
    find_bundle,
    list_members,
    read_extension_metadata,
    read_json,
    read_metadata,
)
from monai_ext.bundle.running import disable_logger, open_workflow
from monai_ext.data import InputError, atomic_write, reading
from monai_ext.engines import CaseEvaluator
from monai_ext.utils.files import StrPath
from monai_ext.utils.state_dicts import extract_state_dict

__all__ = ["load_ensemble", "load_network", "load_weights", "start_from", "warn_if_simulated"]

logger = logging.getLogger(__name__)
JOB_IDS = ("bundle_root", "dataset_dir", "output_dir", "resume", "ensemble")
MIN_COPIED_FRACTION = 0.9


def save_tensors(content: Any, path: Path) -> None:
    """Call `torch.save` atomically, through a Python file object so that a full disk raises `OSError`."""
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)


def load_tensors(path: Path) -> Any:
    """Load `path` on the CPU with ``weights_only``, which executes no code from the file."""
    with reading(path, "PyTorch weights"):
        return torch.load(path, map_location="cpu", weights_only=True)


def find_weights(bundle: StrPath) -> Path:
    """Return the weights file of `bundle`. If there is none, raise an `InputError` that explains how to train."""
    root = find_bundle(bundle)
    if (root / WEIGHTS).is_file():
        return root / WEIGHTS
    if (root / "checkpoint.pt").is_file():
        raise InputError(f"{root}: training stopped before any weights were validated; continue with --resume")
    raise InputError(
        f"{root.name}: has no weights. Train with 'monai-ext train {root.name} DATA -o RUN', then use RUN as the bundle"
    )


def find_weights_file(source: StrPath) -> Path:
    """Return `source` if it is a file, or else the weights file of the bundle that it names."""
    return Path(source) if Path(source).is_file() else find_weights(source)


def load_weights(network: torch.nn.Module, bundle_root: StrPath) -> None:
    """Load the weights of `bundle_root` into `network` with strict key matching, and set it to evaluation mode."""
    read_metadata(bundle_root)  # checks the format version
    path = find_weights(bundle_root)
    weights = extract_state_dict(load_tensors(path), network.state_dict(), path)
    try:
        network.eval().load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path}: does not match the configured network; check for overridden sizes") from error


def load_network(bundle: StrPath) -> torch.nn.Module:
    """Return the network of `bundle` with its trained weights, on the CPU and in evaluation mode."""
    workflow = open_workflow(bundle, "inference", {"device": "cpu"})
    workflow.initialize()
    load_weights(workflow.network_def, bundle)
    return workflow.network_def


def warn_if_simulated(bundle_root: StrPath) -> None:
    """Log a warning if the run `bundle_root` was trained on simulated data."""
    if read_extension_metadata(bundle_root).get("simulated"):
        logger.warning("These weights were trained on simulated data; their scores do not apply to real images.")


def start_from(network: torch.nn.Module, source: StrPath) -> None:
    """Copy weights from the bundle or file `source` into `network`, except layers whose shape differs."""
    path = find_weights_file(source)
    weights = extract_state_dict(load_tensors(path), network.state_dict(), path)
    with disable_logger(copy_model_state.__module__):
        _, copied, skipped = copy_model_state(network, weights)
    sizes = {name: tensor.numel() for name, tensor in network.state_dict().items()}
    if sum(sizes[name] for name in copied) < MIN_COPIED_FRACTION * sum(sizes.values()):
        raise InputError(f"{path}: is for a different network; use the preset and sizes that it was trained with")
    logger.info("Starting from %s%s.", source, f", except {', '.join(skipped)}" if skipped else "")


def load_ensemble(
    runs: Sequence[StrPath],
    bundle_root: StrPath,
    device: torch.device | str,
    config: str = "inference",
    shared_items: Mapping[str, Any] | None = None,
) -> list[CaseEvaluator]:
    """Return an evaluator with loaded weights for each of `runs`, and for each ensemble member of any of the bundles.

    Args:
        runs: additional runs, which must predict the same classes as `bundle_root`.
        bundle_root: the directory of the primary bundle.
        device: the device for the networks.
        config: ``inference``, or ``evaluate`` to preprocess labeled cases.
        shared_items: config items, by ID, that describe the inputs and therefore replace those of every run.
    """
    evaluators = []
    additional_runs = [member for run in runs for member in (run, *list_members(run))]
    members = list_members(bundle_root)
    overrides = _find_overrides(bundle_root, config) if members else {}
    for run in [*members, *additional_runs]:
        expected_classes, actual_classes = (_read_class_names(bundle) for bundle in (bundle_root, run))
        if expected_classes != actual_classes:
            raise InputError(
                f"{run}: cannot join the ensemble: expected classes {expected_classes}, got {actual_classes}"
            )
        workflow = open_workflow(run, config, {"device": device})
        workflow.parser.update(overrides if run in members else {})
        workflow.parser.update(dict(shared_items or {}))
        workflow.parser["evaluator#ensemble"] = []  # its members are in this list already
        workflow.parser["needs_probabilities"] = True  # otherwise a member might return class indices
        workflow.initialize()
        load_weights(workflow.network_def, run)
        evaluators.append(workflow.evaluator)
    return evaluators


def _find_overrides(bundle_root: StrPath, config: str) -> dict[str, Any]:
    """Return the items that the running job has overridden, except those that select its inputs and outputs."""
    stored = read_json(find_bundle(bundle_root) / "configs" / f"{config}.json")
    return {key: item for key, item in get_running_config().items() if key not in JOB_IDS and item != stored.get(key)}


def _read_class_names(bundle: StrPath) -> list[str]:
    return list(read_metadata(bundle)["network_data_format"]["outputs"]["pred"].get("channel_def", {}).values())
