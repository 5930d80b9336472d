"""Write polygons as ASAP XML."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

from monai_ext.utils.files import StrPath, atomic_write

__all__ = ["write_asap_xml"]

HOLE_GROUP, HOLE_COLOR = "Exclusion", "#000000"
NO_GROUP = "None"
DEFAULT_COLOR = (244, 250, 88)
_INVALID_XML_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_asap_xml(path: StrPath, features: Iterable[Mapping[str, Any]], origin: tuple[int, int] = (0, 0)) -> None:
    """Write the polygons of GeoJSON features as ASAP XML, with one group per class.

    ASAP's polygons have no holes, so each hole is a polygon of the group ``Exclusion``, as in Camelyon16.

    Args:
        path: the output file, which is written atomically.
        features: features in QuPath's format, with the optional properties ``name`` and ``classification``.
        origin: the slide's `Slide.origin`. QuPath's coordinates are relative to it, and ASAP's are not.
    """
    import shapely.geometry

    root = ElementTree.Element("ASAP_Annotations")
    annotations, groups = (ElementTree.SubElement(root, tag) for tag in ("Annotations", "AnnotationGroups"))
    colors: dict[str, str] = {}

    def add_polygon(ring: Any, name: str, group: str, color: str) -> None:
        colors.setdefault(group, color)
        element = _add_element(annotations, "Annotation", Name=name, Type="Polygon", PartOfGroup=group, Color=color)
        coordinates = _add_element(element, "Coordinates")
        for index, (x, y) in enumerate(shapely.get_coordinates(ring)[:-1] + origin[::-1]):
            _add_element(coordinates, "Coordinate", Order=str(index), X=f"{x:.3f}", Y=f"{y:.3f}")

    for index, feature in enumerate(features):
        properties = feature.get("properties") or {}
        name, classification = properties.get("name") or f"Annotation {index}", properties.get("classification") or {}
        color = "#" + bytes(classification.get("color", DEFAULT_COLOR)).hex().upper()
        for polygon in shapely.get_parts(shapely.geometry.shape(feature["geometry"])):
            add_polygon(polygon.exterior, name, classification.get("name") or NO_GROUP, color)
            for ring in polygon.interiors:
                add_polygon(ring, f"Hole in {name}", HOLE_GROUP, HOLE_COLOR)
    for group, color in colors.items():  # ASAP rejects a file that uses an undeclared group
        if group != NO_GROUP:
            _add_element(_add_element(groups, "Group", Name=group, PartOfGroup=NO_GROUP, Color=color), "Attributes")
    ElementTree.indent(root, "\t")
    with atomic_write(path) as temporary_path:
        ElementTree.ElementTree(root).write(temporary_path, "utf-8", xml_declaration=True)


def _add_element(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    """Append an element. ElementTree escapes markup, but writes the control characters that XML forbids."""
    valid_attributes = {key: _INVALID_XML_CHARACTER.sub("\ufffd", value) for key, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, valid_attributes)
