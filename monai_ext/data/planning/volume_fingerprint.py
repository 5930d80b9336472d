"""Measure the statistics of a labeled volume that the training plan requires."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from monai_ext.data.planning.fingerprint import measure_case
from monai_ext.data.readers.mask_values import replace_values
from monai_ext.data.readers.scans import Scan
from monai_ext.data.readers.segments import Selection
from monai_ext.data.views.volumes import VolumeView
from monai_ext.ops.body_box import BODY_MARGIN, find_body_box
from monai_ext.ops.components import find_bounding_box, label_foreground_pixels
from monai_ext.utils.errors import InputError

__all__ = ["inspect_volume_case"]

MIN_AIR_HU = -1024  # scanners pad the field of view with lower values


def inspect_volume_case(
    case: dict, segments: Selection | None = None, ignore_values: Sequence[int] | None = None
) -> dict[str, Any]:
    """Read and measure the image and mask of `case`.

    ``size`` and ``spacing`` are in RAS order, and ``shapes`` holds the shape statistics of each mask value.
    """
    scan, mask, statistics = measure_case(case, segments, ignore_values)
    if scan.values.ndim != 4:
        raise InputError(f"{scan.path}: the model requires a 3D volume, got a 2D image")
    view = VolumeView(mask.shape, scan.affine, scan.grid.get("mm_per_unit"))
    voxel_mm = np.ones(3) if view.spacing is None else view.spacing
    numbers = {value: index for index, value in enumerate(statistics["counts"], 1)}
    indices = replace_values(mask, numbers, np.min_scalar_type(len(numbers)))
    ras_indices, ras_values = view.turned(indices[None])[0], view.turned(scan.values)[0]
    boxes = zip(statistics["counts"], ndimage.find_objects(ras_indices), strict=True)
    shapes = {
        value: _measure_shape(ras_indices, ras_values, box, index, voxel_mm)
        for index, (value, box) in enumerate(boxes, 1)
    }
    encoding = [case.get("label_schema"), *map(statistics.get, ("segments", "palette", "ignored_checksum"))]
    return statistics | {
        "size": view.size,
        "spacing": None if view.spacing is None else view.spacing.tolist(),
        "shapes": shapes,
        **_measure_boxes(scan, indices, statistics["is_ct"]),
        "air_fraction": _measure_air_fraction(scan.values[0]),
        "digest": _compute_case_digest(scan, mask, encoding),
    }


def _measure_boxes(scan: Scan, indices: np.ndarray, is_ct: bool) -> dict[str, Any]:
    """Measure the bounding boxes of the body and of the label, as fractions of the volume."""
    body_box = find_body_box(scan.values[: scan.channels], air=MIN_AIR_HU if is_ct else -np.inf)
    label_box = find_bounding_box(indices > 0, margin=BODY_MARGIN)
    return {
        "body_fraction": indices[body_box].size / indices.size,
        "label_fraction": indices[label_box].size / indices.size,
        "is_label_in_body": bool(np.count_nonzero(indices[body_box]) == np.count_nonzero(indices)),
    }


def _measure_shape(
    indices: np.ndarray, values: np.ndarray, box: tuple[slice, ...], index: int, voxel_mm: np.ndarray
) -> dict[str, Any]:
    inside = indices[box] == index
    voxel_count, padded = np.count_nonzero(inside), np.pad(inside, 1)
    component_sizes = np.bincount(label_foreground_pixels(inside))[1:]
    face_counts = [np.count_nonzero(np.diff(padded, axis=axis)) for axis in range(3)]
    profiles = [inside.sum(others) for others in ((1, 2), (0, 2), (0, 1))]
    coordinates = [np.arange(bounds.start, bounds.stop) for bounds in box]
    center = np.array(list(map(np.dot, profiles, coordinates))) / voxel_count
    return {
        "offset": (center - (np.array(indices.shape) - 1) / 2).tolist(),  # from the volume's center, in voxels
        "extent": list(inside.shape),
        "intensities": np.percentile(np.nan_to_num(values[box][inside].astype(np.float32)), [10, 50, 90]).tolist(),
        # The diameter for a sphere; smaller for flat or branched shapes.
        "thickness": float(9 * voxel_count / (face_counts / voxel_mm).sum()),
        "largest_component_fraction": float(component_sizes.max() / voxel_count),
        "smallest_component_mm3": float(component_sizes.min() * voxel_mm.prod()),
    }


def _measure_air_fraction(values: np.ndarray) -> float:
    """Estimate the fraction of voxels near the minimum intensity, which is air in MR."""
    sample = np.nan_to_num(values[tuple(slice(None, None, max(1, length // 32)) for length in values.shape)])
    low, high = np.percentile(sample, [0.5, 99])
    return float(np.mean(sample <= low + 0.05 * (high - low)))


def _compute_case_digest(scan: Scan, mask: np.ndarray, encoding: object) -> str:
    """Hash the decoded content; hashing the file would miss the data file of an MHD or NHDR header."""
    digest = hashlib.sha256(repr((np.asarray(scan.affine).tolist(), scan.grid.get("mm_per_unit"), encoding)).encode())
    for values in (*scan.values, mask):
        digest.update(repr((values.shape, values.dtype)).encode())
        digest.update(np.ascontiguousarray(values.T).data)  # volume files store the first axis fastest
    return digest.hexdigest()
