import json
import tracemalloc

import numpy as np
import pytest
import shapely
import tifffile
from matplotlib.path import Path as Ring
from PIL import Image

from monai_ext.data import InputError, read_annotation, read_outlines
from monai_ext.data.readers.slides.annotations import check_mask_value

SHAPE, STEP = (800, 1200), (10, 10)


def create_square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side], [left, top]]


def format_asap_xml(*polygons):
    parts = [
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{i}" X="{x},0" Y="{y}" />' for i, (x, y) in reversed(list(enumerate(ring))))
        + "</Coordinates></Annotation>"
        for group, ring in polygons
    ]
    return f"<ASAP_Annotations><Annotations>{''.join(parts)}</Annotations></ASAP_Annotations>"


def create_feature(name, *rings):
    properties = {"classification": {"name": name}} if name else {}
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}


OUTER, HOLE, NESTED = create_square(500, 100, 400), create_square(600, 200, 200), create_square(650, 250, 50)
EXPECTED = np.zeros((80, 120), bool)
EXPECTED[10:50, 50:90], EXPECTED[20:40, 60:80], EXPECTED[25:30, 65:70] = True, False, True
FILES = {
    "camelyon16.xml": format_asap_xml(("_0", OUTER), ("_2", HOLE), ("_1", NESTED)),
    "camelyon17.xml": format_asap_xml(("Exclusion", HOLE), ("Tumor", OUTER), ("metastases", NESTED)),
    "holes.geojson": json.dumps({"features": [create_feature("Tumor", OUTER, HOLE), create_feature(None, NESTED)]}),
    "classes.json": json.dumps(
        [create_feature("Tumor", OUTER), create_feature("Ignore*", HOLE), create_feature("tumour", NESTED)]
    ),
    "ncrf.json": json.dumps(
        {"positive": [{"vertices": OUTER}, {"vertices": NESTED}], "negative": [{"vertices": HOLE}]}
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_preserves_holes_and_nested_polygons(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], encoding="utf-8-sig")
    assert np.array_equal(read_annotation(tmp_path / name, SHAPE, STEP), EXPECTED)


@pytest.mark.parametrize(("name", "zoom"), [("mask.png", 10), ("mask.jpg", 10), ("small.tif", 2), ("large.tif", 50)])
def test_mask_of_any_scale_gives_same_grid(tmp_path, name, zoom):
    mask = np.kron(EXPECTED, np.full((zoom, zoom), 255, np.uint8))
    if name.endswith(".tif"):
        tifffile.imwrite(tmp_path / name, mask, tile=(256, 256), compression="zlib")
    else:
        Image.fromarray(mask).save(tmp_path / name)
    assert np.array_equal(read_annotation(tmp_path / name, SHAPE, STEP), EXPECTED)


def test_pyramidal_mask_is_read_at_coarse_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "mask.tif") as file:
        file.write(np.zeros((4800, 7200), np.uint8), tile=(512, 512), compression="zlib", metadata=None)
        for zoom in (15, 4):
            level = np.kron(EXPECTED, np.ones((zoom, zoom), np.uint8))
            file.write(level, tile=(256, 256), subfiletype=1, compression="zlib", metadata=None)
    assert np.array_equal(read_annotation(tmp_path / "mask.tif", SHAPE, STEP), EXPECTED)


def test_ambiguous_or_mismatched_mask_is_rejected(tmp_path):
    Image.fromarray(EXPECTED.astype(np.uint8) + 1).save(path := tmp_path / "mask.png")
    with pytest.raises(InputError, match=r"values 1, 2; .* mask_value"):
        read_annotation(path, SHAPE, STEP)
    assert np.array_equal(read_annotation(path, SHAPE, STEP, mask_value=2), EXPECTED)
    with pytest.raises(InputError, match="does not match the aspect ratio"):
        read_annotation(path, SHAPE[::-1], STEP)


def test_unknown_class_is_rejected(tmp_path):
    (path := tmp_path / "a.geojson").write_text(
        json.dumps([create_feature("Lesion A", OUTER), create_feature("Stroma", HOLE)])
    )
    with pytest.raises(InputError, match=r"'Lesion A', 'Stroma'; .* tumor_groups"):
        read_outlines(path)
    assert read_outlines(path, ["lesion a"]).area == 400**2 - 200**2


def test_unmatched_group_or_mask_value_is_rejected(tmp_path):
    (tmp_path / "a.xml").write_text(FILES["camelyon17.xml"])
    Image.fromarray(EXPECTED).save(tmp_path / "a.png")
    for name, cause in {"a.xml": "matches none of its classes .*'Tumor'", "a.png": "mask_value=7; got 255"}.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_annotation(tmp_path / name, SHAPE, STEP, ["Tumr"], mask_value=7)


def test_mask_value_must_occur_in_one_mask_of_dataset(tmp_path):
    labels = ["normal", tmp_path / "a.xml", tmp_path / "normal.png", tmp_path / "tumor.png"]
    Image.fromarray(np.ones((80, 120), np.uint8)).save(labels[2])
    Image.fromarray(EXPECTED.astype(np.uint8) + 1).save(labels[3])
    check_mask_value(labels, 2)
    assert not read_annotation(labels[2], SHAPE, STEP, mask_value=2, allow_missing_value=True).any()
    with pytest.raises(InputError, match="no mask has mask_value=3"):
        check_mask_value(labels, 3)


@pytest.mark.parametrize("seed", range(10))
def test_rasterization_matches_matplotlib_for_any_format_and_vertex_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    angles, radii = np.linspace(0, 2 * np.pi, 12, endpoint=False), rng.uniform(50, 390, (12, 1))
    ring = (np.c_[np.cos(angles), np.sin(angles)] * radii + (600, 400)).round() + np.array([0, 0.123])
    centers = (np.mgrid[:80, :120].reshape(2, -1)[::-1].T + 0.5) * 10
    expected = Ring(ring).contains_points(centers).reshape(80, 120)
    points = [[int(x), y] for x, y in np.roll(ring[:: (-1) ** seed], seed, 0).tolist()]
    for name, text in {
        "a.xml": format_asap_xml(("Tumor", points)),
        "a.json": json.dumps(create_feature("Tumor", points)),
    }.items():
        (tmp_path / name).write_text(text)
        assert np.array_equal(read_annotation(tmp_path / name, SHAPE, STEP), expected)


def test_only_geojson_is_relative_to_origin(tmp_path):
    for name, corner in {"holes.geojson": (520, 110), "camelyon16.xml": (500, 100)}.items():
        (tmp_path / name).write_text(FILES[name])
        assert read_outlines(tmp_path / name, origin=(10, 20)).bounds[:2] == corner


def test_self_intersecting_and_tiny_polygons_are_kept(tmp_path):
    self_intersecting = [[0, 0], [100, 100], [100, 0], [0, 100]]
    (path := tmp_path / "a.xml").write_text(
        format_asap_xml(("Tumor", self_intersecting), ("Tumor", create_square(501, 301, 2)))
    )
    assert read_outlines(path).area == 5004
    assert read_annotation(path, SHAPE, STEP)[30, 50]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xml", "<session/>", "not ASAP XML"),
        ("a.xml", "<ASAP_Annotations>", "cannot be read"),
        ("a.xml", format_asap_xml(("Tumor", create_square(5000, 5000, 100))), "outside the slide"),
        ("a.json", '{"name": 1}', "not GeoJSON"),
        ("a.json", '{"type": "Point", "coordinates": [1, 2]}', "only points"),
        ("a.json", json.dumps(create_feature("Tumor", [[0, 0], [np.inf, 1], [3, 4]])), "finite"),
    ],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_annotation(tmp_path / name, SHAPE, STEP)


def test_camelyon_polygons_match_matplotlib_in_bounded_memory(real_data):
    path = real_data / "pathology/annotations/camelyon16-json/Tumor_083.json"
    tracemalloc.start()
    grid = read_annotation(path, (220_000, 98_000), (128, 128))
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
    rows, columns = np.nonzero(grid)
    cells = np.mgrid[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].reshape(2, -1)
    inside = {
        name: np.any(
            [Ring(polygon["vertices"]).contains_points((cells[::-1].T + 0.5) * 128) for polygon in polygons], axis=0
        )
        for name, polygons in json.loads(path.read_text()).items()
    }
    assert inside["negative"].any()
    assert (grid[tuple(cells)] != (inside["positive"] & ~inside["negative"])).sum() <= 0.005 * grid.sum()


def test_real_asap_and_qupath_files_are_read(real_data):
    directory = real_data / "pathology/annotations"
    assert read_outlines(directory / "qupath/qupath-rectangle.json").area == 210 * 176
    assert read_outlines(directory / "asap/patient_004_node_4.xml").contains(shapely.Point(12760, 88990))
    for name in ("asap/asap-polygon.xml", "qupath/qupath-brush.json"):
        assert read_outlines(directory / name).area > 1000
