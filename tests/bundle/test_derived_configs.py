"""A run's inference and evaluation use the network and preprocessing that it was trained with."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from monai_ext.bundle import find_bundle, infer_bundle, list_bundles, train_bundle, write_demo_data
from monai_ext.bundle.derived_configs import check_preprocessing, derive_config
from monai_ext.data import InputError, read_cases

VOLUME = "volume_vnet_segmentation"
BOTH_KEYS = ["image", "label"]
NEGATE = {"_target_": "ScaleIntensityd", "keys": "image", "minv": None, "maxv": None, "factor": -2.0}


def read_config(root, name):
    return json.loads((root / "configs" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def edited_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("edited")
    copy = shutil.copytree(find_bundle(VOLUME), directory / "copy", ignore=shutil.ignore_patterns("*.pt"))
    config = read_config(copy, "train")
    config["network_def"]["channels"] = [8] * 6
    config["normalize"] = {"_target_": "Compose", "transforms": [config["normalize"], NEGATE]}
    config["labelled_preprocessing"]["transforms"] += [
        {"_target_": "Flipd", "keys": BOTH_KEYS, "spatial_axis": 0},
        {"_target_": "Spacingd", "keys": BOTH_KEYS, "pixdim": "@pixdim", "mode": ["bilinear", "nearest"]},
        {"_target_": "CenterSpatialCropd", "keys": BOTH_KEYS, "roi_size": [-1, 30, -1]},
    ]
    config["pixdim"] = [1.3, 1.3, 1.3]
    (copy / "configs/train.json").write_text(json.dumps(config))
    data = write_demo_data(VOLUME, directory / "data", patients=4)
    settings = {"epochs": 1, "steps_per_epoch": 120, "select": False, "patch_voxels": 24**3, "binary": True}
    return directory / "run", data, train_bundle(copy, data, directory / "run", settings=settings)


def test_report_dice_matches_validation_dice(edited_run):
    run, _, results = edited_run
    validation_dice = json.loads((run / "training.json").read_text())["history"][-1]["val_dice"]
    assert validation_dice > 0.6
    assert results["scores"]["dice"] == pytest.approx(validation_dice, abs=0.01)


def test_prediction_has_input_grid_and_reported_dice(edited_run, tmp_path):
    run, data, results = edited_run
    row = results["cases"][0]
    (case,) = (case for case in read_cases(data) if case["name"] == row["name"])
    infer_bundle(run, [case["image"]], tmp_path)
    prediction, label = nibabel.load(next(tmp_path.glob("*_pred.nii.gz"))), nibabel.load(case["label"])
    np.testing.assert_allclose(prediction.affine, label.affine, atol=1e-4)
    predicted, expected = prediction.get_fdata() > 0, label.get_fdata() > 0
    dice = 2 * (predicted & expected).sum() / (predicted.sum() + expected.sum())
    assert dice == pytest.approx(row["dice"], abs=0.01)


@pytest.mark.parametrize("bundle", list_bundles())
def test_unedited_configs_are_kept(bundle):
    train, *others = (read_config(find_bundle(bundle), name) for name in ("train", "inference", "evaluate"))
    check_preprocessing(train, others[0])
    for config in others:
        run_train = train | {key: config[key] for key in train["run_resolved"] if key in config}
        assert derive_config(config, run_train, train, train["run_resolved"], ["reference"]) == config


@pytest.mark.parametrize("bundle", list_bundles())
def test_edited_network_def_is_copied_to_derived_configs(bundle):
    train, *others = (read_config(find_bundle(bundle), name) for name in ("train", "inference", "evaluate"))
    train |= {"network_def": {"_target_": "UNet", "channels": "@widths"}, "widths": [4, 8]}
    for config in others:
        derived = derive_config(config, train, train, [], ["reference"])
        assert (derived["network_def"], derived["widths"]) == (train["network_def"], [4, 8])


@pytest.mark.parametrize("bundle", list_bundles())
def test_added_step_is_derived_or_rejected(bundle):
    train, inference = (read_config(find_bundle(bundle), name) for name in ("train", "inference"))
    train["labelled_preprocessing"] = {"_target_": "Compose", "transforms": [train["labelled_preprocessing"], NEGATE]}
    if bundle in (VOLUME, "lesion_2d_segmentation", "salient_object_segmentation"):
        steps = derive_config(inference, train, train, [], [])["preprocessing"]["transforms"]
        assert steps == ["@load_image", "@normalize", NEGATE]
    else:
        with pytest.raises(InputError, match="would not apply ScaleIntensityd in both"):
            check_preprocessing(train, inference)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validate#preprocessing": NEGATE}, "validation only; edit labelled_preprocessing"),
        ({"normalize": {"_target_": "CropForegroundd", "keys": BOTH_KEYS, "source_key": "label"}}, "needs the label"),
    ],
)
def test_training_only_preprocessing_is_rejected_before_reading_data(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_bundle(VOLUME, tmp_path / "missing", tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("bundle", "edits"),
    [
        ("lymph_node_metastasis_wsi", {"model_mpp": 0.5}),
        ("msi_tumor_classification", {"normalization": "rms", "smoothing": 2, "baseline_window": 50, "use_crf": True}),
        ("teeth_instance_segmentation", {"normals": "pca", "clean": False}),
        ("teeth_semantic_segmentation", {"scale": 10}),
        ("needle_us_fcn", {"spacing": 0.3, "min_confidence": 0.8}),
    ],
)
def test_settings_edited_in_train_json_are_copied_to_derived_configs(bundle, edits):
    train, *others = (read_config(find_bundle(bundle), name) for name in ("train", "inference", "evaluate"))
    for config in others:
        assert edits.items() <= derive_config(config, train | edits, train | edits, [], []).items()


def test_loader_that_differs_from_its_inference_counterpart_is_rejected():
    train, inference = (read_config(find_bundle("msi_tumor_classification"), name) for name in ("train", "inference"))
    train["load_labelled"]["steps"] = []
    with pytest.raises(InputError, match=r"would not apply \S+LoadSpectrad"):
        check_preprocessing(train, inference)
