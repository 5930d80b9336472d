"""Case statistics and plan entries that the lesion and volume planners share: channels, classes and the CT window."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.data.identity.content import identify_scan
from monai_ext.data.modality import MAX_FAT_HU, is_ct_image
from monai_ext.data.planning.classes import measure_label, plan_classes
from monai_ext.data.readers.channel_files import choose_channel_names
from monai_ext.data.readers.masks import list_label_files
from monai_ext.data.readers.scans import Scan, read_case_scan
from monai_ext.data.readers.segments import Selection
from monai_ext.ops.components import find_bounding_box
from monai_ext.utils.errors import InputError

logger = logging.getLogger(__name__)

AIR_HU = -500


def measure_case(
    case: dict, segments: Selection | None = None, ignore_values: Sequence[int] | None = None
) -> tuple[Scan, np.ndarray, dict[str, Any]]:
    """Read the image and mask of `case`, and return them with the statistics that `plan_channels_and_classes` uses."""
    scan = read_case_scan(case)
    mask, statistics = measure_label(case, scan, segments, ignore_values)
    values = scan.values[: scan.channels]
    values = values if np.isfinite(values.sum()) else np.nan_to_num(values)
    # The intensities near the label determine its boundary.
    near_label = values[0][find_bounding_box(mask > 0, margin=4)]
    statistics |= {
        "channels": scan.channels,
        "is_ct": is_ct_image(values),
        **identify_scan(scan),
        "is_2d_format": not scan.grid,
        "minimum": float(max(channel.min() for channel in values)),  # so that a PET/CT pair is not windowed
        "range": np.percentile(near_label, [0.5, 99.5]).tolist(),
    }
    return scan, mask, statistics


def plan_channels_and_classes(
    cases: Sequence[dict],
    train: Sequence[dict],
    class_names: Sequence[str] | None,
    default_name: str,
    binary: bool = False,
    segments: Selection | None = None,
    ignore_values: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Check the training masks, and choose the channels, the modality and the entries of `plan_classes`.

    ``input_modality`` is ``CT`` if every image is in HU, ``MR`` if none is, and otherwise None.
    """
    classes = plan_classes(cases, class_names, default_name, binary, segments, ignore_values)
    if cases:
        _check_masks(train)
    return {
        "channels": _choose_channel_count(cases),
        "channel_files": max((case.get("channel_files", 1) for case in cases), default=1),
        **({"channel_names": names} if (names := choose_channel_names(cases)) else {}),
        "input_modality": _choose_input_modality([case["facts"] for case in cases]),
        **classes,
    }


def _choose_input_modality(statistics: Sequence[Mapping[str, Any]]) -> str | None:
    is_ct = {entry["is_ct"] for entry in statistics}
    if is_ct == {False} and np.median([entry["minimum"] for entry in statistics]) > MAX_FAT_HU:  # no tight CT crops
        return "MR"
    return "CT" if is_ct == {True} else None


def _check_masks(train: Sequence[dict]) -> None:
    path = list_label_files(train[0]["label"])[0]
    if not any(case["facts"]["counts"] for case in train):
        raise InputError(f"{path}: this and all other training masks are empty")
    if not any(case["facts"]["has_background"] for case in train):
        raise InputError(f"{path}: this and all other training masks lack the background value 0")


def choose_window(train: Sequence[dict], modality: str, window: Sequence[float] | None) -> list[float] | None:
    """Choose the HU range for clipping CT, or None for z-scoring. ``auto`` detects CT by values below `AIR_HU`."""
    modality, statistics = str(modality).upper(), [case["facts"] for case in train]
    if modality not in ("AUTO", "CT", "MR"):
        raise InputError(f"modality must be auto, CT or MR, got {modality!r}")
    if window is None:
        if not statistics or modality == "MR":
            return None
        if modality == "AUTO" and np.median([entry["minimum"] for entry in statistics]) >= AIR_HU:
            return None
        lows, highs = zip(*(entry["range"] for entry in statistics if entry["counts"]), strict=True)
        window = [float(np.percentile(lows, 10)), float(np.percentile(highs, 90))]
    return [round(limit, 3) for limit in parse_numbers("window", window, 2)]


def _choose_channel_count(cases: Sequence[dict]) -> int:
    counts = Counter(case["facts"]["channels"] for case in cases)
    if set(counts) == {1, 3} and all(case["facts"]["is_2d_format"] for case in cases):
        return 3  # grayscale images among RGB ones are converted
    most_common = counts.most_common(1)[0][0] if cases else 1
    outliers = [case for case in cases if case["facts"]["channels"] != most_common]
    if outliers:
        errors = [
            f"{case['image']}: has {case['facts']['channels']} channels, but most images have {most_common}"
            for case in outliers
        ]
        raise InputError.from_faults("the data", errors)
    return most_common


def parse_numbers(name: str, setting: Any, count: int) -> list[float]:
    """Validate that the `setting` called `name` is a list of `count` finite numbers, and return them as floats."""
    is_list = isinstance(setting, list | tuple) and len(setting) == count
    if not (is_list and all(isinstance(value, int | float) and np.isfinite(value) for value in setting)):
        raise InputError(f"{name} must be a list of {count} numbers, got {setting!r}")
    return [float(value) for value in setting]


def log_plan(plan: Mapping[str, Any]) -> None:
    """Log the entries of `plan` that are not None."""
    entries = [f"{key} {value}" for key, value in plan.items() if value is not None and key != "label_colors"]
    logger.info("Plan: %s.", ", ".join(entries))
