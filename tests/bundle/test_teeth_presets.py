"""Each `paper` preset, at a reduced width and resolution, overfits a phantom, is saved, and labels that phantom."""

import numpy as np
import pytest

from monai_ext.bundle import find_bundle, infer_bundle, list_presets, open_workflow, train_bundle
from monai_ext.bundle.weights import load_network
from monai_ext.data import JawLabels, Mesh, write_csv, write_mesh
from monai_ext.phantoms import arch_phantom
from monai_ext.transforms import LoadJawd
from tests.networks.teeth.phantom_jaw import compute_scores

# To converge in seconds, Muon replaces Adam, and the phantom is aligned by its labels instead of the pose network.
REDUCED_SETTINGS = {
    "epochs": 1,
    "spacing": 1.5,
    "queries": 300,
    "pose_views": 0,
    "optimizer#_target_": "monai_ext.engines.ConvMuon",
    "inferer#find_pose": False,
    "backbone#channels": [16, 16, 16],
    "backbone#blocks": [0, 0, 1],
    "backbone#out_channels": 16,
    "backbone#neighbours": 6,
}
MIN_TOOTH_IOU = {"teeth_instance_segmentation": 0.7, "teeth_semantic_segmentation": 0.4}
SETTINGS = {
    "teeth_instance_segmentation": {
        "steps_per_epoch": 70,
        "learning_rate": 0.03,
        "grid_step": 2.5,
        "network_def#grid_level": 0,
        "network_def#proposer#channels": 16,
        "network_def#proposer#hidden": 32,
        "network_def#proposer#samples": 3,
        "inferer#anchor_stride": 1,
        "inferer#patches": 2,
        "inferer#regressions": 4,
    },
    "teeth_semantic_segmentation": {"steps_per_epoch": 130, "learning_rate": 0.015, "points": 200},
}


def build_arch_segment(seed):
    """Return the mesh and labels of a phantom's teeth 23 to 26."""
    mesh, labels = arch_phantom("upper", seed, 0.8, posed=False)
    is_kept = (mesh.vertices[:, 0] > 0) & (abs(mesh.vertices[:, 1] + 2.5) < 12.5)
    kept, faces = np.unique(mesh.faces[is_kept[mesh.faces].all(1)], return_inverse=True)
    return Mesh(mesh.vertices[kept], faces.reshape(-1, 3)), labels[kept]


@pytest.mark.parametrize("bundle", SETTINGS)
@pytest.mark.parametrize("config", ["inference", "evaluate"])
def test_paper_preset_overlays_config(bundle, config):
    parser = open_workflow(find_bundle(bundle), config, overlays=[list_presets(bundle)["paper"]]).parser
    assert (parser["spacing"], parser["inferer#skip_sure"]) == (0.2, False)


@pytest.mark.slow
@pytest.mark.parametrize("bundle", SETTINGS)
def test_paper_preset_overfits_saves_and_infers(bundle, tmp_path):
    mesh, labels = build_arch_segment(0)
    item = LoadJawd(1.5)({"image": "train.ply", "mesh": mesh, "label": JawLabels(labels, "upper")})
    write_mesh(tmp_path / "train.ply", mesh, labels)
    write_mesh(tmp_path / "val.ply", *build_arch_segment(1))
    rows = [{"image": f"{name}.ply", "patient": name, "split": name} for name in ("train", "val")]
    write_csv(tmp_path / "cases.csv", rows)
    train_bundle(bundle, tmp_path / "cases.csv", tmp_path / "run", "paper", REDUCED_SETTINGS | SETTINGS[bundle])

    inferer = open_workflow(tmp_path / "run", "inference").parser.get_parsed_content("inferer")
    scores = compute_scores(load_network(tmp_path / "run"), inferer, item)
    assert scores["gingiva_accuracy"] > 0.85  # 0.61 if everything is gingiva
    assert scores["tooth_iou"] > MIN_TOOTH_IOU[bundle]
    infer_bundle(tmp_path / "run", [tmp_path / "val.ply"], tmp_path / "out")
    assert (tmp_path / "out/val_pred.json").exists()
