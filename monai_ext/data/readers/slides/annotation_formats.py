"""Parse ASAP XML, Aperio XML, QuPath GeoJSON and Camelyon16's JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from monai_ext.data.readers.slides.annotation_classes import Annotation, Role, derive_class, get_role, select_class
from monai_ext.data.readers.tables import MAX_LIST_BYTES
from monai_ext.utils.errors import InputError, reading

APERIO_POLYGON, APERIO_RECTANGLE, APERIO_ELLIPSE, APERIO_ARROW, APERIO_RULER = "01234"
APERIO_RESULT_LAYER = "3"  # an algorithm's output, which repeats the regions that it analyzed
# QuPath 0.2 stores the object type as the feature's id.
QUPATH_DETECTIONS = (
    *("detection", "cell", "tile", "tmaCore", "tma_core"),
    *("PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject"),
)
MIN_NESTED_FRACTION = 0.5


def read_annotations(path: Path, origin: tuple[int, int]) -> list[Annotation]:
    """Return the valid, non-empty shapes of an annotation file, in level-0 (x, y) pixels."""
    with reading(path, "annotations"):
        if path.stat().st_size > MAX_LIST_BYTES:
            raise InputError(f"{path}: file exceeds the limit of {MAX_LIST_BYTES >> 20} MB for annotations")
        annotations = _read_xml(path) if path.suffix.lower() == ".xml" else _read_json(path, origin)
        return [annotation for annotation in annotations if not annotation.shape.is_empty]


def is_nested(shape: Any, other: Any) -> bool:
    """Return whether `shape` is an island in the larger `other`. A drawn polygon may cross the border slightly."""
    return other.area >= shape.area and shape.intersection(other).area > MIN_NESTED_FRACTION * shape.area


def _repair_shape(shape: Any) -> Any:
    """Resolve self-intersections, which freehand polygons often have."""
    import shapely

    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError("a coordinate is not a finite number")
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def _create_shape(points: list, is_polygon: bool) -> Any:
    import shapely

    return _repair_shape(shapely.Polygon(points) if is_polygon and len(points) >= 3 else shapely.MultiPoint(points))


def _parse_points(vertices: list[ElementTree.Element]) -> list[list[float]]:
    # ASAP and ImageScope write the decimal comma of the user's locale.
    return [[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in vertices]


def _read_xml(path: Path) -> Iterator[Annotation]:
    root = ElementTree.parse(path).getroot()
    if root.tag == "ASAP_Annotations":
        return _read_asap(root)
    if root.tag == "Annotations" and all(child.find("Regions") is not None for child in root):
        return _read_aperio(root)
    raise InputError(
        f"{path}: file is not ASAP XML or Aperio XML: expected the root <ASAP_Annotations>, "
        f"or <Annotations> with <Regions> in each layer; got <{root.tag}>"
    )


def _read_asap(root: ElementTree.Element) -> Iterator[Annotation]:
    parents = {group.get("Name", ""): group.get("PartOfGroup", "None") for group in root.iter("Group")}
    for element in root.iter("Annotation"):
        if (shape_type := element.get("Type", "Polygon")) == "Measurement":
            continue
        vertices = sorted(element.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        shape = _create_shape(_parse_points(vertices), shape_type in ("Polygon", "Spline", "Rectangle"))
        groups: list[str] = []
        group = element.get("PartOfGroup", "None")
        while group not in ("None", "", *groups):
            groups.append(group)
            group = parents.get(group, "None")
        name = element.get("Name", "")
        yield Annotation(shape, select_class(groups or [derive_class(name)]), tuple(groups or [name]))


def _read_aperio(root: ElementTree.Element) -> Iterator[Annotation]:
    import shapely

    layers = [layer for layer in root if layer.get("Type") != APERIO_RESULT_LAYER]
    layers = [layer for layer in layers if any(_parse_aperio_region(region).area for region in layer.iter("Region"))]
    for layer in layers:
        # ImageScope shows an unnamed layer as "Layer 1". Several layers are classes that differ only in color.
        layer_name = layer.get("Name") or f"Layer {layer.get('Id', '')}"
        layer_class = derive_class(layer_name) or (layer_name if len(layers) > 1 else "")
        regions = [(region, _parse_aperio_region(region)) for region in layer.iter("Region")]
        positives = [(region, shape) for region, shape in regions if region.get("NegativeROA") != "1"]
        negatives = shapely.STRtree([shape for region, shape in regions if region.get("NegativeROA") == "1"])
        if not positives:
            yield from (Annotation(shape, "Exclusion") for shape in negatives.geometries)
        for region, shape in positives:
            holes = [hole for hole in negatives.geometries[negatives.query(shape)] if not is_nested(shape, hole)]
            attributes = region.iterfind("Attributes/Attribute")
            texts = [region.get("Text", ""), *(attribute.get("Value", "") for attribute in attributes)]
            classes = [derive_class(text) for text in texts]
            # A region's text is often a comment, so it overrides a named layer only if it is a known class.
            if derive_class(layer_name):
                classes = [name for name in classes if get_role(name) is not Role.UNKNOWN]
            remainder = shape.difference(shapely.union_all(holes)) if holes else shape
            yield Annotation(remainder, select_class(classes) or layer_class, (*texts, *classes, layer_name))


def _parse_aperio_region(region: ElementTree.Element) -> Any:
    import shapely

    points, region_type = _parse_points(list(region.iter("Vertex"))), region.get("Type", APERIO_POLYGON)
    if region_type in (APERIO_ARROW, APERIO_RULER):
        return shapely.MultiPoint()
    if len(points) == 2 and region_type in (APERIO_RECTANGLE, APERIO_ELLIPSE):  # the corners of its bounding box
        unit_shape = shapely.box(-1, -1, 1, 1) if region_type == APERIO_RECTANGLE else shapely.Point(0, 0).buffer(1, 32)
        points = (shapely.get_coordinates(unit_shape) * np.ptp(points, axis=0) / 2 + np.mean(points, 0)).tolist()
    return _create_shape(points, region_type in (APERIO_POLYGON, APERIO_RECTANGLE, APERIO_ELLIPSE))


def _read_json(path: Path, origin: tuple[int, int]) -> Iterator[Annotation]:
    content = json.loads(path.read_bytes())
    if isinstance(content, dict) and "positive" in content:
        for key, class_name in (("positive", "positive"), ("negative", "exclusion")):
            for polygon in content.get(key, ()):
                yield Annotation(_create_shape(polygon["vertices"], True), class_name)
        return
    for feature in content.get("features", [content]) if isinstance(content, dict) else content:
        yield from _read_feature(path, feature, origin)


def _read_feature(path: Path, feature: Any, origin: tuple[int, int]) -> Iterator[Annotation]:
    import shapely.geometry

    if not isinstance(feature, dict) or not {"geometry", "coordinates"} & feature.keys():
        raise InputError(f"{path}: file is not GeoJSON: expected features that have a geometry")
    properties = feature.get("properties") or {}
    object_type = properties.get("objectType") or properties.get("object_type") or feature.get("id")
    keys = ("classification", "class", "class_name", "label")
    classification = next((properties[key] for key in keys if properties.get(key) not in (None, "")), "")
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names", "")
    class_name = ": ".join(classification) if isinstance(classification, list) else str(classification)
    name = class_name or str(properties.get("name") or "")
    class_name = class_name or derive_class(name)
    if (geometry := feature.get("geometry", feature)) is not None and object_type != "root":
        shape = shapely.transform(shapely.geometry.shape(geometry), lambda points: points + origin[::-1])
        for part in shapely.get_parts(shapely.get_parts(shape)):
            yield Annotation(_repair_shape(part), class_name, (name,), object_type in QUPATH_DETECTIONS)
    for child in properties.get("childObjects", ()):
        yield from _read_feature(path, child, origin)
