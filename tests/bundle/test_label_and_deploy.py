"""MONAI Label and Deploy use only a bundle's ``preprocessing``, ``inferer`` and ``postprocessing``."""

import csv
import json
import os
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from PIL import Image

from monai_ext.bundle import find_bundle, infer_bundle, read_metadata, train_bundle, write_demo_data
from monai_ext.bundle.split_record import read_split
from monai_ext.data import read_cases
from monai_ext.phantoms import histology_phantom

VOLUMES = "volume_vnet_segmentation"
TRAINING_SETTINGS = {
    **{f"needle_us_{method}": {"steps_per_epoch": 100, "min_confidence": 0.0} for method in ("fcn", "triplanar")},
    "salient_object_segmentation": {"steps_per_epoch": 80, "use_contour": True},
    VOLUMES: {"use_filter": True, "use_crf": True, "learning_rate": 0.02},
}


def run_inference_stages(root, image):
    parser = ConfigParser()
    parser.read_config(root / "configs/inference.json")
    network, preprocessing, inferer, postprocessing = map(
        parser.get_parsed_content, ("network_def", "preprocessing", "inferer", "postprocessing")
    )
    network.load_state_dict(torch.load(root / "models/model.pt"))
    item = {"image": image}
    for transform in preprocessing.transforms:
        item = transform(item)
    with torch.no_grad():
        item["pred"] = inferer(inputs=item["image"][None], network=network.eval())[0]
    for transform in postprocessing.transforms:
        item = transform(item)
    return np.asarray(item["pred"])


def train_short_run(name, directory):
    """Return a run with its optional postprocessing enabled, and one of its training images."""
    data = write_demo_data(name, directory / "data", patients=5)
    short_settings = {"minutes": None, "epochs": 1, "steps_per_epoch": 25, "select": False, **TRAINING_SETTINGS[name]}
    train_bundle(
        name, data, directory / "run", settings=read_metadata(name)["monai_ext"]["demo"]["settings"] | short_settings
    )
    training_file = read_split(directory / "run")["train"][0]["file"]  # other images may get an empty mask
    return directory / "run", next(
        case["image"] for case in read_cases(data, None) if case["image"].name == training_file
    )


def infer_classes(run, image, directory):
    writes_label_values = "class_indices" in json.loads((run / "configs/inference.json").read_text())
    infer_bundle(run, [image], directory / "out", settings={"class_indices": True} if writes_label_values else {})
    (file,) = (directory / "out").glob("*_pred.*")
    classes = np.asarray(Image.open(file) if file.suffix == ".png" else nibabel.load(file).dataobj)
    assert len(np.unique(classes)) > 1
    return classes


@pytest.fixture(scope="module")
def volume_run(tmp_path_factory):
    return train_short_run(VOLUMES, tmp_path_factory.mktemp("volumes"))


def test_lesion_stages_match_bundle_inference(trained_run, phantoms, tmp_path):
    image = phantoms.parent / "images/phantom04_2.png"
    np.testing.assert_array_equal(
        run_inference_stages(trained_run, str(image))[0], infer_classes(trained_run, image, tmp_path)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["salient_object_segmentation", "needle_us_fcn", "needle_us_triplanar"])
def test_salient_and_needle_stages_match_bundle_inference(name, tmp_path):
    run, image = train_short_run(name, tmp_path)
    np.testing.assert_array_equal(run_inference_stages(run, str(image))[0], infer_classes(run, image, tmp_path))


@pytest.mark.slow
def test_volume_stages_accept_file_and_metatensor(volume_run, tmp_path):
    run, image = volume_run
    expected, stored = infer_classes(run, image, tmp_path), nibabel.load(image)
    np.testing.assert_array_equal(run_inference_stages(run, str(image))[0], expected)
    for space, affine in {"RAS": stored.affine, "LPS": np.diag([-1, -1, 1, 1]) @ stored.affine}.items():
        meta = {"affine": affine, "space": space, "original_channel_dim": "no_channel"}
        loaded = MetaTensor.ensure_torch_and_prune_meta(np.asarray(stored.dataobj), meta)
        np.testing.assert_array_equal(run_inference_stages(run, loaded)[0], expected)


@pytest.mark.parametrize("name", ["he_stain_dcgmm", "he_stain_gan", "lymph_node_metastasis_wsi"])
def test_tile_stages_match_bundle_inference(name, tmp_path):
    Image.fromarray(np.moveaxis(histology_phantom(96, lab=2).image, 0, -1)).save(tile := tmp_path / "tile.png")
    infer_bundle(name, [tile], tmp_path / "out")
    actual = run_inference_stages(find_bundle(name), str(tile))
    if name.startswith("he_stain"):
        np.testing.assert_array_equal(np.moveaxis(actual, 0, -1), Image.open(tmp_path / "out/tile.png"))
    else:
        (row,) = csv.DictReader((tmp_path / "out/predictions.csv").read_text().splitlines())
        assert actual[1] == pytest.approx(float(row["probability_tumor"]), abs=1e-6)


MONAI_LABEL_SCRIPT = """
import shutil, sys
from monailabel.tasks.infer.bundle import BundleInferTask
task = BundleInferTask(sys.argv[1], {}, load_strict=True)
assert task.is_valid() and task.info()["labels"] == {"organ": 1, "lesion": 2}
shutil.move(task({"image": sys.argv[2], "device": "cpu"})[0], sys.argv[3])
"""


@pytest.mark.slow
def test_monai_label_task_matches_bundle_inference(volume_run, tmp_path):
    if not os.environ.get("MONAI_EXT_LABEL"):
        pytest.skip("MONAI_EXT_LABEL, the directory of MONAI Label, is not set")
    run, image = volume_run
    environment = os.environ | {"PYTHONPATH": os.environ["MONAI_EXT_LABEL"]}
    subprocess.run(
        [sys.executable, "-c", MONAI_LABEL_SCRIPT, run, image, tmp_path / "a.nii.gz"], env=environment, check=True
    )
    written = nibabel.load(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(written.dataobj, infer_classes(run, image, tmp_path))
    np.testing.assert_allclose(written.affine, nibabel.load(image).affine, atol=1e-4)
