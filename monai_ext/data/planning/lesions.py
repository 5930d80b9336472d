"""Measure lesion cases, and derive the training plan from their statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from monai_ext.data.planning.fingerprint import choose_window, log_plan, measure_case, plan_channels_and_classes
from monai_ext.data.readers.segments import Selection
from monai_ext.data.views.slices import SliceView

__all__ = ["inspect_lesion_case", "plan_lesion_training"]

MAX_DIAMETER = 64  # pixels; larger lesions are downsampled
MIN_CELLS = 8  # the median lesion's minimum diameter, in cells of the first level or else of the subpixel logits


def inspect_lesion_case(
    case: dict, segments: Selection | None = None, ignore_values: Sequence[int] | None = None
) -> dict[str, Any]:
    """Read the image and mask of `case`, and return the statistics that `plan_lesion_training` requires."""
    scan, mask, statistics = measure_case(case, segments, ignore_values)
    view = SliceView(mask.shape, scan.affine, scan.grid.get("mm_per_unit"))
    mask_slices = view.slices(torch.from_numpy(mask[None] > 0))
    areas = mask_slices.sum((1, 2, 3)).numpy()
    return statistics | {
        "diameter": float(2 * np.sqrt(np.median(areas[areas > 0]) / np.pi)) if areas.any() else None,
        "slices": len(mask_slices),
        "size": max(mask_slices.shape[2:]),
        "spacing": None if view.pixel_mm is None else float(view.pixel_mm.mean()),
    }


def plan_lesion_training(
    cases: Sequence[dict],
    train: Sequence[dict],
    modality: str = "auto",
    window: Sequence[float] | None = None,
    class_names: Sequence[str] | None = None,
    context: bool = True,
    segments: Selection | None = None,
    ignore_values: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Derive the training plan, which a run stores, from the statistics of the cases.

    Args:
        cases: all cases, with the ``facts`` of `inspect_lesion_case`. They determine the channels and classes.
        train: the training cases, which determine all other entries.
        modality: ``CT`` is windowed and ``MR`` z-scored; ``auto`` detects CT by the HU of air.
        window: the minimum and maximum HU, instead of the range measured around the lesions.
        class_names: the names of the foreground classes, in the order of their mask values.
        context: add each slice's neighbors as input channels, if the cases are volumes.
        segments: the names of the segments to train on, or a dictionary of each class's segment names.
        ignore_values: the mask values of unlabeled voxels.
    """
    statistics = [case["facts"] for case in train]
    spacings = [entry["spacing"] for entry in statistics if entry["spacing"]]
    plan = {
        **plan_channels_and_classes(cases, train, class_names, "lesion", False, segments, ignore_values),
        "slices": 3 if context and statistics and all(entry["slices"] > 1 for entry in statistics) else 1,
        "window": choose_window(train, modality, window),
        "spacing": round(float(np.median(spacings)), 4) if spacings else None,
    }
    if not cases:
        return plan | _choose_scale(MAX_DIAMETER, 256)
    diameter = np.median([entry["diameter"] for entry in statistics if entry["diameter"]])
    plan |= _choose_scale(float(diameter), float(np.median([entry["size"] for entry in statistics])))
    log_plan(plan)
    return plan


def _choose_scale(diameter: float, size: float) -> dict[str, Any]:
    zoom = round(min(1.0, MAX_DIAMETER / diameter), 3)
    stride = 4 if diameter * zoom >= 4 * MIN_CELLS else 2 if diameter * zoom >= MIN_CELLS else 1
    subpixel = stride > 1 and diameter * zoom < stride * MIN_CELLS
    size_multiple = 8 * stride
    padded_size = size_multiple * max(2, int(np.ceil(size * zoom / size_multiple)))
    patch_size = min(64 if subpixel else 64 * stride, 192, padded_size)
    return {"zoom": zoom, "stem_stride": stride, "subpixel": subpixel, "patch_size": patch_size}
