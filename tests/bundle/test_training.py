import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_ext.bundle import cross_validate, infer_bundle, read_metadata, train_bundle
from monai_ext.data import InputError, read_cases
from monai_ext.handlers import PeriodicValidation
from monai_ext.losses import LesionDiceLoss
from tests.output_files import list_outputs

BUNDLE = "lesion_2d_segmentation"
SHORT_TRAINING = {"epochs": 3, "steps_per_epoch": 3, "batch_size": 2}


def train_briefly(data, run, preset=None, **settings):
    return train_bundle(BUNDLE, data, run, preset, SHORT_TRAINING | settings)


def get_error_message(function, *arguments, **options):
    with pytest.raises(InputError) as error:
        function(*arguments, **options)
    return str(error.value)


def load_run_file(run, name="checkpoint.pt"):
    return torch.load(run / name, weights_only=True)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_training_converges_and_records_metrics(trained_run):
    scores = read_metadata(trained_run)["eval_metrics"]
    assert scores["dice"] > 0.75
    assert f"{scores['dice']:.3f}" in (trained_run / "docs/README.md").read_text()
    assert json.loads((trained_run / "training.json").read_text())["steps"] == 150
    assert [event.step for event in EventAccumulator(str(trained_run / "logs")).Reload().Scalars("loss")] == [
        50,
        100,
        150,
    ]


def test_contour_is_enabled_only_if_it_improves_dice(trained_run, phantoms, tmp_path):
    train_briefly(phantoms, tmp_path, **{"contour#iterations": 0, "use_contour": True})
    for run in (trained_run, tmp_path):
        scores = read_metadata(run)["eval_metrics"]
        is_improved = scores["dice_with_contour"] > scores["dice_without_contour"] + 0.002
        assert is_improved == (run == trained_run)
        assert json.loads((run / "configs/inference.json").read_text())["use_contour"] == is_improved
        assert scores["dice"] == scores["dice_with_contour" if is_improved else "dice_without_contour"]


def test_seed_determines_weights(phantoms, tmp_path):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        train_briefly(phantoms, tmp_path / name, seed=seed, epochs=1)
    a, b, c = (load_run_file(tmp_path / name, "models/model.pt") for name in "abc")
    assert_identical(a, b)
    assert not torch.equal(a["head.weight"], c["head.weight"])


def train_until_killed(data, run, file_name, write_count, thread_count):
    """Kill this process just before its `write_count`-th atomic write of `file_name` completes."""
    torch.set_num_threads(thread_count)
    replace, counter = Path.replace, itertools.count(1)

    def replace_or_kill(self, target):
        if Path(target).name == file_name and next(counter) == write_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(self, target)

    Path.replace = replace_or_kill
    train_briefly(data, run)


@pytest.mark.parametrize(("name", "count"), [("evaluate.json", 1), ("checkpoint.pt", 4), ("report.html", 1)])
def test_resumed_run_matches_uninterrupted_run(phantoms, tmp_path, name, count):
    arguments = phantoms, tmp_path / "killed", name, count, torch.get_num_threads()
    # The fork server has imported MONAI already, which takes longer than this training.
    process = multiprocessing.get_context("forkserver").Process(target=train_until_killed, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    resumed = train_bundle(BUNDLE, phantoms, tmp_path / "killed", settings={"resume": True} | SHORT_TRAINING)
    assert resumed["scores"] == train_briefly(phantoms, tmp_path / "uninterrupted")["scores"]
    killed, uninterrupted = (load_run_file(tmp_path / run) for run in ("killed", "uninterrupted"))
    for part in ("network", "mining"):
        torch.testing.assert_close(killed["parts"][part], uninterrupted["parts"][part], rtol=0, atol=0, equal_nan=True)
    assert_identical(killed["parts"]["optimizer_0"]["state"], uninterrupted["parts"]["optimizer_0"]["state"])
    assert_identical(killed["record"]["best"], uninterrupted["record"]["best"])
    assert not list((tmp_path / "killed").rglob(".partial*"))


def test_best_weights_are_kept_after_worse_epochs_and_nan_loss(phantoms, tmp_path, monkeypatch):
    validate, forward, epoch_weights = PeriodicValidation.__call__, LesionDiceLoss.forward, []

    def validate_with_falling_score(self, engine):
        validate(self, engine)
        engine.state.rank_score = -engine.state.epoch
        epoch_weights.append({name: tensor.clone() for name, tensor in engine.network.state_dict().items()})

    monkeypatch.setattr(PeriodicValidation, "__call__", validate_with_falling_score)
    monkeypatch.setattr(
        LesionDiceLoss, "forward", lambda *inputs: forward(*inputs) * (torch.nan if len(epoch_weights) == 2 else 1)
    )
    assert "the loss became nan at step 7" in get_error_message(train_briefly, phantoms, tmp_path)
    assert_identical(load_run_file(tmp_path, "models/model.pt"), epoch_weights[0])
    assert_identical(load_run_file(tmp_path)["parts"]["network"], epoch_weights[1])

    monkeypatch.setattr(LesionDiceLoss, "forward", forward)
    train_bundle(BUNDLE, phantoms, tmp_path, settings={"resume": True, "learning_rate": 1e-4})
    assert load_run_file(tmp_path)["step"] == 9
    assert_identical(load_run_file(tmp_path, "models/model.pt"), epoch_weights[0])


def test_existing_run_is_not_overwritten_or_resumed_with_changes(trained_run, phantoms, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    before = (run / "checkpoint.pt").read_bytes()
    assert "already contains a run" in get_error_message(train_briefly, phantoms, run)
    assert "is not empty" in get_error_message(train_briefly, phantoms, phantoms.parent, resume=True)
    assert "seed was 0, not 5" in get_error_message(
        train_bundle, BUNDLE, phantoms, run, settings={"resume": True, "seed": 5}
    )
    assert "other data" in get_error_message(train_bundle, BUNDLE, phantoms.parent, run, settings={"resume": True})
    (run / "models/model.ts").touch()
    assert "no longer match" in get_error_message(train_bundle, BUNDLE, phantoms, run, settings={"resume": True})
    assert (run / "checkpoint.pt").read_bytes() == before


def test_init_loads_weights_and_rejects_different_network(trained_run, phantoms, tmp_path):
    train_briefly(phantoms, tmp_path / "tuned", init=trained_run, learning_rate=0.0, epochs=1)
    tuned, source = (load_run_file(run, "models/model.pt") for run in (tmp_path / "tuned", trained_run))
    assert torch.equal(tuned["head.weight"], source["head.weight"])
    wider = {"network_def#growth_rate": 20}
    assert "is for a different network" in get_error_message(
        train_briefly, phantoms, tmp_path / "other", init=trained_run, **wider
    )
    assert not list((tmp_path / "other").iterdir())


def test_fine_tuning_loads_weights_and_rejects_invalid_settings(trained_run, phantoms, tmp_path):
    train_bundle(
        trained_run, phantoms, tmp_path / "tuned", settings=SHORT_TRAINING | {"epochs": 1, "learning_rate": 0.0}
    )
    assert torch.equal(
        *(load_run_file(run, "models/model.pt")["head.weight"] for run in (tmp_path / "tuned", trained_run))
    )
    assert "window has no effect" in get_error_message(
        train_bundle, trained_run, phantoms, tmp_path / "a", settings={"window": [0, 1]}
    )
    assert "no fold could hold them out" in get_error_message(cross_validate, trained_run, phantoms, tmp_path / "b")


def test_resume_rejects_changed_mask(trained_run, phantoms, tmp_path):
    run, data = shutil.copytree(trained_run, tmp_path / "run"), shutil.copytree(phantoms.parent, tmp_path / "data")
    shutil.copy(data / "masks/phantom00_2.png", data / "masks/phantom00_1.png")
    assert "other data or labels" in get_error_message(
        train_bundle, BUNDLE, data / "cases.csv", run, settings={"resume": True}
    )


def test_preset_and_network_override_apply_to_inference(phantoms, tmp_path):
    train_briefly(phantoms, tmp_path / "run", "unet", epochs=1, **{"network_def#channels": [4, 4, 4, 4, 4]})
    infer_bundle(tmp_path / "run", [phantoms.parent / "images/phantom00_1.png"], tmp_path / "out")
    assert list_outputs(tmp_path / "out") == ["phantom00_1_pred.png", "volumes.csv"]
    assert load_run_file(tmp_path / "run", "models/model.pt")["head.weight"].shape == (2, 4, 1, 1)


def test_names_and_paths_are_not_evaluated(phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(phantoms.parent, "$1÷0 #2")
    data_list = tmp_path / "$1÷0 #2/cases.csv"
    data_list.write_text(data_list.read_text().replace(",phantom0", ",$1/0 @"))
    results = train_briefly("$1÷0 #2/cases.csv", "@run", epochs=1, class_names=["$1/0 #a @b"])
    assert results["cases"][0]["patient"].startswith("$1/0 @")
    assert read_metadata("@run")["network_data_format"]["outputs"]["pred"]["channel_def"]["1"] == "'$1/0 #a @b"
    infer_bundle("@run", ["$1÷0 #2/images/phantom00_1.png"], "%out")
    assert list_outputs("%out") == ["phantom00_1_pred.png", "volumes.csv"]


def test_cross_validation_scores_each_case_once_per_repeat(phantoms, tmp_path):
    results = cross_validate(BUNDLE, phantoms, tmp_path, folds=2, repeats=2, settings=SHORT_TRAINING | {"epochs": 1})
    names = sorted(case["name"] for case in read_cases(phantoms) if case["split"] != "test")
    folds = [{row["name"]: row["fold"] for row in results["cases"] if row["repeat"] == repeat} for repeat in (1, 2)]
    assert len(results["cases"]) == 2 * len(names)
    assert sorted(folds[0]) == sorted(folds[1]) == names
    assert folds[0] != folds[1]
    assert "cross-validation" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["$import this", "% viable", "$ 5"])
def test_class_names_in_metadata_are_not_evaluated(phantoms, tmp_path, name):
    train_briefly(phantoms, tmp_path, epochs=1, select=False, class_names=[name])
    assert "this" not in sys.modules
