import shutil

import pytest
import torch

from monai_ext.bundle import infer_bundle, open_workflow, running, steps
from monai_ext.data import InputError
from tests.output_files import list_outputs


@pytest.fixture
def image(phantoms):
    return phantoms.parent / "images/phantom04_1.png"


def test_resume_depends_on_weights_and_settings_but_not_on_location(trained_run, image, tmp_path):
    output, moved_run = tmp_path / "out", shutil.copytree(trained_run, tmp_path / "moved")
    infer_bundle(trained_run, [image], output)
    infer_bundle(moved_run, [shutil.copy(image, tmp_path)], output, {"resume": True, "probabilities": True})
    assert {"phantom04_1_pred.png", "phantom04_1_prob.tif"} <= set(list_outputs(output))
    infer_bundle(trained_run, [image], output, {"resume": True, "check_modality": False})
    with pytest.raises(InputError, match="other settings"):
        infer_bundle(trained_run, [image], output, {"resume": True, "min_peak": 0.123})
    weights = torch.load(moved_run / "models/model.pt")
    torch.save({name: tensor * 2 for name, tensor in weights.items()}, moved_run / "models/model.pt")
    with pytest.raises(InputError, match="another model"):
        infer_bundle(moved_run, [image], output, {"resume": True})


@pytest.mark.parametrize(("config", "name"), [("inference", "phantom00_0_pred.png"), ("evaluate", "metrics.json")])
def test_overwrite_check_runs_under_the_lock(trained_run, phantoms, tmp_path, monkeypatch, config, name):
    claim_folder = steps.claim_folder

    def claim_after_other_job(directory):
        (tmp_path / name).write_text("other job")
        return claim_folder(directory)

    monkeypatch.setattr(steps, "claim_folder", claim_after_other_job)
    with pytest.raises(InputError, match=f"{name}: exists already"):
        running.execute_workflow(open_workflow(trained_run, config, {"dataset_dir": phantoms, "output_dir": tmp_path}))
    assert (list_outputs(tmp_path), (tmp_path / name).read_text()) == ([name], "other job")
