"""Run a bundle's configs through MONAI's `ConfigWorkflow`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ComponentLocator, ConfigParser, ConfigWorkflow

from monai_ext.bundle.config_tree import find_references
from monai_ext.bundle.location import (
    METADATA,
    check_required_modules,
    find_bundle,
    format_suggestion,
    get_config_path,
    list_presets,
    read_config,
    read_extension_metadata,
    read_json,
    read_metadata,
)
from monai_ext.bundle.settings import check_setting, escape_config
from monai_ext.data import InputError, find_input_error
from monai_ext.utils.files import StrPath

__all__ = ["evaluate_bundle", "infer_bundle", "open_workflow", "train_bundle"]

logger = logging.getLogger(__name__)
Settings = Mapping[str, Any] | None


class _BareNameLocator(ComponentLocator):
    """Scan MONAI's modules only for a bare name. For a dotted path, the scan takes 0.2 s and cannot find anything."""

    def get_component_module_name(self, name: str) -> list[str] | str | None:
        return None if "." in name else super().get_component_module_name(name)


@contextmanager
def disable_logger(name: str) -> Iterator[None]:
    """Disable the logger `name` within the context."""
    target_logger = logging.getLogger(name)
    was_disabled, target_logger.disabled = target_logger.disabled, True
    try:
        yield
    finally:
        target_logger.disabled = was_disabled


@contextmanager
def unwrap_input_errors() -> Iterator[None]:
    """Re-raise an `InputError` that MONAI has wrapped in a `RuntimeError`, which only names config items."""
    try:
        yield
    except RuntimeError as error:
        if input_error := find_input_error(error):
            raise input_error from input_error.__cause__
        raise


def open_workflow(bundle: StrPath, config: str, settings: Settings = None, overlays: Sequence[Path] = ()) -> Any:
    """Return the workflow of `config` (``train``, ``inference`` or ``evaluate``) with validated `settings`."""
    read_metadata(bundle)  # checks the format version
    if "dataset_dir" in (settings or {}):  # without data, a bundle can still be verified and exported
        check_required_modules(bundle)
    files = [get_config_path(find_bundle(bundle), config), *overlays]
    if config == "train":  # a setting such as "encoder" selects the preset of that name, if only that defines it
        files[1:1] = [
            path
            for name, path in list_presets(bundle).items()
            if name in (settings or {}) and name in read_json(path) and not any(name in read_json(f) for f in files)
        ]
    for file in files:
        read_json(file)  # MONAI's parse error would not name the file
    with disable_logger(ConfigWorkflow.__module__):  # it warns about the preset directory and the logging file
        workflow_type = "train" if config == "train" else "infer"
        workflow = ConfigWorkflow([str(file) for file in files], logging_file=False, workflow_type=workflow_type)
    workflow.parser.locator = _BareNameLocator()
    for key, value in (settings or {}).items():
        check_setting(workflow.parser.get(), key, value)
        workflow.parser[key] = escape_config(value)
    return workflow


def execute_workflow(workflow: ConfigWorkflow) -> ConfigParser:
    """Run a workflow as ``monai.bundle run`` does, and return its parser with the components it built."""
    with unwrap_input_errors():
        workflow.initialize()
        workflow.run()
        workflow.finalize()
    return workflow.parser


def list_preset_files(bundle: StrPath, preset: str | None) -> list[Path]:
    """Return the overlay files of `preset`, which is a preset name or a JSON path. The default preset has none."""
    presets = list_presets(bundle)
    if preset in (None, "default"):
        return []
    if preset not in presets and Path(preset).suffix == ".json":
        return [Path(preset)]
    if preset not in presets:
        raise InputError(f"{bundle}: has no preset '{preset}'{format_suggestion(preset, presets)}")
    return [presets[preset]]


def train_bundle(
    bundle: StrPath, data: StrPath, output: StrPath, preset: str | None = None, settings: Settings = None
) -> dict[str, Any]:
    """Train `bundle` on `data` in the run directory `output`, and return the validation ``metrics.json``.

    With the setting ``resume``, the run's stored configs are used, so its preset and settings need not be repeated.
    """
    overlays = list_preset_files(bundle, preset)
    if (settings or {}).get("resume") and Path(output, METADATA).is_file():
        bundle = output
    elif "simulated" in read_extension_metadata(bundle):  # only runs have this key
        _check_fine_tuning(bundle, settings or {})
    settings = {**(settings or {}), "dataset_dir": data, "output_dir": output}
    execute_workflow(open_workflow(bundle, "train", settings, overlays))
    return read_json(Path(output, "validation", "metrics.json"))


def _check_fine_tuning(run: StrPath, settings: Mapping[str, Any]) -> None:
    """Reject `settings` that no config of `run` references. Its plan is fixed, so planning settings are unused."""
    configs = [read_config(find_bundle(run), name) for name in ("train", "inference", "evaluate")]
    advice = f"to plan for other data, train the built-in bundle with --init {run}"
    used_ids = find_references(configs) | {"train", "validate", "initialize", "run", "finalize"}
    if unused_ids := (settings.keys() & configs[0].keys()) - used_ids:
        raise InputError(f"{run}: its plan is fixed, so {min(unused_ids)} has no effect; {advice}")
    logger.info("Fine-tuning %s with its stored plan and settings; %s.", run, advice)


def infer_bundle(bundle: StrPath, inputs: Sequence[StrPath], output: StrPath, settings: Settings = None) -> None:
    """Write the predictions for `inputs`, which are files, directories or data lists, to the directory `output`."""
    execute_workflow(
        open_workflow(bundle, "inference", {**(settings or {}), "dataset_dir": inputs, "output_dir": output})
    )


def evaluate_bundle(bundle: StrPath, data: StrPath, output: StrPath, settings: Settings = None) -> dict[str, Any]:
    """Evaluate `bundle` on labeled `data`, write the report to `output`, and return its ``metrics.json``."""
    execute_workflow(open_workflow(bundle, "evaluate", {**(settings or {}), "dataset_dir": data, "output_dir": output}))
    return read_json(Path(output, "metrics.json"))
