import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from monai_ext.bundle import choose_device, list_bundles, read_metadata
from monai_ext.data import InputError
from tests.demo_data import write_small_demo_data
from tests.installed_bundles import UNAVAILABLE_BUNDLES
from tests.output_files import list_outputs

FAST_BUNDLE = "lesion_2d_segmentation"
REWRITTEN = {"slides.csv", "patients.csv", "camelyon17.csv"}  # rank 0 rewrites these after each slide


def run_torchrun(*arguments):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    return subprocess.run(command, timeout=900, env=environment, capture_output=True, text=True)


def run_job(root, names):
    for name in names:
        data = write_small_demo_data(name, root / name / "data", patients=4 if name.startswith("teeth") else 6)
        lines = data.read_text().splitlines()
        data.write_text("\n".join(lines[: len(lines) // 2 * 2]))  # a header and an odd number of cases
        (root / name / "list.txt").write_text(str(data))
    job = run_torchrun(Path(__file__).with_name("torchrun_job.py"), root, *names)
    assert job.returncode != 0
    assert (root / "killed/checkpoint.pt").exists(), job.stderr[-6000:]
    assert "SIGKILL" in job.stderr


def assert_matches_single_process(directory):
    weights = [torch.load(directory / name) for name in ("weights_0.pt", "weights_1.pt", "run/models/model.pt")]
    for other in weights[1:]:
        torch.testing.assert_close(other, weights[0], rtol=0, atol=0)
    assert read_metadata(directory / "run")["eval_metrics"]

    single, distributed = (json.loads((directory / f"evaluate_{count}/metrics.json").read_text()) for count in (1, 2))
    assert distributed == single
    single, distributed = (
        {name: (output / name).read_bytes() for name in list_outputs(output)}
        for output in (directory / "infer_1", directory / "infer_2")
    )
    assert sorted(distributed) == sorted(single)
    assert [name for name in single if distributed[name] != single[name]] == []

    first, second = (json.loads((directory / f"writes_{rank}.json").read_text()) for rank in (0, 1))
    assert second
    assert not set(first) & set(second)
    assert {name for name, count in Counter(first + second).items() if count > 1} <= REWRITTEN


def test_two_ranks_match_one_and_killed_run_resumes(tmp_path):
    run_job(tmp_path, [FAST_BUNDLE])
    assert_matches_single_process(tmp_path / FAST_BUNDLE)

    run = tmp_path / "killed"
    assert torch.load(run / "checkpoint.pt")["step"] == 3
    configs = [str(run / "configs" / f"{name}.json") for name in ("train", "multi_gpu_train")]
    options = ["--dataset_dir", tmp_path / FAST_BUNDLE / "data/cases.csv", "--output_dir", run, "--resume", True]
    job = run_torchrun("-m", "monai.bundle", "run", "--config_file", configs, *options)
    assert job.returncode == 0, job.stderr[-6000:]
    assert torch.load(run / "checkpoint.pt")["step"] == 6
    assert "dice" in read_metadata(run)["eval_metrics"]


@pytest.mark.slow
def test_every_bundle_runs_in_two_processes(tmp_path):
    names = [name for name in list_bundles() if name not in (FAST_BUNDLE, *UNAVAILABLE_BUNDLES)]
    run_job(tmp_path, names)
    for name in names:
        assert_matches_single_process(tmp_path / name)


def test_unavailable_device_is_rejected(command):
    assert choose_device("cpu") == torch.device("cpu")
    with pytest.raises(InputError, match="must be auto, cpu, cuda"):
        choose_device("gpu")
    assert "there is no device cuda:99" in command(
        "infer", FAST_BUNDLE, "a.png", "-o", "out", "--device", "cuda:99", code=1
    )


def test_rank_variable_is_ignored_without_torchrun(command, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    assert FAST_BUNDLE in command("list")
