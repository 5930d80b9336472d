"""A run that a release wrote still infers, evaluates, resumes and initializes a training."""

import json
import os
import subprocess
import sys
from pathlib import Path

import monai.bundle
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .predictions import BFLOAT16, FLOAT32, assert_predictions_match, assert_values_match
from .releases import parametrize_releases

parametrize_runs = parametrize_releases("bundle", lambda release: release.manifest["runs"])


@pytest.fixture
def entry(release, bundle, tmp_path):
    return release.extract_run(tmp_path, bundle)


@pytest.fixture
def run(bundle, entry):
    return Path("runs", bundle)


@pytest.fixture
def initial_tensors():
    """The ``parameters`` and the optimizer ``state`` as they are before each optimizer's first step."""
    tensors, optimizers = {"parameters": [], "state": []}, set()

    def copy_tensors(optimizer, *_):
        if optimizer not in optimizers:
            optimizers.add(optimizer)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            tensors["parameters"] += [parameter.detach().clone() for parameter in parameters]
            tensors["state"] += [tensor.clone() for tensor in list_tensors(dict(optimizer.state))]

    with register_optimizer_step_pre_hook(copy_tensors):
        yield tensors


def list_tensors(content):
    if isinstance(content, dict):
        return [tensor for value in content.values() for tensor in list_tensors(value)]
    return [content] if torch.is_tensor(content) else []


def assert_tensors_among(tensors, candidates):
    """Compare by value, because a migration may rename or reorder tensors."""
    assert tensors
    contents = {candidate.numpy().tobytes() for candidate in candidates}
    missing_count = sum(tensor.numpy().tobytes() not in contents for tensor in tensors)
    assert missing_count == 0, f"{missing_count} of {len(tensors)} tensors have no equal"


def load_weights(run):
    return list_tensors(torch.load(run / "models/model.pt", weights_only=True))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@parametrize_runs
def test_run_infers_the_released_predictions(bundle, entry, run, run_cli):
    stored_files = read_files(run)
    run_cli("infer", run, *entry["inputs"], "-o", "out", settings=entry["inference_settings"])

    assert set(entry["output_files"]) <= set(os.listdir("out"))
    assert_predictions_match("out", Path("expected", bundle))
    assert read_files(run) == stored_files


@parametrize_runs
def test_run_evaluates_to_the_released_scores(entry, run, run_cli):
    run_cli("evaluate", run, entry["data_list"], "-o", "out", settings=entry["evaluate_settings"])

    assert_values_match(read_json("out/metrics.json")["scores"], entry["scores"])
    assert {"metrics.csv", "report.html"} <= set(os.listdir("out"))


@parametrize_runs
def test_run_recognizes_its_training_cases(entry, run, run_cli):
    data_list = Path(entry["data_list"])
    header, *rows = data_list.read_text().splitlines()
    training_files = [case["file"] for case in read_json(run / "split.json")["train"]]
    training_rows = [row for row in rows if any(file in row for file in training_files)]
    assert training_rows
    data_list.write_text("\n".join([header, *training_rows]))

    output = run_cli("evaluate", run, data_list, "-o", "out", "--device", "cpu", expected_code=1)
    assert "subset=all" in output.err


@parametrize_runs
def test_run_resumes_with_its_optimizer_state(bundle, entry, run, run_cli, initial_tensors):
    # This reads the released checkpoint only. The one that the current code writes may have any layout.
    parts = torch.load(run / "checkpoint.pt", weights_only=True)["parts"]
    optimizer_state = list_tensors({name: part["state"] for name, part in parts.items() if "optimizer" in name})
    weights, history = load_weights(run), read_json(run / "training.json")["history"]

    settings = {"epochs": entry["epochs"] + 1, "device": "cpu"}
    run_cli("train", bundle, entry["data_list"], "-o", run, "--resume", settings=settings)

    assert_tensors_among(initial_tensors["parameters"], weights)
    assert_tensors_among([tensor for tensor in optimizer_state if tensor.ndim], initial_tensors["state"])
    training = read_json(run / "training.json")
    assert training["steps"] == history[-1]["step"] + entry["train_settings"]["steps_per_epoch"]
    assert [epoch["loss"] for epoch in training["history"][:-1]] == [epoch["loss"] for epoch in history]
    assert read_json(run / "validation/metrics.json")["scores"].keys() >= entry["scores"].keys()


@pytest.mark.slow
@parametrize_runs
def test_run_initializes_the_built_in_bundle(bundle, entry, run, run_cli, initial_tensors):
    settings = entry["train_settings"] | {"epochs": 1}
    run_cli("train", bundle, entry["data_list"], "-o", "new", "--init", run, settings=settings)

    assert_tensors_among(initial_tensors["parameters"], load_weights(run))
    assert read_json("new/training.json")["steps"] == settings["steps_per_epoch"]


@pytest.mark.slow
@parametrize_runs
def test_run_is_fine_tuned_with_its_stored_configs(entry, run, run_cli, initial_tensors):
    run_cli("train", run, entry["data_list"], "-o", "new", settings={"epochs": 1, "device": "cpu"})

    assert_tensors_among(initial_tensors["parameters"], load_weights(run))
    assert read_json("new/training.json")["steps"] == entry["train_settings"]["steps_per_epoch"]


@pytest.mark.slow
@parametrize_runs
def test_monai_infers_from_the_run_at_default_precision(bundle, entry, run):
    monai.bundle.run(
        config_file=str(run / "configs/inference.json"),
        logging_file=False,
        dataset_dir=entry["inputs"],
        output_dir="out",
        device="cpu",
    )

    tolerance = BFLOAT16 if "mixed_precision" in entry["inference_settings"] else FLOAT32
    assert_predictions_match("out", Path("expected", bundle), tolerance, probabilities=False)


@pytest.mark.slow
@parametrize_releases("bundle", lambda release: [release.manifest["published"]["run"]])
def test_monai_command_evaluates_the_run_in_a_new_process(entry, run):
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", run / "configs/evaluate.json"]
    subprocess.run(
        [*command, "--dataset_dir", entry["data_list"], "--output_dir", "out", "--device", "cpu"], check=True
    )

    assert_values_match(read_json("out/metrics.json")["scores"], entry["scores"])
