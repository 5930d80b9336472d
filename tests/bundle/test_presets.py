"""Every preset of these bundles overfits a tiny dataset, and its saved run predicts the training labels."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from monai_ext.bundle import find_bundle, list_presets, open_workflow, train_bundle
from monai_ext.bundle.location import read_config, read_json
from monai_ext.bundle.running import list_preset_files
from monai_ext.data import write_csv, write_imzml
from tests.preset_training import overfit_and_infer

LESIONS, SALIENT, VOLUMES = "lesion_2d_segmentation", "salient_object_segmentation", "volume_vnet_segmentation"
METASTASES, SPECTRA = "lymph_node_metastasis_wsi", "msi_tumor_classification"
NARROW_UNET = {"network_def#channels": [8] * 5, "network_def#growth_rate": 4, "network_def#bottleneck_factor": 1}
METASTASIS_SETTINGS = {
    "compact": {"network_def#channels": [16, 16, 16, 32]},
    "ensemble": {"network_def#members#0#channels": [16, 16, 16, 32], "network_def#members#1#depths": [1, 1, 1]},
    "paper": {"learning_rate": 0.003},
    "encoder": {"encoder": "test_resnet", "freeze_encoder": False, "learning_rate": 0.01},
}


def write_cases(directory, rows):
    """Write the data list, with the last two rows for validation, and return it with the training images."""
    splits = ["train"] * (len(rows) - 2) + ["val"] * 2
    rows = [row | {"patient": index, "split": splits[index]} for index, row in enumerate(rows)]
    write_csv(directory / "cases.csv", rows)
    return directory / "cases.csv", [row["image"] for row in rows[:-2]]


def create_ball(index, side, spatial_dims):
    """Return noise from 0 to 220 with a bright ball at a random position, and the ball's mask."""
    rng = np.random.default_rng(index)
    offsets = np.moveaxis(np.indices([side] * spatial_dims), 0, -1) - rng.uniform(0.3, 0.7, spatial_dims) * side
    mask = np.linalg.norm(offsets, axis=-1) < 0.27 * side
    return rng.uniform(0, 100, mask.shape) + 120 * mask, mask


def compute_dice(actual, expected):
    actual, expected = np.asarray(actual) > 0, np.asarray(expected)
    return 2 * (actual & expected).sum() / (actual.sum() + expected.sum())


def create_narrow_inception(*arguments, create_model=timm.create_model, **options):
    """Return timm's Inception-v3 with a sixteenth of the channels in every layer."""
    with torch.device("meta"):
        model = create_model(*arguments, **options)
    for unit in model.modules():
        if isinstance(conv := getattr(unit, "conv", None), nn.Conv2d):
            widths = 3 if conv.in_channels == 3 else conv.in_channels // 16, conv.out_channels // 16
            unit.conv = nn.Conv2d(*widths, conv.kernel_size, conv.stride, conv.padding, bias=False)
            unit.bn = type(unit.bn)(widths[1], momentum=0.5)
    model.fc.in_features, model.AuxLogits.fc.in_features = 2048 // 16, 768 // 16
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("bundle", "preset"), [(b, preset) for b in (LESIONS, SALIENT) for preset in list_presets(b)])
def test_2d_preset_overfits(bundle, preset, tmp_path):
    rows, masks = [], []
    for index in range(5):
        image, mask = create_ball(index, 32, 2)
        rows.append({"image": tmp_path / f"case{index}.png", "label": tmp_path / f"mask{index}.png"})
        Image.fromarray(image.astype(np.uint8)).convert("RGB" if bundle == SALIENT else "L").save(rows[-1]["image"])
        Image.fromarray(mask).save(rows[-1]["label"])
        masks.append(mask)
    data, images = write_cases(tmp_path, rows)
    settings = NARROW_UNET | {"learning_rate": 0.04, "image_size" if bundle == SALIENT else "patch_size": 32}
    steps = 60 if preset in ("unet", "plain") else 30  # without dense blocks, a step is cheaper and learns less
    predictions = overfit_and_infer(bundle, preset, data, images, tmp_path, steps, settings)
    actual = [Image.open(path) for path in sorted(predictions.glob("*.png"))]
    assert compute_dice(actual, masks[:3]) > 0.85
    assert not read_config(tmp_path / "run", "inference").get("use_filter")


@pytest.mark.slow
@pytest.mark.parametrize("preset", list_presets(VOLUMES))
def test_volume_preset_overfits(preset, tmp_path):
    rows, masks = [], []
    for index in range(4):
        image, mask = create_ball(index, 16, 3)
        rows.append({"image": tmp_path / f"case{index}.nii", "label": tmp_path / f"mask{index}.nii"})
        nibabel.save(nibabel.Nifti1Image((2 * image - 200).astype(np.int16), np.eye(4)), rows[-1]["image"])
        nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), np.eye(4)), rows[-1]["label"])
        masks.append(mask)
    data, images = write_cases(tmp_path, rows)
    settings = {"network_def#channels": [4] * 5, "learning_rate": 0.03, "batch_size": 2}
    predictions = overfit_and_infer(VOLUMES, preset, data, images, tmp_path, 45, settings)
    actual = [nibabel.load(path).get_fdata() for path in sorted(predictions.glob("*.nii*"))]
    assert compute_dice(actual, masks[:2]) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("preset", list_presets(METASTASES))
def test_metastasis_preset_overfits(preset, tmp_path, monkeypatch):
    if preset == "paper":
        monkeypatch.setattr(timm, "create_model", create_narrow_inception)
    rows, rng = [], np.random.default_rng(0)
    for index in range(6):
        rows.append({"image": tmp_path / f"case{index}.png", "label": ("normal", "tumor")[index % 2]})
        cells = rng.random((12, 12, 1)) < (0.1, 0.7)[index % 2]
        pixels = np.where(cells, (70, 40, 120), (230, 170, 200)).astype(np.uint8)
        Image.fromarray(pixels).resize((96, 96)).save(rows[-1]["image"])
    data, images = write_cases(tmp_path, rows)
    settings = METASTASIS_SETTINGS[preset] | {"pretrained": False, "batch_size": 4}
    steps = {"encoder": 60, "paper": 20}.get(preset, 35)
    predictions = overfit_and_infer(METASTASES, preset, data, images, tmp_path, steps, settings)
    probabilities = pd.read_csv(predictions / "predictions.csv")["probability_tumor"]
    assert (probabilities > 0.5).tolist() == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("preset", list_presets(SPECTRA))
def test_spectra_preset_overfits_and_fine_tunes(preset, tmp_path):
    rows, rng, mz = [], np.random.default_rng(0), np.arange(100.0, 700)
    for index in range(5):
        rows.append({"image": tmp_path / f"case{index}.imzML", "label": "abc"[index % 3]})
        spectra = rng.exponential(1, (8, len(mz))) + 9 * np.exp(-((((mz + index % 3 * 30) % 90 - 45) / 3) ** 2))
        write_imzml(rows[-1]["image"], [(mz, spectrum) for spectrum in spectra], np.argwhere(np.ones((2, 4))) + 1)
    data, images = write_cases(tmp_path, rows)
    predictions = overfit_and_infer(
        SPECTRA, preset, data, images, tmp_path, 60, {"learning_rate": 0.005, "batch_size": 8}
    )
    assert pd.read_csv(predictions / "predictions.csv")["prediction"].tolist() == np.repeat(list("abc"), 8).tolist()
    assert read_json(tmp_path / "run/validation/metrics.json")["markers"]
    if preset == "bilstm":
        settings = {"epochs": 1, "steps_per_epoch": 1, "init": tmp_path / "run"}
        assert train_bundle(SPECTRA, data, tmp_path / "tuned", preset, settings)["scores"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("bundle", "preset", "expected"),
    [
        *((bundle, "paper", ["use_contour"]) for bundle in (LESIONS, SALIENT)),
        *((LESIONS, preset, []) for preset in ("dense_unet", "unet")),
        (SALIENT, "plain", []),
        (VOLUMES, "paper", []),
    ],
)
def test_validation_enables_only_published_postprocessing(bundle, preset, expected):
    parser = open_workflow(bundle, "train", overlays=list_preset_files(bundle, preset)).parser
    assert list(parser.get_parsed_content("run_choices")) == expected


def test_setting_selects_only_preset_that_defines_it(tmp_path):
    assert "freeze_encoder" in open_workflow(METASTASES, "train", {"encoder": "test_resnet"}).parser
    (overlay := tmp_path / "overlay.json").write_text('{"compact": 1, "encoder": null}')
    parser = open_workflow(METASTASES, "train", {"compact": 2, "encoder": "mine"}, [overlay]).parser
    assert parser["network_def"] == read_config(find_bundle(METASTASES), "train")["network_def"]
