"""Derive a volume training plan from a dataset's fingerprint, following nnU-Net (Isensee et al. 2021)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.data.class_table import ClassTable
from monai_ext.data.datalist.cases import map_cases
from monai_ext.data.planning.classes import map_case_values
from monai_ext.data.planning.fingerprint import choose_window, log_plan, parse_numbers, plan_channels_and_classes
from monai_ext.data.planning.volume_budget import BATCH_SIZE, CHANNELS, VolumeBudget, estimate_budget
from monai_ext.data.planning.volume_symmetry import Shapes, choose_mirror_axes, find_mirror_pairs
from monai_ext.data.readers.segments import Selection
from monai_ext.data.views.geometry import SPACING_TOLERANCE
from monai_ext.data.views.volumes import compute_size_at_spacing
from monai_ext.utils.errors import InputError

__all__ = ["plan_volume_training"]

MAX_VOXELS_ACROSS = 24  # the resolution that suffices for the thinnest class
MIN_AIR_FRACTION = 0.1
STEP_VOXELS = 2**16
PASS_COUNT = 40  # over the training voxels
STEP_LIMITS = (2000, 10_000)
USUAL_LEVELS = 4
MAX_LEVELS = 5
MIN_CELLS = 4  # along two axes of the coarsest level; one fewer up to USUAL_LEVELS
SMALL_ROTATION = 0.25
MAX_MIRRORED_VOXELS = 2**21  # up to which a second pass takes about a second
MAX_CRF_VALUES = 2**27
VALIDATION_VOXELS = 2**22  # per epoch; about a tenth of the training time
MIN_CONTEXT_MM = 100
CONTEXT_THICKNESSES = 3  # the side of a patch, as a multiple of the thickest class
MIN_COMPANDING_WIDTH = 30  # in HU
MIN_LOCATED_THICKNESS = 3  # in voxels
MIN_TISSUE_HU = -100
MAX_BODY_FRACTION = 0.9  # of the volume; above it, cropping saves too little
MAX_LOCATED_FRACTION = 0.2  # of the body; above it, a coarse pass saves too little


def plan_volume_training(
    cases: Sequence[dict],
    train: Sequence[dict],
    modality: str = "auto",
    window: Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    binary: bool = False,
    spacing: Sequence[float] | None = None,
    patch_voxels: int | None = None,
    earlier: Mapping[str, Any] | None = None,
    without_data: Mapping[str, Any] | None = None,
    segments: Selection | None = None,
    ignore_values: Sequence[int] | None = None,
    device: torch.device | str = "cpu",
    minutes: float | None = None,
    resumed: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Derive the training plan, which a run stores. Entries with one value per axis are in RAS order.

    Args:
        cases: all cases, with the ``facts`` of `inspect_volume_case`. They determine the channels and classes.
        train: the training cases, which determine all other entries.
        modality: ``CT`` is windowed and ``MR`` z-scored; ``auto`` detects CT by the HU of air.
        window: the minimum and maximum HU, instead of the range measured around the labels.
        class_names: the names of the foreground classes, in the order of their mask values.
        binary: treat all nonzero mask values as one class, as for instance masks with one value per lesion.
        spacing: the voxel size in mm. The default is the median, coarsened if every class is thick.
        patch_voxels: the approximate maximum number of voxels in a patch. The default depends on `device`, `minutes`
            and the size of the classes.
        earlier: the plan of the run that initializes this one. Its architecture and companding are kept.
        without_data: the plan to return if `cases` is empty.
        segments: the names of the segments to train on, or a dictionary of each class's segment names.
        ignore_values: the mask values of unlabeled voxels.
        device: the training device. A GPU gets a network of twice the width.
        minutes: the time budget, if there is one.
        resumed: the plan of the run that is being resumed. Its entries are kept, whatever the device and the budget.
    """
    if not cases:
        return dict(without_data or {})
    if patch_voxels is not None and not (isinstance(patch_voxels, int) and patch_voxels >= 8**3):
        raise InputError(f"patch_voxels must be an integer of at least 512, got {patch_voxels!r}")
    base_plan = plan_channels_and_classes(cases, train, class_names, "foreground", binary, segments, ignore_values)
    table = ClassTable.from_plan(base_plan)
    shapes = [_group_shapes_by_class(case["facts"], map_case_values(case, table)) for case in train]
    spacing_ranges = _choose_spacing(train, shapes, spacing)
    voxel_mm = np.ones(3) if spacing_ranges is None else np.array(spacing_ranges)[:, 1]

    def compute_working_size(case: dict) -> list[int]:
        return compute_size_at_spacing(case["facts"]["size"], case["facts"]["spacing"], spacing_ranges)

    body_fraction = float(np.median([case["facts"]["body_fraction"] for case in train]))
    crop_to_body = body_fraction <= MAX_BODY_FRACTION and all(case["facts"]["is_label_in_body"] for case in train)
    hu_window = choose_window(train, modality, window)
    if window is not None and hu_window and hu_window[0] > MIN_TISSUE_HU:  # soft tissue looks like air
        crop_to_body = False

    def count_voxels(case: dict) -> float:
        return math.prod(compute_working_size(case)) * (case["facts"]["body_fraction"] if crop_to_body else 1)

    all_voxels, train_voxels = sum(map_cases(count_voxels, cases, "Planning")), sum(map(count_voxels, train))
    sizes = np.array([compute_working_size(case) for case in train])
    median_size, budget = np.median(sizes, axis=0), estimate_budget(device, minutes)
    thicknesses = np.array([np.median(values) for values in _collect_statistic(shapes, "thickness").values()])
    patch_voxels = patch_voxels or _choose_patch_voxels(budget, median_size, voxel_mm, thicknesses.max())
    patch = _shrink_patch(median_size, voxel_mm, patch_voxels)
    levels = {key: (earlier or {}).get(key, value) for key, value in _plan_levels(patch, voxel_mm).items()}
    patch = _round_patch(patch, np.prod(levels["strides"], axis=0))
    # Patches of a larger volume vary more, so batch norm needs a larger batch.
    patch_covers_volume = median_size.prod() <= 4 * patch.prod()
    batch_size = int(np.clip(round(STEP_VOXELS / patch.prod()), 2 if patch_covers_volume else BATCH_SIZE, 8))
    mirror_axes, mirror_pairs = choose_mirror_axes(shapes), find_mirror_pairs(shapes)
    max_stored_voxels = max(math.prod(case["facts"]["size"]) for case in cases)
    companding = _choose_companding(shapes) if hu_window and window is None and base_plan["channels"] == 1 else None
    if companding and earlier and earlier.get("window"):
        companding = earlier.get("companding")
    component_filter = _plan_component_filter(shapes, len(base_plan["classes"]))
    are_organs = len(component_filter["single_pieces"]) == len(base_plan["classes"]) - 1
    label_fraction = np.median([case["facts"]["label_fraction"] / case["facts"]["body_fraction"] for case in train])
    plan = {
        **base_plan,
        "window": hu_window,
        "companding": companding,
        "has_air": bool(np.median([case["facts"]["air_fraction"] for case in train]) > MIN_AIR_FRACTION),
        "spacing": spacing_ranges,
        "largest_volume": int(sizes.prod(1).max()),
        "crop_to_body": crop_to_body,
        "locate": bool(
            are_organs
            and not patch_covers_volume
            and label_fraction <= MAX_LOCATED_FRACTION
            and thicknesses.min() >= MIN_LOCATED_THICKNESS * voxel_mm.min()
        ),
        "patch_size": patch.tolist(),
        "foreground_prob": 0.7 if are_organs and not patch_covers_volume else 0.5,
        "batch_size": batch_size,
        "steps": int(np.clip(round(PASS_COUNT * train_voxels / (batch_size * patch.prod()), -2), *STEP_LIMITS)),
        **levels,
        "network_channels": list(budget.channels if earlier is None else earlier.get("network_channels", CHANNELS)),
        "mirror_axes": mirror_axes,
        "mirror_pairs": mirror_pairs,
        "mirror": bool(mirror_pairs and not mirror_axes and train_voxels <= MAX_MIRRORED_VOXELS * len(train)),
        "rotation": [_choose_rotation(axis, voxel_mm, patch, mirror_axes) for axis in range(3)],
        "overlap": 0.5 if patch_covers_volume else 0.25,
        **component_filter,
        "try_crf": max_stored_voxels * len(base_plan["classes"]) <= MAX_CRF_VALUES,
        "val_interval": max(1, math.ceil((all_voxels - train_voxels) / VALIDATION_VOXELS)),
        **(resumed or {}),
    }
    log_plan(plan)
    return plan


def _group_shapes_by_class(statistics: Mapping[str, Any], indices: Mapping[int, int]) -> dict[int, dict[str, Any]]:
    """Combine the shapes of the mask values that `indices` maps to the same class."""
    groups: dict[int, dict[int, dict[str, Any]]] = {}
    for value, shape in statistics["shapes"].items():
        groups.setdefault(indices[value], {})[value] = shape
    return {index: _combine_shapes(shapes, statistics["counts"]) for index, shapes in groups.items() if index > 0}


def _combine_shapes(shapes: Mapping[int, dict[str, Any]], counts: Mapping[int, int]) -> dict[str, Any]:
    main_value = max(shapes, key=counts.__getitem__)
    fraction = (
        shapes[main_value]["largest_component_fraction"] * counts[main_value] / sum(map(counts.__getitem__, shapes))
    )
    smallest = {key: min(shape[key] for shape in shapes.values()) for key in ("thickness", "smallest_component_mm3")}
    return shapes[main_value] | smallest | {"largest_component_fraction": fraction}


def _collect_statistic(shapes: Shapes, statistic: str) -> dict[int, list[Any]]:
    return {
        index: [case[index][statistic] for case in shapes if index in case] for index in sorted(set().union(*shapes))
    }


def _choose_spacing(
    train: Sequence[dict], shapes: Shapes, requested: Sequence[float] | None
) -> list[list[float]] | None:
    """Choose the minimum, target and maximum mm of each axis. Volumes within the range are not resampled."""
    known_spacings = [case["facts"]["spacing"] for case in train if case["facts"]["spacing"]]
    if requested is not None:
        low = target = high = np.array(parse_numbers("spacing", requested, 3))
        if target.min() <= 0:
            raise InputError(f"spacing must be positive, got {requested!r}")
    elif known_spacings:
        thinnest = min(np.percentile(values, 25) for values in _collect_statistic(shapes, "thickness").values())
        low, median, high = np.percentile(known_spacings, [5, 50, 95], axis=0)
        target = np.maximum(median, thinnest / MAX_VOXELS_ACROSS)
        low, high = low.clip(target / SPACING_TOLERANCE, target), high.clip(target, target * SPACING_TOLERANCE)
    else:
        return None
    return [[float(f"{mm:.4g}") for mm in axis] for axis in zip(0.98 * low, target, 1.02 * high, strict=True)]


def _choose_companding(shapes: Shapes) -> list[float]:
    """Choose the median HU of the median class, and half of the median class's interdecile range."""
    by_class = [np.median(values, axis=0) for values in _collect_statistic(shapes, "intensities").values()]
    lows, medians, highs = np.transpose(by_class)
    return [round(np.median(medians)), max(MIN_COMPANDING_WIDTH, round(np.median(highs - lows) / 2))]


def _choose_patch_voxels(budget: VolumeBudget, size: np.ndarray, voxel_mm: np.ndarray, thickness: float) -> int:
    """Choose small patches, which allow more steps, as long as they show the anatomy around the thickest class."""
    if size.prod() <= BATCH_SIZE * budget.patch_voxels:  # whole volumes take a smaller batch
        return budget.max_patch_voxels
    context_voxels = np.prod(max(MIN_CONTEXT_MM, CONTEXT_THICKNESSES * thickness) / voxel_mm)
    return int(np.clip(context_voxels, budget.patch_voxels, budget.max_patch_voxels))


def _shrink_patch(size: np.ndarray, voxel_mm: np.ndarray, max_voxels: int) -> np.ndarray:
    """Shorten the axis that is longest in mm until the patch has at most `max_voxels`."""
    patch = size.copy()
    while patch.prod() > max_voxels:
        patch[np.argmax(patch * voxel_mm * (patch > 2 * MIN_CELLS))] *= 0.99
    return patch


def _round_patch(patch: np.ndarray, total_strides: np.ndarray) -> np.ndarray:
    """Round to multiples of `total_strides`. Short axes are rounded up, and the others then down to compensate."""
    cells = patch / total_strides
    is_short = cells < MIN_CELLS
    rounded = np.where(is_short, np.ceil(cells), np.floor(cells)) if is_short.any() else np.round(cells)
    return rounded.astype(int) * total_strides


def _plan_levels(patch: np.ndarray, voxel_mm: np.ndarray) -> dict[str, list[list[int]]]:
    """Choose strides and kernel sizes. A thick-slice axis is convolved and pooled once the others are as coarse."""
    strides: list[list[int]] = []
    kernels, is_convolved = [], np.zeros(3, bool)
    while True:
        is_convolved |= (voxel_mm <= 2 * voxel_mm.min()) & (patch > 1)
        kernels.append(np.where(is_convolved, 3, 1).tolist())
        min_cells = MIN_CELLS - (len(kernels) < USUAL_LEVELS)
        if strides and (np.median(patch) < 2 * min_cells or len(kernels) == MAX_LEVELS):
            return {"strides": strides, "kernel_sizes": kernels}
        is_long = patch >= 2 * (MIN_CELLS - 1)
        stride = np.where(is_long & (voxel_mm < 2 * voxel_mm[is_long].min(initial=np.inf)), 2, 1)
        strides.append(stride.tolist())
        patch, voxel_mm = patch / stride, voxel_mm * stride


def _choose_rotation(axis: int, voxel_mm: np.ndarray, patch: np.ndarray, mirror_axes: Sequence[int]) -> float:
    """Choose the maximum angle about `axis`: 0 across thick slices or a thin patch, pi in a symmetric plane."""
    plane = [other for other in range(3) if other != axis]
    anisotropy = voxel_mm[plane].max() / voxel_mm[plane].min()
    if anisotropy > 1.5 or patch[plane].max() > 3 * patch[plane].min():
        return 0.0
    return 3.14 if set(plane) <= set(mirror_axes) and anisotropy < 1.05 else SMALL_ROTATION


def _plan_component_filter(shapes: Shapes, class_count: int) -> dict[str, list]:
    """Find the classes that always form one connected component, and each class's minimum component volume."""
    largest_fractions = _collect_statistic(shapes, "largest_component_fraction")
    smallest_mm3 = _collect_statistic(shapes, "smallest_component_mm3")
    thresholds = [np.percentile(smallest_mm3.get(index, [0]), 5) / 4 for index in range(1, class_count)]
    return {
        "single_pieces": [index for index, fractions in largest_fractions.items() if min(fractions) > 0.9],
        "min_piece_mm3": [float(f"{threshold:.3g}") for threshold in thresholds],
    }
