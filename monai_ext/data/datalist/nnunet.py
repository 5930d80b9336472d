"""Read the classes and channels of a ``dataset.json``, as the Decathlon and both versions of nnU-Net write it."""

import json
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from monai_ext.data.readers.channel_files import FIRST_CHANNEL_SUFFIX
from monai_ext.data.readers.tables import read_list_text
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.paths import split_extension

DATASET_FILE = "dataset.json"


def read_dataset_json(path: Path) -> Any:
    """Return the content of the JSON file `path`."""
    with reading(path, "JSON"):
        return json.loads(read_list_text(path))


def parse_label_schema(path: Path, content: Any) -> dict[str, Any] | None:
    """Return the ``label_schema`` of `content`, which was read from `path`, or None if it declares no classes."""
    declared = content.get("labels") if isinstance(content, dict) else None
    if not isinstance(declared, dict) or not declared:
        return None
    with reading(path, "a dataset description"):
        labels: dict[str, Any] = {}
        for key, entry in declared.items():
            # Version 1 maps values to names, and version 2 names to values.
            name, values = (entry, key) if key.strip().isdecimal() and isinstance(entry, str) else (key, entry)
            name, values = unicodedata.normalize("NFKC", name).strip(), _parse_values(path, key, values)
            labels[name if name and name not in labels else f"{name or 'label'}_{values}"] = values
        ignore_value = labels.pop("ignore", None)
        class_order = content.get("regions_class_order")
        region_count = sum(values != 0 for values in labels.values())
        if not any(isinstance(values, list) for values in labels.values()):
            class_order = None
        elif not class_order or len(class_order) != region_count:
            raise InputError(
                f"{path}: 'regions_class_order' must have one value for each of the {region_count} regions in "
                f"'labels', got {class_order!r}"
            )
        channels = content.get("channel_names") or content.get("modality") or {}
        if isinstance(channels, dict):
            channels = [channels[index] for index in sorted(channels, key=int)]
        return {
            "labels": labels,
            "ignore": ignore_value,
            "regions_class_order": class_order and list(map(int, class_order)),
            "channel_names": [channels] if isinstance(channels, str) else list(map(str, channels)),
        }


def _parse_values(path: Path, key: str, values: Any) -> int | list[int]:
    try:
        numbers = list(map(int, values if isinstance(values, list) else [values]))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{path}: the entry {key!r} of 'labels' is {values!r}; expected pairs of a class name and its mask value"
        ) from error
    return numbers[0] if len(numbers) == 1 else numbers


def add_label_schemas(cases: Sequence[dict]) -> None:
    """Set the ``label_schema`` of each labeled case whose image directory lies next to a ``dataset.json``."""

    @cache
    def find_schema(image_directory: Path) -> dict[str, Any] | None:
        path = image_directory.parent / DATASET_FILE
        is_dataset = image_directory.name.startswith("images") and path.is_file()
        return parse_label_schema(path, read_dataset_json(path)) if is_dataset else None

    for case in cases:
        if "label" not in case or "error" in case:
            continue
        if schema := case.get("label_schema") or find_schema(case["image"].parent):
            case["label_schema"] = schema
            if error := _check_channel_count(case, schema):
                case["error"] = error


def _check_channel_count(case: Mapping[str, Any], schema: Mapping[str, Any]) -> str | None:
    stem, extension = split_extension(case["image"])
    actual, expected = case.get("channel_files", 1), len(schema["channel_names"])
    is_rgb_file = actual == 1 and extension in (".png", ".bmp", ".tif", ".tiff", ".jpg")
    if stem.endswith(FIRST_CHANNEL_SUFFIX) and expected and actual != expected and not is_rgb_file:
        return f"{case['image']}: has {actual} channel files, but {DATASET_FILE} declares {expected} channels"
    return None
