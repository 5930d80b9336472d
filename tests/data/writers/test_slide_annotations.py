from xml.etree import ElementTree

import shapely

from monai_ext.data import read_class_polygons, write_asap_xml


def test_asap_xml_keeps_holes_origin_and_names(tmp_path):
    ring = shapely.box(0, 0, 100, 100).difference(shapely.box(20, 20, 80, 80))
    region = shapely.MultiPolygon([ring, shapely.box(40, 40, 50.5, 50)])
    class_name = 'Tumör <"&>'
    properties = {"name": "a\0</Annotation>", "classification": {"name": class_name, "color": [200, 0, 10]}}
    features = [{"geometry": region.__geo_interface__, "properties": properties}]
    write_asap_xml(path := tmp_path / "a.xml", features, origin=(1000, 2000))

    (actual_name, actual), *others = read_class_polygons(path).items()
    assert (actual_name, others) == (class_name, [])
    assert actual.equals(shapely.transform(region, lambda points: points + [2000, 1000]))  # noqa: RUF005
    # ASAP's XmlRepository needs every group declared, and uses Order as an array index.
    root = ElementTree.parse(path).getroot()
    groups = {group.get("Name"): group.get("Color") for group in root.iterfind("AnnotationGroups/Group")}
    assert groups == {class_name: "#C8000A", "Exclusion": "#000000"}
    assert root.find("Annotations/Annotation").get("Name") == "a\ufffd</Annotation>"
    for annotation in root.iterfind("Annotations/Annotation"):
        assert [vertex.get("Order") for vertex in annotation.find("Coordinates")] == ["0", "1", "2", "3"]
