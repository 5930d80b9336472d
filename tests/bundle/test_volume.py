import json
import os

import nibabel
import numpy as np
import pytest
import SimpleITK

from monai_ext.bundle import evaluate_bundle, held_out_cases, infer_bundle, list_presets, open_workflow, train_bundle
from monai_ext.bundle.split_record import read_split
from monai_ext.data import InputError, read_cases, write_csv
from monai_ext.metrics import overlap_scores
from monai_ext.phantoms import volume_phantom, write_volume_phantoms
from tests.output_files import list_outputs

BUNDLE = "volume_vnet_segmentation"
QUICK_SETTINGS = {"class_names": ["organ", "lesion"], "batch_size": 2, "epochs": 1, "spacing": [3, 3, 3]}


@pytest.fixture(scope="module")
def case_list(tmp_path_factory):
    return write_volume_phantoms(tmp_path_factory.mktemp("volumes"), patients=10)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, case_list):
    run_dir = tmp_path_factory.mktemp("vnet") / "run"
    train_bundle(BUNDLE, case_list, run_dir, settings=QUICK_SETTINGS | {"steps_per_epoch": 120, "learning_rate": 0.01})
    return run_dir


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_trained_run_is_accurate_reports_views_and_deletes_cache(run_dir, case_list, tmp_path):
    results = evaluate_bundle(run_dir, case_list, tmp_path)
    assert results["scores"]["dice_of_organ"] > 0.8
    assert results["scores"]["dice_of_lesion"] > 0.5
    assert [row["class"] for row in results["classes"]] == ["organ", "lesion"]
    assert "The worst case" in (tmp_path / "report.html").read_text()
    assert not (run_dir / ".cache").exists()
    inference_config, scores = (
        json.loads((run_dir / name).read_text()) for name in ("configs/inference.json", "validation/metrics.json")
    )
    assert inference_config["plan"]["spacing"][0][1] == 3
    for step in ("filter", "crf"):
        assert inference_config[f"use_{step}"] == (
            scores["scores"][f"dice_with_{step}"] - scores["scores"]["dice_plain"] > 0.002
        )


def test_evaluation_matches_inference_output(run_dir, case_list, tmp_path):
    settings = {"use_filter": True, "use_crf": True, "mirror": True}
    row = evaluate_bundle(run_dir, case_list, tmp_path / "scores", settings)["cases"][0]
    infer_bundle(run_dir, [case_list.parent / "images" / f"{row['name']}.nii.gz"], tmp_path, settings)
    pred, label = (
        read_voxels(tmp_path / f"{row['name']}_pred.nii.gz"),
        read_voxels(case_list.parent / "labels" / f"{row['name']}.nii.gz"),
    )
    assert overlap_scores(pred == 1, label == 1)["dice"] == pytest.approx(row["dice_of_organ"])


def test_file_formats_and_single_run_ensemble_give_same_prediction(run_dir, tmp_path):
    image, label = volume_phantom((1.0, 1.0, 4.0), seed=99)
    nibabel.Nifti1Image(image, np.diag([1, 1, 4, 1])).to_filename(tmp_path / "a.nii")
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(tmp_path / "a.nii"), "SLP"), tmp_path / "b.nrrd")
    infer_bundle(run_dir, [tmp_path / "a.nii", tmp_path / "b.nrrd"], tmp_path / "one")
    pred = read_voxels(tmp_path / "one/a_pred.nii.gz")
    assert overlap_scores(pred > 0, label > 0)["dice"] > 0.8
    np.testing.assert_array_equal(
        nibabel.as_closest_canonical(nibabel.load(tmp_path / "one/b_pred.nii.gz")).dataobj, pred
    )
    infer_bundle(run_dir, [tmp_path / "a.nii"], tmp_path / "two", {"ensemble": [run_dir], "probabilities": True})
    np.testing.assert_array_equal(read_voxels(tmp_path / "two/a_pred.nii.gz"), pred)
    np.testing.assert_allclose(read_voxels(tmp_path / "two/a_prob.nii.gz").sum(-1), 1, atol=1e-4)


def test_lymph_node_preset_initializes_from_shipped_weights_and_keeps_cache_dir(case_list, tmp_path):
    settings = {
        "epochs": 1,
        "steps_per_epoch": 1,
        "init": BUNDLE,
        "cache_dir": tmp_path / "cache",
        "loss_name": "tversky",
    }
    train_bundle(BUNDLE, case_list, tmp_path / "run", "lymph_node_ct", settings | {"select": False})
    plan = json.loads((tmp_path / "run/configs/inference.json").read_text())["plan"]
    assert (plan["classes"], plan["window"]) == (["background", "lymph_node"], [-160, 240])
    assert len(os.listdir(tmp_path / "cache")) == 3 * 6


def test_paper_preset_has_parameter_count_of_original_vnet():
    workflow = open_workflow(BUNDLE, "train", overlays=[list_presets(BUNDLE)["paper"]])
    workflow.initialize()
    stages = {16: 1, 32: 2 + 1, 64: 3 + 2, 128: 3 + 3, 256: 3 + 3}  # Milletari et al., Figure 2
    stage_parameter_count = sum(count * width**2 * 5**3 for width, count in stages.items())
    assert (
        stage_parameter_count
        < sum(weight.numel() for weight in workflow.network_def.parameters())
        < 1.02 * stage_parameter_count
    )


def test_all_data_errors_are_reported_before_training(case_list, tmp_path):
    rows = [{key: case[key] for key in ("image", "label")} for case in read_cases(case_list)]
    shifted = nibabel.load(rows[0]["label"])
    nibabel.Nifti1Image(shifted.dataobj, shifted.affine + 5 * np.eye(4, k=3)).to_filename(tmp_path / "shifted.nii")
    rows[0]["label"], rows[1]["label"] = tmp_path / "shifted.nii", rows[3]["label"]
    write_csv(tmp_path / "cases.csv", rows)
    with pytest.raises(InputError, match=r"(?s)\b2 \w+\n.*offset by up to"):
        train_bundle(BUNDLE, tmp_path / "cases.csv", tmp_path / "run")


def test_shipped_weights_segment_held_out_hippocampi(real_data, tmp_path):
    results = evaluate_bundle(BUNDLE, real_data / "segmentation" / "msd_hippocampus", tmp_path)
    assert len(results["cases"]) < 45
    assert results["scores"]["dice_of_anterior"] > 0.895
    assert results["scores"]["dice_of_posterior"] > 0.878


def test_training_patient_is_excluded_after_renaming_and_conversion(run_dir, case_list, tmp_path):
    for case_index, case in enumerate(read_cases(case_list)):
        for key, directory in {"image": "images", "label": "masks"}.items():
            (tmp_path / directory).mkdir(exist_ok=True)
            image = SimpleITK.DICOMOrient(SimpleITK.ReadImage(case[key], SimpleITK.sitkFloat32), "SPL")
            SimpleITK.WriteImage(image, tmp_path / directory / f"other{case_index}.nrrd")
    held_out = held_out_cases(read_cases(tmp_path), run_dir)
    training_count = len(read_split(run_dir)["train"])
    assert 0 < len(held_out["cases"]) == 10 - training_count
    assert f"{training_count} patients that the model was trained on are excluded." in held_out["notes"]


def test_channel_files_equal_four_dimensional_file(case_list, tmp_path):
    for directory in ("set/imagesTr", "set/labelsTr", "joined"):
        (tmp_path / directory).mkdir(parents=True)
    for case_index, case in enumerate(read_cases(case_list)[:3]):
        file = nibabel.load(case["image"])
        channels = [file.get_fdata(), file.get_fdata()[::-1]]
        for index, values in enumerate(channels):
            nibabel.Nifti1Image(values, file.affine).to_filename(
                tmp_path / f"set/imagesTr/p{case_index}_000{index}.nii"
            )
        nibabel.Nifti1Image(np.stack(channels, -1), file.affine).to_filename(tmp_path / f"joined/p{case_index}.nii")
        nibabel.load(case["label"]).to_filename(tmp_path / f"set/labelsTr/p{case_index}.nii")
    train_bundle(
        BUNDLE, tmp_path / "set", tmp_path / "run", settings=QUICK_SETTINGS | {"steps_per_epoch": 2, "select": False}
    )
    inputs = [tmp_path / "set/imagesTr", tmp_path / "joined/p0.nii"]
    infer_bundle(tmp_path / "run", inputs, tmp_path / "out", {"probabilities": True})
    assert len(list_outputs(tmp_path / "out")) == 2 * 4 + 1
    np.testing.assert_array_equal(*(read_voxels(tmp_path / f"out/p0{suffix}_prob.nii.gz") for suffix in ("", "_0000")))

    nibabel.Nifti1Image(channels[1], 2 * file.affine).to_filename(tmp_path / "set/imagesTr/p2_0001.nii")
    with pytest.raises(InputError, match=r"p2_0001.nii: channel file differs in size or affine"):
        infer_bundle(tmp_path / "run", inputs, tmp_path / "rejected")
