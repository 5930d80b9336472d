"""Format a config as JSON that is easy to read and edit."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.bundle.location import get_config_path
from monai_ext.data import write_text

LINE_WIDTH = 120
INDENT = "  "


def format_config(config: Mapping[str, Any]) -> str:
    """Return `config` as JSON with one top-level item per line. A block is split only if it exceeds `LINE_WIDTH`.

    Within a split block, consecutive references share a line.

    >>> print(format_config({"epochs": 2, "loss": {"_target_": "DiceLoss", "softmax": True}}), end="")
    {
      "epochs": 2,
      "loss": {"_target_": "DiceLoss", "softmax": true}
    }
    """
    return _format_value(config, "", 0) + "\n"


def write_config(root: Path, name: str, config: Mapping[str, Any]) -> None:
    """Write `config` atomically as the config `name` in the bundle directory `root`."""
    write_text(get_config_path(root, name), format_config(config))


def _format_value(value: Any, indent: str, width: int) -> str:
    line = json.dumps(value)
    if len(line) <= width or not value or not isinstance(value, Mapping | list | tuple):
        return line
    if isinstance(value, Mapping):
        brackets, entries = "{}", [(f"{json.dumps(str(key))}: ", item) for key, item in value.items()]
    elif all(isinstance(item, int | float) for item in value):
        return line
    else:
        brackets, entries = "[]", [("", item) for item in value]
    inner_indent = indent + INDENT
    lines: list[str] = []
    follows_reference = False
    for key, item in entries:
        text = key + _format_value(item, inner_indent, LINE_WIDTH - len(inner_indent + key) - 1)
        is_reference = bool(indent) and isinstance(item, str) and item.startswith(("@", "$@"))
        if is_reference and follows_reference and len(f"{lines[-1]}, {text},") <= LINE_WIDTH:
            lines[-1] += f", {text}"
        else:
            lines.append(inner_indent + text)
        follows_reference = is_reference
    return brackets[0] + "\n" + ",\n".join(lines) + "\n" + indent + brackets[1]
