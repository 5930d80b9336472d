"""End-to-end inference from a file in an arbitrary pose, with a pose network and detector trained on both jaws."""

import json

import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from monai_ext.bundle import infer_bundle, train_bundle
from monai_ext.data import read_mesh
from monai_ext.metrics import tooth_scores
from monai_ext.phantoms import arch_phantom, write_teeth_phantoms

pytestmark = pytest.mark.slow
SETTINGS = {
    "epochs": 1,
    "steps_per_epoch": 250,
    "spacing": 1.4,
    "queries": 500,
    "pose_views": 5,
    "learning_rate": 0.012,
    "backbone#channels": [16, 32, 32, 32],
    "backbone#blocks": [0, 0, 1, 1],
    "backbone#out_channels": 32,
}


def test_numbering_is_invariant_to_pose_vertex_order_and_winding(tmp_path):
    data = write_teeth_phantoms(tmp_path / "data", 12)
    train_bundle("teeth_instance_segmentation", data, tmp_path / "run", settings=SETTINGS)
    for jaw in ("lower", "upper"):  # not parametrized, because each xdist worker would repeat the training
        (tmp_path / jaw).mkdir()
        assert_numbering_is_invariant(tmp_path / "run", tmp_path / jaw, jaw)


def assert_numbering_is_invariant(run_directory, tmp_path, jaw):
    mesh, expected = arch_phantom(jaw, 77, 0.5, posed=False)
    rng = np.random.default_rng(0)
    order, is_flipped = rng.permutation(len(expected)), rng.random((len(mesh.faces), 1)) < 0.5
    shuffled = rng.permutation(order.argsort()[np.where(is_flipped, mesh.faces[:, ::-1], mesh.faces)])
    scans = {"whole.stl": (mesh.vertices, mesh.faces), "shuffled.obj": (mesh.vertices[order], shuffled)}
    transformed = {}
    for name, (vertices, faces) in scans.items():
        rotation, translation = Rotation.random(random_state=rng), rng.uniform(-200, 200, 3)
        trimesh.Trimesh(rotation.apply(vertices) + translation, faces, process=False).export(tmp_path / name)
        transformed[name] = rotation.apply(mesh.vertices) + translation
    infer_bundle(run_directory, [tmp_path / name for name in scans], tmp_path / "out")
    predictions = []
    for name, positions in transformed.items():
        content = json.loads((tmp_path / "out" / f"{name[:-4]}_pred.json").read_text())
        predictions.append(
            np.array(content["labels"])[cKDTree(read_mesh(tmp_path / name).vertices).query(positions)[1]]
        )
        scores = tooth_scores(mesh.vertices, expected, predictions[-1])
        assert (content["jaw"], scores["identification"]) == (jaw, 1)
        assert scores["tooth_iou"] > 0.75
    assert (predictions[0] == predictions[1]).mean() > 0.95
