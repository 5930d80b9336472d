"""Combine the polygons of an annotation file into a tumor region, or into one region per class."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from monai_ext.data.readers.slides.annotation_classes import (
    Annotation,
    Role,
    check_groups,
    find_default_tumors,
    get_role,
    is_in_groups,
)
from monai_ext.data.readers.slides.annotation_formats import is_nested, read_annotations
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

__all__ = ["read_class_polygons", "read_outlines"]

logger = logging.getLogger(__name__)

POLYGON_EXTENSIONS = (".xml", ".geojson", ".json")


def read_outlines(path: StrPath, tumor_groups: Collection[str] | None = None, origin: tuple[int, int] = (0, 0)) -> Any:
    """Return the tumor region of an annotation file as a Shapely geometry in level-0 (x, y) pixels.

    Holes, exclusions and smaller polygons of other classes are subtracted; a tumor inside a larger polygon is kept.
    QuPath's detections are ignored, as are points and lines unless they mark a tumor that has no polygon.

    Args:
        path: ASAP XML, Aperio XML, QuPath GeoJSON, or JSON with ``positive`` and ``negative`` lists of ``vertices``.
        tumor_groups: the groups or classes that are tumor; ``None`` in the list selects polygons without a class. By
            default, common names are recognized, and any other name raises `InputError`.
        origin: the slide's `Slide.origin`, to which GeoJSON coordinates are relative.
    """
    path = Path(path)
    polygons, others = _read_polygons(path, origin)
    if tumor_groups is None:
        is_tumor = find_default_tumors(path, polygons)
        markers = [other for other in others if get_role(other.class_name) is Role.TUMOR]
    else:
        groups = [str(name) for name in ([tumor_groups] if isinstance(tumor_groups, str | int) else tumor_groups)]
        check_groups(path, polygons, groups)
        is_tumor = [is_in_groups(polygon, groups) for polygon in polygons]
        markers = [other for other in others if other.class_name and is_in_groups(other, groups)]
    tumors = [polygon for polygon, is_selected in zip(polygons, is_tumor, strict=True) if is_selected]
    region = _merge_polygons(
        tumors, [polygon for polygon, is_selected in zip(polygons, is_tumor, strict=True) if not is_selected]
    )
    has_tumor_class = any(tumor.class_name for tumor in tumors)
    for marker in markers:
        if marker.is_detection and not has_tumor_class:
            raise InputError(
                f"{path}: only detections have the class {marker.class_name!r}; "
                "give the tumor annotations that class in QuPath, and export them again"
            )
        if not marker.is_detection and not region.intersects(marker.shape):
            x, y = marker.shape.representative_point().coords[0][:2]
            raise InputError(
                f"{path}: a point or line of the class {marker.class_name!r} at x={x:.0f}, y={y:.0f} is outside all "
                "tumor polygons; replace it with a polygon, or delete it"
            )
    return region


def read_class_polygons(path: StrPath, origin: tuple[int, int] = (0, 0)) -> dict[str, Any]:
    """Return the region of each class of an annotation file, as a Shapely geometry in level-0 (x, y) pixels.

    Where classes overlap, the smaller polygon takes precedence. Exclusions are subtracted from all classes, and
    polygons without a class have the name ``""``. See `read_outlines` for the arguments.
    """
    polygons = _read_polygons(Path(path), origin)[0]
    by_class = defaultdict(list)
    for polygon in polygons:
        by_class[polygon.class_name].append(polygon)
    return {
        name: _merge_polygons(members, [polygon for polygon in polygons if polygon.class_name != name])
        for name, members in sorted(by_class.items())
        if get_role(name) is not Role.EXCLUSION
    }


def _read_polygons(path: Path, origin: tuple[int, int]) -> tuple[list[Annotation], list[Annotation]]:
    """Return the polygon annotations of a file, and its points, lines and detections."""
    polygons: list[Annotation] = []
    others: list[Annotation] = []
    for annotation in read_annotations(path, origin):
        (polygons if annotation.shape.area and not annotation.is_detection else others).append(annotation)
    if others and not polygons:
        content = "detections" if any(other.is_detection for other in others) else "points and lines"
        raise InputError(f"{path}: expected polygon annotations, got only {content}")
    if others:
        logger.debug("%s: ignoring %d points, lines and detections", path, len(others))
    return polygons, others


def _merge_polygons(selected: Sequence[Annotation], others: Sequence[Annotation]) -> Any:
    """Return the union of the `selected` polygons, without the holes that the `others` make in them."""
    import shapely

    tree = shapely.STRtree([other.shape for other in others])
    regions = []
    for polygon in selected:
        candidates = (others[index] for index in tree.query(polygon.shape, "intersects"))
        holes = [other.shape for other in candidates if _is_hole(other, polygon)]
        regions.append(polygon.shape.difference(shapely.union_all(holes)) if holes else polygon.shape)
    return shapely.union_all(regions)


def _is_hole(other: Annotation, polygon: Annotation) -> bool:
    role = get_role(other.class_name)
    if role is Role.EXCLUSION:
        return not is_nested(polygon.shape, other.shape)
    if role is Role.CONTAINER:  # a tumor may be larger than its node
        return False
    return get_role(polygon.class_name) is Role.CONTAINER or other.shape.area < polygon.shape.area
