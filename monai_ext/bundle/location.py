"""Locate bundles and read their configs and metadata."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from monai_ext.data import InputError, reading
from monai_ext.utils.builtin_bundles import BUILT_IN_BUNDLES
from monai_ext.utils.files import StrPath
from monai_ext.utils.packages import check_installed

__all__ = ["check_required_modules", "find_bundle", "list_bundles", "list_presets", "read_metadata"]

FORMAT_VERSION = 1
METADATA = "configs/metadata.json"
WEIGHTS = Path("models", "model.pt")


def list_bundles() -> dict[str, Path]:
    """Return the directory of each built-in bundle, by name."""
    return {path.parents[1].name: path.parents[1] for path in sorted(BUILT_IN_BUNDLES.glob(f"*/{METADATA}"))}


def find_bundle(bundle: StrPath) -> Path:
    """Return the absolute directory of `bundle`, which is a directory or the name of a built-in bundle."""
    path, builtin_bundles = Path(str(bundle)), list_bundles()
    if (path / METADATA).is_file():
        return path.absolute()
    if str(bundle) in builtin_bundles:
        return builtin_bundles[str(bundle)]
    if path.exists():
        raise InputError(f"{bundle}: is not a bundle: {METADATA} is missing")
    raise InputError(f"{bundle}: no such directory or built-in bundle{format_suggestion(str(bundle), builtin_bundles)}")


def find_initial_bundle(init: StrPath | None) -> Path | None:
    """Return the bundle directory that the setting `init` names, or None if `init` is unset or a weights file."""
    return find_bundle(init) if init and not Path(init).is_file() else None


def find_source_bundle(init: StrPath | None) -> Path | None:
    """Return the bundle that the setting `init` names, or whose weights file or checkpoint it names."""
    if not init or not (path := Path(init).absolute()).is_file():
        return find_initial_bundle(init)
    root = path.parents[1] if path.parent.name == WEIGHTS.parent.name else path.parent
    is_bundle_file = (root != path.parent or path.name == "checkpoint.pt") and (root / METADATA).is_file()
    return root if is_bundle_file else None


def list_presets(bundle: StrPath) -> dict[str, Path]:
    """Return the preset files of `bundle`, by name."""
    return {path.stem: path for path in sorted(find_bundle(bundle).glob("configs/presets/*.json"))}


def get_config_path(root: Path, name: str) -> Path:
    """Return the path of the config `name`, such as ``train``, in the bundle directory `root`."""
    return root / "configs" / f"{name}.json"


def read_config(root: Path, name: str) -> dict[str, Any]:
    """Return the unparsed content of the config `name` in the bundle directory `root`."""
    return read_json(get_config_path(root, name))


def read_metadata(bundle: StrPath) -> dict[str, Any]:
    """Return the metadata of `bundle`. An unsupported format version raises `InputError`."""
    path = find_bundle(bundle) / METADATA
    metadata = read_json(path)
    check_format(path, metadata.get("monai_ext", {}).get("format_version", FORMAT_VERSION))
    return metadata


def read_extension_metadata(bundle: StrPath) -> dict[str, Any]:
    """Return the ``monai_ext`` section of the metadata of `bundle`, which is empty for a plain MONAI bundle."""
    return read_metadata(bundle).get("monai_ext", {})


def check_required_modules(bundle: StrPath) -> None:
    """Raise `InputError` unless the ``required_modules`` in the metadata of `bundle` are installed."""
    check_installed(read_extension_metadata(bundle).get("required_modules", ()), find_bundle(bundle).name)


def list_members(bundle: StrPath) -> list[Path]:
    """Return the directories of the additional ensemble members of a cross-validation bundle."""
    root, names = find_bundle(bundle), read_extension_metadata(bundle).get("members", [])
    for name in names:
        if not (re.fullmatch(r"\w+", name) and (root / name / METADATA).is_file()):
            raise InputError(f"{root}: its ensemble member {name!r} is not a bundle in a subdirectory")
    return [root / name for name in names]


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. A missing or malformed file raises `InputError`."""
    with reading(path, "JSON"):
        return json.loads(path.read_text(encoding="utf-8-sig"))


def check_format(path: Path, version: object) -> None:
    """Raise `InputError` if `version`, the format version of the file `path`, is not supported."""
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}, but this monai_ext reads {FORMAT_VERSION}; upgrade it")


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return an error message suffix with the closest match for `name`, or with all `valid_names` if they are few."""
    names = list(valid_names)
    if matches := difflib.get_close_matches(name, names, n=1, cutoff=0.5):
        return f"; did you mean '{matches[0]}'?"
    return f"; expected one of: {', '.join(names)}" if 0 < len(names) <= 12 else ""
