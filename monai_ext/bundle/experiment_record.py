"""Record the definition of each variant, so that a resumed experiment cannot mix runs of different definitions."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.bundle.location import FORMAT_VERSION, check_format, read_json
from monai_ext.data import InputError, write_json
from monai_ext.utils.distributed import get_process_rank

RECORD_FILE = ".variants.json"
_IGNORED_IDS = ("resume", "seed", "device", "num_workers", "cuda_graph", "cache_dir")


def record_variants(output_dir: Path, definitions: Mapping[str, Mapping[str, Any]]) -> None:
    """Store the `definitions` by variant name. Raise `InputError` if a variant has runs of another definition.

    The check of a single run is not sufficient: a resumed run keeps its stored value of an omitted setting, while a
    new run would get the default.
    """
    path = output_dir / RECORD_FILE
    recorded: dict[str, dict[str, str]] = {}
    if path.is_file():
        content = read_json(path)
        check_format(path, content.get("format_version"))
        recorded = content["variants"]
    for name, definition in definitions.items():
        current = {key: json.dumps(value, default=str) for key, value in definition.items() if key not in _IGNORED_IDS}
        previous = recorded.get(name, current)
        changed_keys = [key for key in previous | current if previous.get(key) != current.get(key)]
        if changed_keys and any((output_dir / name).rglob("checkpoint.pt")):
            changes = "; ".join(
                f"{key} was {previous.get(key, 'unset')}, and is now {current.get(key, 'unset')}"
                for key in changed_keys
            )
            raise InputError(
                f"{output_dir / name}: cannot resume with other settings ({changes}); "
                "repeat the original options, or choose another output directory"
            )
        recorded[name] = current
    if get_process_rank() == 0:
        write_json(path, {"format_version": FORMAT_VERSION, "variants": recorded})
