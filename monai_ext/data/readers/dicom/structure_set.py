"""Rasterize the contours of an RTSTRUCT onto the grid of an image."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from nibabel.affines import apply_affine
from pydicom import Dataset

from monai_ext.data.readers.dicom.frames import get_numbers
from monai_ext.data.readers.dicom.headers import get_text
from monai_ext.data.readers.dicom.label_grid import SAME_PLANE_TOLERANCE, LabelGrid, Patch, build_segment
from monai_ext.data.readers.segments import Segment
from monai_ext.utils.errors import InputError

CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
BOUNDARY_TOLERANCE = 0.02  # in pixels; coordinates are often rounded to 0.01 mm


def read_structure_set(dataset: Dataset, grid: LabelGrid) -> list[Segment]:
    """Read every ROI of `dataset` but those that have only points or open lines, such as an isocenter."""
    if "ROIContourSequence" not in dataset:
        raise InputError(f"{grid.path}: file is truncated or corrupt: it has no ROIContourSequence")
    rois = {int(item.ROINumber): item for item in dataset.StructureSetROISequence}
    to_index, colors = grid.get_index_affine(), {}
    contours: list[tuple[int, np.ndarray]] = []
    for item in dataset.ROIContourSequence:
        number, items = int(item.ReferencedROINumber), item.get("ContourSequence") or ()
        if len(color := tuple(map(int, get_numbers(item, "ROIDisplayColor")))) == 3:
            colors[number] = (color[0], color[1], color[2])
        closed = [contour for contour in items if contour.get("ContourGeometricType") in CLOSED_TYPES]
        contours += [(number, apply_affine(to_index, points)) for points in map(_read_points, closed) if len(points)]
        if items and not closed:
            rois.pop(number, None)
    axis, patches = _rasterize_contours(contours, grid) if contours else (2, {})
    segments = [
        build_segment(
            get_text(roi, "ROIName") or f"ROI {number}", number, colors.get(number), patches.get(number, ()), axis
        )
        for number, roi in rois.items()
    ]
    if contours:
        grid.check_overlap(segments)
    return segments


def _read_points(contour: Dataset) -> np.ndarray:
    """Parse ContourData from its bytes, which is over ten times as fast as pydicom's object per number."""
    element = contour.get_item("ContourData")
    values = b"" if element is None else element.value or b""
    points = np.array(values.rstrip(b"\0 ").split(b"\\") if values else [], float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("ContourData is not finite")
    return points


def _rasterize_contours(
    contours: Sequence[tuple[int, np.ndarray]], grid: LabelGrid
) -> tuple[int, dict[int, list[Patch]]]:
    axis = grid.find_slice_axis(np.max([np.ptp(points, axis=0) for _, points in contours], axis=0))
    positions = np.array([points[:, axis].mean() for _, points in contours])
    ordered = np.sort(positions)
    planes = ordered[np.diff(ordered, prepend=-np.inf) > SAME_PLANE_TOLERANCE]
    polygons = defaultdict(list)
    for (number, points), plane in zip(contours, planes.searchsorted(positions, "right") - 1, strict=True):
        polygons[number, plane].append(np.delete(points, axis, axis=1))
    slices = grid.assign_slices(planes, axis, 0, not grid.is_other_series)
    patches = defaultdict(list)
    for (number, plane), plane_polygons in polygons.items():
        start, shape = grid.clip_box(np.concatenate(plane_polygons), axis)
        if slices[plane] and shape.all():
            mask = fill_polygons([polygon - start for polygon in plane_polygons], shape.tolist())
            patches[number].append(Patch(slices[plane], start, mask))
    return axis, patches


def fill_polygons(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Return the pixels whose center is inside an odd number of the (N, 2) `polygons`, or on an edge of one.

    The even-odd rule makes holes of both inner contours and keyholes. Edges count, because converters trace contours
    through the centers of a mask's boundary pixels.
    """
    starts = np.concatenate(polygons)
    stops = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    edges = np.stack([starts, stops], axis=1)
    is_near_integer = np.abs(edges - np.rint(edges)) <= BOUNDARY_TOLERANCE
    edges = np.where(is_near_integer, np.rint(edges), edges)
    rows, columns, is_last = _intersect_rows(edges, shape[0])
    toggles = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(toggles, (rows[~is_last], np.ceil(columns[~is_last]).clip(0, shape[1]).astype(int)), 1)
    mask = np.bitwise_xor.accumulate(toggles, axis=1)[:, :-1].astype(bool)
    for view, view_edges in ((mask, edges), (mask.T, edges[..., ::-1])):
        rows, columns, _ = _intersect_rows(view_edges, len(view))
        nearest = np.rint(columns)
        is_on_edge = (np.abs(columns - nearest) < 1e-6) & (nearest >= 0) & (nearest < view.shape[1])
        view[rows[is_on_edge], nearest[is_on_edge].astype(int)] = True
    points = edges[:, 0][is_near_integer[:, 0].all(axis=1)].astype(int)  # a contour may be one point
    mask[tuple(points[((points >= 0) & (points < shape)).all(axis=1)].T)] = True
    return mask


def _intersect_rows(edges: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and the column at which `edges` cross integer rows, and whether that is an edge's upper end."""
    edges = edges[edges[:, 0, 0] != edges[:, 1, 0]]
    lower, upper = edges[..., 0].min(axis=1), edges[..., 0].max(axis=1)
    first = np.ceil(lower).clip(0, row_count).astype(int)
    counts = (np.floor(upper) + 1).clip(0, row_count).astype(int) - first
    indices = np.repeat(np.arange(len(edges)), counts)
    rows = first[indices] + np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
    start, step = edges[indices, 0], edges[indices, 1] - edges[indices, 0]
    return rows, start[:, 1] + (rows - start[:, 0]) * step[:, 1] / step[:, 0], rows == upper[indices]
