import json
import os
import shutil
import signal
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from monai_ext.bundle import find_bundle
from monai_ext.cli.main import main
from monai_ext.metrics import overlap_scores
from monai_ext.phantoms import lesion_phantom
from tests.output_files import list_outputs

BUNDLE = "lesion_2d_segmentation"
SHORT_TRAINING = ["--set", "epochs=1", "--set", "steps_per_epoch=2"]


def compute_dice(pred, label):
    return overlap_scores(np.asarray(pred) > 0, label)["dice"]


def test_list_shows_presets_and_verify_fails_without_license(command, monkeypatch, tmp_path):
    assert "presets: default, dense_unet, paper, unet" in command("list")
    monkeypatch.setattr("monai_ext.bundle.verify._check_schema", lambda root: None)
    shutil.copytree(find_bundle(BUNDLE), "copy")
    assert "weights: skipped" in command("verify", "copy")
    (tmp_path / "copy/LICENSE").unlink()
    command("verify", "copy", code=1)


def test_demo_prints_scores_and_report_path(command, tmp_path):
    output = command("demo", "--minutes", "0.05")
    assert "dice" in output
    assert output.splitlines()[-1] == f"Report: {tmp_path}/demo/{BUNDLE}/evaluation/report.html"
    assert "simulated" in (tmp_path / f"demo/{BUNDLE}/evaluation/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "lesion_2d", "data", "-o", "out"], f"did you mean '{BUNDLE}'"),
        (["train", BUNDLE, "data", "-o", "out"], "data: no such file or directory"),
        (["train", BUNDLE, "data", "-o", "out", "--preset", "papr"], "did you mean 'paper'"),
        (["train", BUNDLE, "data", "-o", "out", "--set", "epoch=3"], "did you mean 'epochs'"),
        (["train", BUNDLE, "data", "-o", "out", "--set", "network_def#growth=3"], "'network_def#growth_rate'"),
        (["train", BUNDLE, "data", "-o", "out", "--set", "epochs=many"], "epochs must be an integer"),
        (["train", BUNDLE, "data", "-o", "out", "--set", "epochs"], "expected ID=VALUE"),
        (["infer", BUNDLE, "a.png", "-o", "out"], "has no weights. Train with 'monai-ext train"),
    ],
)
def test_input_error_prints_one_line_and_writes_nothing(command, arguments, message):
    error = command(*arguments, code=1)
    assert message in error
    assert len(error.splitlines()) == 1
    assert not os.listdir()


def test_debug_flag_propagates_exception():
    with pytest.raises(ValueError, match="no such directory"):
        main(["verify", "absent", "--debug"])


def test_predictions_align_with_images_and_volumes(command, trained_run):
    image, mask = lesion_phantom((130, 170), seed=999)
    Image.fromarray(image).save("plain.png")
    tifffile.imwrite("deep.TIF", image.astype(np.uint16) * 200)
    affine = np.array([[0, 0, -1, 4], [4, 0, 0, 5], [0, 1, 0, 6], [0, 0, 0, 1]])
    nibabel.Nifti1Image(np.stack([image] * 3), affine).to_filename("volume.nii")
    command("infer", trained_run, "plain.png", "deep.TIF", "volume.nii", "-o", "out", "--probabilities")

    assert compute_dice(Image.open("out/plain_pred.png"), mask) > 0.8
    assert compute_dice(Image.open("out/deep_pred.png"), np.asarray(Image.open("out/plain_pred.png")) > 0) > 0.999
    np.testing.assert_allclose(tifffile.imread("out/plain_prob.tif").sum(0), np.ones(mask.shape), atol=1e-5)
    volume = nibabel.load("out/volume_pred.nii.gz")
    np.testing.assert_array_equal(volume.affine, affine)
    assert compute_dice(volume.dataobj, np.stack([mask] * 3)) > 0.8
    assert nibabel.load("out/volume_prob.nii.gz").shape == (3, 130, 170, 2)


def test_invalid_file_is_skipped_and_resume_processes_only_it(command, trained_run, tmp_path):
    for name in ("a", "c"):
        Image.fromarray(lesion_phantom()[0]).save(f"{name}.png")
    (tmp_path / "b.png").write_text("not an image")
    arguments = ["infer", trained_run, "a.png", "b.png", "c.png", "-o", "out"]
    assert "b.png: cannot be read as an image" in command(*arguments, code=1)
    assert list_outputs("out") == ["a_pred.png", "c_pred.png", "volumes.csv"]
    (tmp_path / "out/a_pred.png").write_text("edited by hand")
    shutil.copy("a.png", "b.png")
    assert "a_pred.png: exists already" in command(*arguments, code=1)
    command(*arguments, "--resume")
    assert (tmp_path / "out/a_pred.png").read_text() == "edited by hand"
    assert (tmp_path / "out/b_pred.png").read_bytes() == (tmp_path / "out/c_pred.png").read_bytes()


def test_ensemble_averages_probabilities(command, trained_run, phantoms):
    command("train", BUNDLE, phantoms, "-o", "other", "--fold", "2/4", *SHORT_TRAINING)
    image = phantoms.parent / "images/phantom04_1.png"
    for output, runs in {"a": [trained_run], "b": ["other"], "both": [trained_run, "--with", "other"]}.items():
        command("infer", runs[0], image, "-o", output, "--probabilities", *runs[1:])
    a, b, both = (tifffile.imread(f"{output}/phantom04_1_prob.tif") for output in ("a", "b", "both"))
    np.testing.assert_allclose(both, (a + b) / 2, atol=1e-6)


def test_evaluate_excludes_renamed_training_patients(command, trained_run, phantoms, tmp_path):
    for subdirectory in ("images", "masks"):
        (tmp_path / "copy" / subdirectory).mkdir(parents=True)
        for path in (phantoms.parent / subdirectory).iterdir():
            shutil.copy(path, tmp_path / "copy" / subdirectory / path.name.replace("phantom", "renamed"))
    assert "6 patients that the model was trained on are excluded" in command(
        "evaluate", trained_run, "copy", "-o", "a"
    )
    assert len(json.loads((tmp_path / "a/metrics.json").read_text())["cases"]) == 16
    assert "exists already" in command("evaluate", trained_run, "copy", "-o", "a", code=1)
    assert "optimistically biased" in command("evaluate", trained_run, "copy", "-o", "b", "--set", "subset=all")


def test_newer_format_version_is_rejected(command, trained_run, tmp_path):
    metadata = shutil.copytree(trained_run, tmp_path / "run") / "configs/metadata.json"
    metadata.write_text(metadata.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "format version 2" in command("infer", "run", "a.png", "-o", "out", code=1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps", "min_dice"), [("lgg_brain_mr", 100, 0.45), ("lidc_nodule_ct", 50, 0.6)])
def test_training_on_real_lesions_reaches_min_dice(command, real_data, tmp_path, name, steps, min_dice):
    settings = ["--set", "epochs=2", "--set", f"steps_per_epoch={steps}"]
    command("train", BUNDLE, real_data / "segmentation" / name, "-o", "run", *settings)
    assert json.loads((tmp_path / "run/validation/metrics.json").read_text())["scores"]["dice"] > min_dice


KILLED_MID_WRITE = """
import os, resource, signal, sys
from monai_ext.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so the system kills it at a file's 30,000th byte
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
main(sys.argv[1:])
"""


def test_kill_during_write_leaves_only_complete_files(command, trained_run, tmp_path):
    for name, side in {"a": 32, "b": 160}.items():
        Image.fromarray(lesion_phantom((160, 160))[0][:side, :side]).save(f"{name}.png")
    arguments = ["infer", trained_run, "a.png", "b.png", "--probabilities", "-o"]
    killed = subprocess.run([sys.executable, "-B", "-c", KILLED_MID_WRITE, *arguments, "out"])
    assert killed.returncode == -signal.SIGXFSZ
    assert sorted(path.name for path in tmp_path.glob("out/[!.]*")) == ["a_pred.png", "a_prob.tif", "b_pred.png"]
    command(*arguments, "out", "--resume")
    command(*arguments, "whole")
    assert sorted(os.listdir("out")) == sorted(os.listdir("whole"))
    assert (tmp_path / "out/volumes.csv").read_text() == (tmp_path / "whole/volumes.csv").read_text()
    np.testing.assert_allclose(*(tifffile.imread(f"{directory}/b_prob.tif") for directory in ("out", "whole")))
