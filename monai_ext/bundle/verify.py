"""Run the model zoo's checks on a bundle, and check that its weights load."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from monai.apps import download_url
from monai.bundle import verify_metadata, verify_net_in_out

from monai_ext.bundle.export import compare_outputs, get_export_restriction, has_torchscript, suppress_diagnostics
from monai_ext.bundle.location import METADATA, WEIGHTS, find_bundle, get_config_path, list_presets, read_metadata
from monai_ext.bundle.running import open_workflow
from monai_ext.bundle.weights import load_network
from monai_ext.data import InputError, find_input_error
from monai_ext.utils.files import StrPath

__all__ = ["verify_bundle"]

REQUIRED_FILES = ("LICENSE", "docs/README.md", "configs/inference.json")


def verify_bundle(bundle: StrPath) -> dict[str, str]:
    """Return the outcome of each check of `bundle`: ``ok``, ``skipped: REASON`` or ``failed: REASON``."""
    root = find_bundle(bundle)
    # In plain MONAI bundles, train.json is optional and evaluate.json is an overlay on it.
    has_train, has_extension = get_config_path(root, "train").is_file(), "monai_ext" in read_metadata(root)
    configs = (
        ["train", "inference", "evaluate"] if has_extension else ["train", "inference"] if has_train else ["inference"]
    )
    checks: dict[str, Callable[[], str | None]] = {
        "files": partial(check_files, root),
        "name and changelog": partial(_check_version, root),
        "metadata schema": partial(_check_schema, root),
        **{f"{name} config": partial(_check_config, root, name) for name in configs},
        **{f"preset {name}": partial(_check_config, root, "train", file) for name, file in list_presets(root).items()},
        "network input and output": partial(_check_network, root),
        "weights": partial(_check_weights, root),
        "TorchScript": partial(_check_torchscript, root),
    }
    outcomes = {}
    for name, check in checks.items():
        try:
            with suppress_diagnostics():
                outcomes[name] = check() or "ok"
        except Exception as error:
            lines = str(find_input_error(error) or error.__cause__ or error).splitlines()
            outcomes[name] = f"failed: {lines[0] if lines else type(error).__name__}"
    return outcomes


def check_files(root: Path) -> None:
    """Raise `InputError` if the bundle lacks a file that the model zoo requires."""
    if missing := [name for name in REQUIRED_FILES if not (root / name).is_file()]:
        raise InputError(f"{root}: required files are missing: {', '.join(missing)}")


def _check_version(root: Path) -> None:
    metadata = read_metadata(root)
    if not metadata.get("name"):
        raise InputError("the metadata has no name")
    if metadata.get("version") not in metadata.get("changelog", {}):
        raise InputError(f"the metadata's changelog has no entry for version {metadata.get('version')}")


def _check_schema(root: Path) -> str | None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        schema = os.environ.get("MONAI_EXT_SCHEMA")
        if not schema:
            schema = f"{temporary_directory}/schema.json"
            try:
                download_url(read_metadata(root)["schema"], schema, progress=False)
            except (OSError, RuntimeError):
                return "skipped: the schema could not be downloaded, and MONAI_EXT_SCHEMA is not set"
        elif not Path(schema).is_file():
            raise InputError(f"MONAI_EXT_SCHEMA is {schema}, which does not exist")
        verify_metadata(meta_file=[str(root / METADATA)], filepath=schema)
    return None


def _check_config(root: Path, name: str, *overlays: Path) -> None:
    workflow = open_workflow(root, name, overlays=overlays)
    workflow.initialize()
    if invalid_properties := workflow.check_properties():
        raise InputError(f"required properties are missing or misnamed: {', '.join(invalid_properties)}")


def _check_network(root: Path) -> str | None:
    if reason := get_export_restriction(root):
        return f"skipped: {reason}"
    meta_file, config_file = ([str(root / "configs" / name)] for name in ("metadata.json", "inference.json"))
    verify_net_in_out("network_def", meta_file, config_file, device="cpu", any=64)
    return None


def _check_weights(root: Path) -> str | None:
    if not (root / WEIGHTS).is_file():
        return "skipped: the bundle has no weights"
    if not all(tensor.isfinite().all() for tensor in load_network(root).state_dict().values()):
        raise InputError(f"{root / WEIGHTS}: contains values that are not finite")
    return None


def _check_torchscript(root: Path) -> str | None:
    if reason := get_export_restriction(root):
        return f"skipped: {reason}"
    if not has_torchscript():
        return "skipped: the installed torch has no TorchScript"
    network = open_workflow(root, "inference").parser.get_parsed_content("network_def").cpu().eval()
    compare_outputs(network, torch.jit.script(network), read_metadata(root)["network_data_format"]["inputs"]["image"])
    return None
