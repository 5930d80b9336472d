"""Generate the bundles' configs from ``bundle_sources``: ``python -m tools.make_bundles [NAME...]``."""

import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from monai_ext.bundle.config_format import format_config

ROOT = Path(__file__).parents[1]
SOURCES = ROOT / "tools" / "bundle_sources"
# The sections that make up each config; later ones win.
CONFIGS = {
    "train": ("shared", "labelled", "train"),
    "inference": ("shared", "inference"),
    "evaluate": ("shared", "labelled", "evaluate"),
    "multi_gpu_train": ("multi_gpu_train",),
    "metadata": ("metadata",),
}
EDITABLE_BLOCKS = (
    *("network_def", "loss", "optimizer"),
    *("load_image", "load_label", "normalize", "labelled_preprocessing", "preprocessing", "augmentation"),
    *("inferer", "postprocessing"),
)


def list_bundle_names() -> list[str]:
    """The bundles that have a source."""
    return sorted(path.stem for path in SOURCES.glob("*.yaml") if path.stem != "common" and path.stem[0] != "_")


def generate_files(name: str) -> dict[Path, str]:
    """The text of each generated file of a bundle."""
    source = _read_source(name)
    sources = [_read_source("common"), _read_source(source["extends"]) if "extends" in source else {}, source]
    contents = {f"presets/{preset}": overlay for preset, overlay in source["presets"].items()}
    contents |= source.get("configs", {})
    for config, sections in CONFIGS.items():
        contents[config] = _merge_sections(sources, sections)
    descriptions = _merge_sections(sources, ["settings"])
    for config in ("train", "inference", "evaluate"):
        contents[config] = _order_items(contents[config], descriptions)
    directory = ROOT / "bundles" / name
    files = {directory / "configs" / f"{key}.json": format_config(value) for key, value in contents.items()}
    files[directory / "configs" / "logging.conf"] = (SOURCES / "logging.conf").read_text(encoding="utf-8")
    files[directory / "LICENSE"] = (ROOT / "LICENSE").read_text(encoding="utf-8")
    return files


def _order_items(config: dict[str, Any], descriptions: dict[str, str]) -> dict[str, Any]:
    """The settings with their descriptions, then the blocks that users replace, then the wiring."""
    described = {key: text for key, text in descriptions.items() if key in config}
    keys = [*described, *(key for key in EDITABLE_BLOCKS if key in config), *config]
    return {"_desc_": described} | {key: config[key] for key in keys}


def _read_source(stem: str) -> dict[str, Any]:
    return yaml.safe_load((SOURCES / f"{stem}.yaml").read_text(encoding="utf-8"))


def _merge_sections(sources: list[dict[str, Any]], sections: Sequence[str]) -> dict[str, Any]:
    return reduce(_merge_items, (source.get(section, {}) for section in sections for source in sources), {})


def _merge_items(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """Dictionaries merge, unless the update names its own ``_target_``. ``+key`` appends to a list."""
    merged = dict(base)
    for key, value in update.items():
        if key.startswith("+"):
            merged[key[1:]] = merged[key[1:]] + value
        elif isinstance(value, dict) and isinstance(merged.get(key), dict) and "_target_" not in value:
            merged[key] = _merge_items(merged[key], value)
        else:
            merged[key] = value
    return merged


if __name__ == "__main__":
    for bundle in sys.argv[1:] or list_bundle_names():
        for path, text in generate_files(bundle).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
