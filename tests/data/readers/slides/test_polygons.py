import json

import numpy as np
import pytest
import shapely

from monai_ext.data import InputError, read_class_polygons, read_outlines


def create_square(left, top, side, classification=None, **properties):
    if classification:
        properties["classification"] = {"name": classification}
    geometry = shapely.box(left, top, left + side, top + side).__geo_interface__
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def format_aperio_region(points, region_type=0, is_negative=False, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    attributes = f'Type="{region_type}" NegativeROA="{int(is_negative)}" Text="{text}"'
    return f"<Region {attributes}><Attributes/><Vertices>{vertices}</Vertices></Region>"


def format_aperio_square(low, high, **options):
    return format_aperio_region([(low, low), (high, low), (high, high), (low, high)], **options)


@pytest.fixture
def write_geojson(tmp_path):
    def write_features(*features):
        (tmp_path / "a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return tmp_path / "a.geojson"

    return write_features


@pytest.fixture
def write_aperio(tmp_path):
    def write_layers(*layers):
        elements = (
            f'<Annotation Id="{index}" Name="{name}" Type="4"><Regions>{"".join(regions)}</Regions></Annotation>'
            for index, (name, *regions) in enumerate(layers, 1)
        )
        (tmp_path / "a.xml").write_text(f'<Annotations MicronsPerPixel="0.5">{"".join(elements)}</Annotations>')
        return tmp_path / "a.xml"

    return write_layers


TUMOR = create_square(100, 100, 300, "Tumor")
POINT = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [700, 700]}, "properties": {}}


@pytest.mark.parametrize("groups", [None, ["Tumour"]])
@pytest.mark.parametrize(
    "other",
    [
        create_square(101, 0, 1000, "Lymph node"),
        create_square(120, 120, 200, "Lymph node"),
        create_square(101, 0, 1000, "Normal"),
        create_square(101, 0, 1000, "Ignore*"),
        create_square(0, 0, 1000),
        create_square(500, 0, 300, name="Normal"),
        create_square(500, 0, 300, name="normal tissue 2"),
        create_square(200, 200, 10, "Immune cells", objectType="cell"),
        create_square(200, 200, 10, "Negative", objectType="detection"),
        create_square(600, 600, 10, "Tumor", object_type="detection"),
        create_square(200, 200, 10) | {"id": "PathCellObject"},
        POINT,
    ],
)
def test_other_objects_do_not_change_tumor(write_geojson, other, groups):
    assert read_outlines(write_geojson(TUMOR, other), groups).equals(shapely.box(100, 100, 400, 400))


def test_larger_polygon_of_any_class_does_not_cut_tumor(write_geojson):
    path = write_geojson(TUMOR, create_square(101, 0, 1000, "Axilla"), create_square(200, 200, 10, "Vessel"))
    assert read_outlines(path, ["Tumor"]).area == 300**2 - 10**2
    areas = {name: region.area for name, region in read_class_polygons(path).items()}
    assert areas == {"Axilla": 1000**2 - 299 * 300, "Tumor": 300**2 - 10**2, "Vessel": 10**2}


def test_name_is_class_of_unclassified_annotation(write_geojson):
    path = write_geojson(create_square(0, 0, 100, name="Tumor 1"), create_square(200, 0, 300, name="Normal"))
    assert read_outlines(path).area == read_outlines(path, "Tumor").area == 100**2
    assert list(read_class_polygons(path)) == ["Normal", "Tumor"]


def test_child_objects_are_read(write_geojson):
    assert read_outlines(write_geojson(create_square(0, 0, 900, "Tissue", childObjects=[TUMOR]))).area == 300**2


@pytest.mark.parametrize(
    ("features", "groups", "cause"),
    [
        ([TUMOR, create_square(500, 0, 50)], None, "polygons without a class"),
        ([create_square(0, 0, 50, name="Fold")], None, "unknown annotation class 'Fold'"),
        ([TUMOR, create_square(500, 0, 50, "Metastasis")], ["Tumor", "Metastsis"], "spelled 'Metastasis'"),
        ([create_square(0, 0, 50)], ["Tumor"], "matches none of its classes 'None'"),
        ([TUMOR, POINT | {"properties": {"classification": "ITC"}}], None, "x=700, y=700 is outside"),
        ([create_square(0, 0, 9, objectType="cell")], None, "only detections"),
        ([create_square(0, 0, 90), create_square(0, 0, 9, "Tumor", objectType="cell")], None, "only detections have"),
    ],
)
def test_ambiguous_annotations_are_rejected(write_geojson, features, groups, cause):
    with pytest.raises(InputError, match=f"a.geojson: .*{cause}"):
        read_outlines(write_geojson(*features), groups)


def test_tumor_groups_accept_unclassified_polygons_and_tumor_free_files(write_geojson):
    assert read_outlines(write_geojson(TUMOR, create_square(500, 0, 50)), ["Tumor", "None"]).area == 300**2 + 50**2
    path = write_geojson(create_square(0, 0, 900, "Lymph node"), create_square(0, 0, 50, "Stroma"))
    assert read_outlines(path, ["Tumor"]).is_empty


def test_aperio_negative_region_applies_to_its_layer(write_aperio):
    tumor = ("Tumor", format_aperio_square(0, 100), format_aperio_square(20, 70, is_negative=True))
    normal = ("Normal", format_aperio_square(-100, 500), format_aperio_square(0, 10, is_negative=True))
    assert read_outlines(write_aperio(tumor)).area == read_outlines(write_aperio(tumor, normal)).area == 7500


def test_aperio_ellipse_and_rectangle_are_polygons_and_ruler_is_not(write_aperio):
    regions = [
        format_aperio_region([(500 * index, 0), (500 * index + 200, 100)], region_type=index) for index in (1, 2, 3, 4)
    ]
    assert read_outlines(write_aperio(("", *regions))).area == pytest.approx(20_000 * (1 + np.pi / 4), rel=1e-3)


def test_aperio_class_comes_from_region_text_or_layer(write_aperio):
    regions = format_aperio_square(0, 10, text="check this"), format_aperio_square(20, 50, text="Normal")
    assert read_outlines(write_aperio(("Tumor", *regions))).area == 100
    path = write_aperio(("", format_aperio_square(0, 10)), ("", format_aperio_square(20, 50)))
    assert read_outlines(path, ["Layer 2"]).area == 900
    with pytest.raises(InputError, match="unknown annotation class 'Layer 1', 'Layer 2'"):
        read_outlines(path)
