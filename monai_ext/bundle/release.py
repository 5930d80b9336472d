"""Select and sanitize the files of a bundle for publication."""

import io
import json
import logging
import re
from pathlib import Path
from typing import Any

import torch

from monai_ext.bundle.config_format import format_config
from monai_ext.bundle.config_tree import iterate_strings
from monai_ext.bundle.location import (
    METADATA,
    WEIGHTS,
    list_bundles,
    list_members,
    list_presets,
    read_json,
    read_metadata,
)
from monai_ext.bundle.privacy import TrainingIdentifiers, find_config_path, find_path
from monai_ext.bundle.provenance import DATA_LICENSE
from monai_ext.bundle.run_directory import PATH_IDS
from monai_ext.bundle.split_record import DIGESTS_FILE, anonymize_split, read_split
from monai_ext.bundle.verify import check_files
from monai_ext.bundle.weights import load_network, load_tensors
from monai_ext.data import InputError, reading
from monai_ext.utils.builtin_bundles import CALIBRATION

logger = logging.getLogger(__name__)

CONFIGS = ("train", "inference", "evaluate", "multi_gpu_train", "jpeg2000_study")
TEXT_FILES = ("LICENSE", "docs/README.md", DATA_LICENSE, "configs/logging.conf")
# The files that a release may contain, for the bundle itself and for each fold of an ensemble.
RELEASE_PATTERNS = [
    prefix + name
    for prefix in ("", "*fold_*/")
    for name in ("configs/*", *TEXT_FILES, DIGESTS_FILE, WEIGHTS.as_posix(), CALIBRATION.as_posix())
]
LOCAL_DEFAULTS = PATH_IDS | {"patient_pattern": None, "series": None}  # these ids describe local files
GENERIC_VALUES = (None, ".", "run", "predictions", "evaluation", "jpeg2000_study")


def collect_release_files(root: Path, version: str | None = None) -> dict[str, bytes]:
    """Return the content of each file to publish, by its path relative to `root`.

    Paths that only training or a single invocation needs are removed from the configs. Any other path, and any patient
    ID or training file name, raises `InputError`.
    """
    weights = _serialize_weights(root)
    check_files(root)
    presets = [f"presets/{name}" for name in list_presets(root) if not name.startswith(".")]
    names = [f"configs/{name}.json" for name in (*CONFIGS, *presets)]
    contents = {name: _remove_local_paths(name, read_json(root / name)) for name in names if (root / name).is_file()}
    contents[METADATA] = _set_version(read_metadata(root), version)
    texts = {name: _read_text(root / name) for name in TEXT_FILES if (root / name).is_file()}

    identifiers, errors = TrainingIdentifiers(root), []
    for name, content in (contents | texts).items():
        builtin_paths = [builtin_root / name for builtin_root in list_bundles().values()]
        if name in texts and any(path.is_file() and _read_text(path) == content for path in builtin_paths):
            continue  # unmodified built-in text; the Apache license contains "grant", which may be a patient ID
        is_prose = name in texts or name == METADATA
        text = "\n".join(iterate_strings(content))
        if path := find_path(text) if is_prose else find_config_path(content):
            errors.append(f"{root / name}: contains the path {path}; remove it before publishing")
        elif patient := identifiers.find_name(f"{name}\n{text}"):
            errors.append(f"{root / name}: contains the training identifier '{patient}'; remove it before publishing")
    if errors:
        raise InputError.from_faults(root, errors)
    texts |= {name: format_config(content) for name, content in contents.items()}
    if split := read_split(root):
        texts[DIGESTS_FILE] = json.dumps(anonymize_split(split)) + "\n"
    files = {name: text.encode() for name, text in texts.items()} | {WEIGHTS.as_posix(): weights}
    if (root / CALIBRATION).is_file():
        files[CALIBRATION.as_posix()] = (root / CALIBRATION).read_bytes()
    for member in list_members(root):
        files |= {f"{member.name}/{name}": content for name, content in collect_release_files(member, version).items()}
    return dict(sorted(files.items()))


def _serialize_weights(root: Path) -> bytes:
    """Return the network's plain state dictionary. A wrapping checkpoint may contain paths or patient IDs."""
    state_dict = load_network(root).state_dict()
    if load_tensors(root / WEIGHTS).keys() == state_dict.keys():
        return (root / WEIGHTS).read_bytes()
    torch.save(state_dict, buffer := io.BytesIO())
    return buffer.getvalue()


def _read_text(path: Path) -> str:
    with reading(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def _remove_local_paths(name: str, config: dict[str, Any]) -> dict[str, Any]:
    needs_data = Path(name).stem in ("train", "evaluate")
    for key, value in config.items():
        is_literal = isinstance(value, str) and (value[:1] not in ("$", "@") or value.startswith(("$'", '$"')))
        is_local = key in LOCAL_DEFAULTS and (is_literal or isinstance(value, int)) and value not in GENERIC_VALUES
        if is_local or (needs_data and is_literal and find_config_path(value)):
            logger.info("%s: omitting %s, which describes local files.", name, key)
            config[key] = LOCAL_DEFAULTS.get(key)
    return config


def _set_version(metadata: dict[str, Any], version: str | None) -> dict[str, Any]:
    if version is None:
        return metadata
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise InputError(f"version must be three numbers, such as 0.2.0, got {version!r}")
    return metadata | {"version": version, "changelog": {version: "New weights", **metadata.get("changelog", {})}}
