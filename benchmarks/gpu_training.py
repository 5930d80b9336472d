"""Steps a second and GPU utilization while a bundle trains on real data, with and without what keeps the GPU busy."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path

from ignite.engine import Events

from benchmarks._harness import get_data_directory, print_table, run_in_new_process
from monai_ext.bundle import open_workflow, parse_settings

JOBS = {
    "lesions": ("lesion_2d_segmentation", "segmentation/lgg_brain_mr"),
    "volumes": ("volume_vnet_segmentation", "openkbp"),
    "hippocampus": ("volume_vnet_segmentation", "segmentation/msd_hippocampus"),
}
VARIANTS = {
    "default": {},
    "workers": {"num_workers": None},
    "graph_two_workers": {"cuda_graph": True, "num_workers": 2},
    "graph_workers": {"cuda_graph": True, "num_workers": None},
}
MONITOR = ["nvidia-smi", "--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits", "--id=0"]


def measure_training(job: str, settings: dict[str, object]) -> dict[str, object]:
    """Rates from the end of the first epoch to the last step, so validation and checkpoints in between count."""
    bundle, data = JOBS[job]
    step_times: list[float] = []
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        run = Path(scratch, "run")
        workflow = open_workflow(
            bundle, "train", settings | {"dataset_dir": get_data_directory() / data, "output_dir": run}
        )
        workflow.initialize()
        trainer = workflow.trainer
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: step_times.append(time.time()))
        with subprocess.Popen([*MONITOR, "-lms", "100"], stdout=log) as monitor:
            try:
                workflow.run()
            finally:
                monitor.terminate()
        log.seek(0)
        samples = [line.split(", ") for line in log if line.endswith("\n")]
        scores = json.loads((run / "validation" / "metrics.json").read_text())["scores"]
    step_times = step_times[trainer.state.epoch_length :]
    utilizations = [
        int(percent)
        for stamp, percent in samples
        if step_times[0] <= datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").timestamp() <= step_times[-1]
    ]
    return {
        "steps": trainer.state.iteration,
        "steps a second": (len(step_times) - 1) / (step_times[-1] - step_times[0]),
        "GPU utilization, %": statistics.fmean(utilizations),
        "validation Dice": scores["dice"],
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks gpu_training", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["lesions", "volumes"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default", "graph_workers"])
    parser.add_argument("--minutes", type=float, default=1.0)
    parser.add_argument("--set", action="append", default=[], metavar="ID=VALUE")
    options = parser.parse_args(arguments)
    settings = {"minutes": options.minutes, "device": "cuda:0", **parse_settings(options.set)}
    print_table(
        [
            {
                "job": job,
                "variant": variant,
                **run_in_new_process(measure_training, job, settings | VARIANTS[variant])[0],
            }
            for job in options.jobs
            for variant in options.variants
        ]
    )
