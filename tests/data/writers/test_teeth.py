import csv
import json

import numpy as np
import pytest
import trimesh

from monai_ext.data import (
    FoundTeeth,
    Mesh,
    TeethWriter,
    read_jaw_inputs,
    read_jaw_labels,
    read_mesh,
    write_mesh,
)
from monai_ext.phantoms import arch_phantom
from tests.data.readers.teeth.labeled_jaws import LABELS, MESH
from tests.data.readers.teeth.mesh_samples import FACES, VERTICES


def test_predictions_use_3dteethseg_format_and_are_excluded_from_inputs(tmp_path):
    write_mesh(tmp_path / "a.ply", MESH)
    writer, prediction = (
        TeethWriter(tmp_path, tooth_meshes=True),
        FoundTeeth(LABELS, "upper", dict.fromkeys(range(49), 0.5), number_confidence={17: 0.25}, ambiguous=("jaw",)),
    )
    writer({"name": "a", "mesh": MESH, "pred": prediction})
    assert all(path.exists() for path in writer.outputs({"name": "a"}))
    content = json.loads((tmp_path / "a_pred.json").read_text())
    assert (content["jaw"], content["labels"]) == ("upper", LABELS.tolist())
    assert dict(zip(content["instances"], content["labels"], strict=True)) == dict(
        enumerate([0, *range(17, 10, -1), *range(21, 28)])
    )
    assert (content["universal"]["16"], content["palmer"]["21"]) == (3, "UL1")
    teeth, arch = (
        list(csv.DictReader((tmp_path / f"a_{name}.csv").read_text("utf-8-sig").splitlines()))
        for name in ("teeth", "arch")
    )
    assert [(row["fdi"], row["universal"], row["palmer"]) for row in teeth[::13]] == [
        ("17", "2", "UR7"),
        ("27", "15", "UL7"),
    ]
    assert (content["ambiguous"], content["number_confidence"]) == (["jaw"], {"17": 0.25})
    assert (teeth[0]["confidence"], teeth[0]["number_confidence"]) == ("0.5", "0.25")
    assert (teeth[3]["touches_boundary"], arch[0]["touches_boundary"]) == ("False", "False")
    assert (arch[0]["jaw"], arch[0]["teeth"]) == ("upper", "14")
    assert len(list(tmp_path.glob("a_teeth/*"))) == 14
    assert len(read_mesh(tmp_path / "a_teeth/a_16_pred.ply").faces) == ((LABELS[MESH.faces] == 16).sum(1) >= 2).sum()
    assert [case["name"] for case in read_jaw_inputs(tmp_path)] == ["a"]


def test_written_mesh_preserves_geometry_colors_and_labels(tmp_path):
    mesh, labels = arch_phantom(spacing=2.5)
    write_mesh(tmp_path / "a.ply", mesh, labels)
    loaded = trimesh.load(tmp_path / "a.ply", process=False)
    np.testing.assert_allclose(loaded.triangles, mesh.vertices[mesh.faces], atol=1e-5)
    assert len(np.unique(loaded.visual.vertex_colors, axis=0)) == len(np.unique(labels))
    np.testing.assert_array_equal(read_mesh(tmp_path / "a.ply").vertex_arrays["label"], labels)


@pytest.mark.parametrize("has_labels", [False, True])
def test_point_cloud_round_trips(tmp_path, has_labels):
    labels = np.array([0, 11, 11, 21, 0, 28]) if has_labels else None
    write_mesh(tmp_path / "a.ply", Mesh(np.array(VERTICES)), labels)
    mesh = read_mesh(tmp_path / "a.ply")
    assert (mesh.vertices.tolist(), len(mesh.faces)) == (VERTICES, 0)
    np.testing.assert_array_equal(mesh.vertex_arrays.get("label"), labels)


def test_written_mesh_keeps_duplicate_and_unreferenced_vertices(tmp_path):
    vertices = [*VERTICES, VERTICES[0]]
    write_mesh(tmp_path / "a.ply", Mesh(np.array(vertices), np.array(FACES)))
    mesh = read_mesh(tmp_path / "a.ply")
    assert (mesh.vertices.tolist(), mesh.faces.tolist()) == (vertices, FACES)


def test_unlabeled_vertices_round_trip(tmp_path):
    labels = np.where(LABELS == 17, -1, LABELS)
    write_mesh(tmp_path / "a.ply", MESH, labels)
    np.testing.assert_array_equal(read_jaw_labels(tmp_path / "a.ply").vertices, labels)
