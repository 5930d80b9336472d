"""The script that each rank runs in test_distributed.py: ``torchrun_job.py DIRECTORY BUNDLE...``."""

import contextlib
import json
import os
import pathlib
import signal
import sys

import torch

from monai_ext.bundle import open_workflow, read_metadata, running
from monai_ext.cli.main import main
from monai_ext.data import single_process
from monai_ext.handlers import LossMonitor


def run_command(*arguments):
    """Run ``monai-ext`` and return its exit code."""
    try:
        main([*map(str, arguments)])
    except SystemExit as exit_info:
        return exit_info.code


def train_network(name, data, run, **settings):
    settings = read_metadata(name)["monai_ext"]["demo"]["settings"] | {"minutes": None} | settings
    workflow = open_workflow(name, "train", settings | {"dataset_dir": data, "output_dir": run})
    return running.execute_workflow(workflow).get_parsed_content("network_def")


@contextlib.contextmanager
def record_writes(log):
    replace, names = pathlib.Path.replace, []
    pathlib.Path.replace = lambda self, target: names.append(pathlib.Path(target).name) or replace(self, target)
    yield
    pathlib.Path.replace = replace
    log.write_text(json.dumps(names))


def run_bundle(name, directory, rank):
    data, run = (directory / "list.txt").read_text(), directory / "run"
    torch.save(
        train_network(name, data, run, epochs=1, steps_per_epoch=3).state_dict(), directory / f"weights_{rank}.pt"
    )
    jobs = [["infer", run, data, directory / "missing.png"], ["evaluate", run, data, "--set", "subset=all"]]
    with record_writes(directory / f"writes_{rank}.json"):
        assert [run_command(*job, "-o", directory / f"{job[0]}_2") for job in jobs] == [1, 0]
    assert run_command("infer", run, data, "-o", directory / "infer_2", "--resume") == 0  # verifies every rank's record
    with single_process():
        run_command(*jobs[rank], "-o", directory / f"{jobs[rank][0]}_1")


def kill_rank_in_second_epoch(self, engine):
    if engine.state.iteration == 5 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    root, *bundles = sys.argv[1:]
    for bundle in bundles:
        run_bundle(bundle, pathlib.Path(root, bundle), int(os.environ["RANK"]))
    LossMonitor._record_losses = kill_rank_in_second_epoch
    train_network(
        bundles[0],
        pathlib.Path(root, bundles[0], "list.txt").read_text(),
        f"{root}/killed",
        epochs=2,
        steps_per_epoch=3,
    )
