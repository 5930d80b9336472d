"""Networks and losses from MONAI and timm in our bundles."""

import json
import zipfile

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from PIL import Image

from monai_ext.bundle import (
    evaluate_bundle,
    export_bundle,
    infer_bundle,
    load_network,
    publish_bundle,
    train_bundle,
    write_demo_data,
)

VOLUME, LESION, SALIENT = "volume_vnet_segmentation", "lesion_2d_segmentation", "salient_object_segmentation"
METASTASIS = "lymph_node_metastasis_wsi"
DICE_CE = {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True}
SHORT_TRAINING = {"epochs": 1, "steps_per_epoch": 2, "select": False}
NETWORKS = {
    "SegResNet": {"init_filters": 8, "blocks_down": [1, 1, 1], "blocks_up": [1, 1]},
    "UNet": {"channels": [8, 8, 8], "strides": [2, 2]},
    "AttentionUnet": {"channels": [8, 8, 8], "strides": [2, 2]},
    "DynUNet": {
        "kernel_size": [3] * 4,
        "strides": [1, 2, 2, 2],
        "upsample_kernel_size": [2] * 3,
        "filters": [8] * 4,
        "deep_supervision": True,
    },
    "SwinUNETR": {"feature_size": 12, "depths": [1] * 4, "num_heads": [1] * 4},
}
# The spatial dimensions, input channels and classes of each bundle's demo data.
SIZES = {VOLUME: (3, 1, 3), LESION: (2, "$@plan['channels'] * @plan['slices']", 2), SALIENT: (2, 3, 2)}
FAST_CASES = {(VOLUME, "DynUNet"), (LESION, "SegResNet")}


def describe_network(bundle, name):
    sizes = dict(zip(("spatial_dims", "in_channels", "out_channels"), SIZES[bundle], strict=True))
    return {"_target_": name, **sizes, **NETWORKS[name]}


def train_with_overlay(bundle, overlay, directory, **settings):
    """An overlay file, unlike a setting, may hold references and expressions."""
    data = write_demo_data(bundle, directory / "data", patients=3)
    (directory / "overlay.json").write_text(json.dumps(overlay))
    train_bundle(bundle, data, directory / "run", str(directory / "overlay.json"), SHORT_TRAINING | settings)
    return data, directory / "run"


def check_export_and_publication(run, network_class, inputs):
    network = load_network(run)
    assert type(network).__name__ == network_class
    with torch.no_grad():
        actual = torch.export.load(export_bundle(run, "pt2").path).module()(inputs)
        torch.testing.assert_close(actual, network(inputs), rtol=1e-3, atol=1e-3)
    publish_bundle(run, str(run.parent / "bundle.zip"))
    with zipfile.ZipFile(run.parent / "bundle.zip") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("inference.json"))
        published = ConfigParser(json.loads(archive.read(name))).get_parsed_content("network_def")
    published.load_state_dict(network.state_dict())


@pytest.mark.parametrize(
    ("bundle", "name"),
    [
        pytest.param(*case, marks=() if case in FAST_CASES else pytest.mark.slow)
        for case in [
            *((VOLUME, name) for name in NETWORKS),
            (LESION, "SegResNet"),
            (LESION, "DynUNet"),
            (LESION, "SwinUNETR"),
            (SALIENT, "AttentionUnet"),
        ]
    ],
)
def test_monai_network_and_loss_train_infer_and_export(bundle, name, tmp_path):
    data, run = train_with_overlay(bundle, {"network_def": describe_network(bundle, name), "loss": DICE_CE}, tmp_path)
    validation = json.loads((run / "validation/metrics.json").read_text())
    results = evaluate_bundle(run, data, tmp_path / "report", {"subset": "val"})
    assert results["scores"] == pytest.approx(validation["scores"])

    if bundle == VOLUME:
        source = tmp_path / "odd.nii.gz"
        nibabel.Nifti1Image(np.random.default_rng(0).normal(size=(37, 41, 19)), np.eye(4)).to_filename(source)
        infer_bundle(run, [source], tmp_path / "out", {"check_modality": False})
        assert nibabel.load(tmp_path / "out/odd_pred.nii.gz").shape == (37, 41, 19)
    else:
        Image.effect_noise((83, 57), 40).save(tmp_path / "odd.png")
        infer_bundle(run, [tmp_path / "odd.png"], tmp_path / "out")
        assert Image.open(tmp_path / "out/odd_pred.png").size == (83, 57)

    image = json.loads((run / "configs/metadata.json").read_text())["network_data_format"]["inputs"]["image"]
    check_export_and_publication(run, name, torch.randn(2, image["num_channels"], *image["spatial_shape"]))


def test_timm_classifier_learns_and_maps_a_slide(tmp_path):
    network = {"_target_": "timm.create_model", "model_name": "test_resnet", "num_classes": 2}
    settings = {"steps_per_epoch": 60, "patches_per_class": 100, "validation_patches": 25, "batch_size": 16}
    data, run = train_with_overlay(METASTASIS, {"network_def": network}, tmp_path, **settings)
    assert json.loads((run / "training.json").read_text())["history"][-1]["val_auc"] > 0.9
    assert json.loads((run / "validation/metrics.json").read_text())["scores"]["dice"] > 0.5
    infer_bundle(run, [data.with_name("patient_000_node_0.tif")], tmp_path / "out")
    assert (tmp_path / "out/patient_000_node_0_heatmap.tif").is_file()
    check_export_and_publication(run, "ResNet", torch.randn(3, 3, 96, 96))
