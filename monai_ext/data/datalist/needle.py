"""Data lists of ultrasound volumes with needle masks, or of needle-free volumes without masks."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.data.datalist.cases import MissingLabelsError, collect_cases, read_cases
from monai_ext.data.readers.file_types import VOLUME_EXTENSIONS
from monai_ext.data.readers.tables import read_list_text
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["read_needle_cases", "simulated_evaluation", "with_simulated_needles"]

CONTROL_INTERVAL = 4
_VOLUME_NAME = re.compile(rf"(?i)(?:{'|'.join(map(re.escape, VOLUME_EXTENSIONS))})\b")


def read_needle_cases(
    source: StrPath | None,
    patient_pattern: str | None = None,
    needle_free: bool = False,
    series: str | int | None = None,
) -> list[dict]:
    """Read cases like `read_cases`. Every volume needs a mask, which may be empty, or none does with `needle_free`.

    A missing mask does not imply a needle-free volume, because a real needle would then be trained as background.
    """
    if source is None:
        return []
    path = Path(os.path.abspath(str(source)))  # noqa: PTH100 (as in `read_cases`)
    cases = collect_cases(path, "file", VOLUME_EXTENSIONS)
    has_masks = any("label" in case for case in cases)
    if not has_masks:
        if path.is_file() and len(_VOLUME_NAME.findall(read_list_text(path))) > len(cases):
            raise InputError(f"{path}: lists more volume files than cases; name the mask column or key 'label'")
        if cases and needle_free is not True:
            raise MissingLabelsError(
                f"{path}: no masks found. Name them like x_mask.nii.gz, or list them as 'label'. "
                "If no volume contains a needle, add --set needle_free=true to simulate needles"
            )
    return read_cases(source, "file" if has_masks else None, patient_pattern, collect=lambda _: cases, series=series)


def with_simulated_needles(cases: Sequence[dict], copies: int) -> list[dict]:
    """Repeat each case without a mask `copies` times, for simulation by `LoadNeedleCase`. Every fourth is a control."""
    if copies < 1:
        raise InputError(f"copies (simulated copies per volume) must be at least 1, got {copies!r}")
    expanded = [case for case in cases if "label" in case]
    for case in (case for case in cases if "label" not in case):
        file_seed = int.from_bytes(hashlib.sha256(Path(case["image"]).name.encode(errors="replace")).digest()[:4])
        for copy_index in range(1, copies + 1):
            simulation = {"seed": [file_seed, copy_index], "needle": copy_index % CONTROL_INTERVAL != 0}
            expanded.append(case | {"name": f"{case['name']}_simulated{copy_index}", "simulation": simulation})
    return expanded


def simulated_evaluation(held_out: Mapping[str, Any], copies: int) -> dict[str, Any]:
    """Apply `with_simulated_needles` to the result of `held_out_cases`, and add a note if any needle is simulated."""
    cases = with_simulated_needles(held_out["cases"], copies)
    note = ["The volumes have no masks, so the needles are simulated; real needles may score lower."]
    return {**held_out, "cases": cases, "notes": [*held_out["notes"], *note * any("simulation" in c for c in cases)]}
