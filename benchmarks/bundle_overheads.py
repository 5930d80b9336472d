"""The overhead of each bundle: ``[training|starting] [BUNDLE...]``, or ``patches [CHECKOUT]``.

``training`` measures the fraction of a step spent in forward, loss, backward and optimizer. ``starting`` compares
``infer`` on one phantom in a new process with ``import monai`` plus the same call in a warm process. ``patches`` times
``infer`` on 1,000 PCam files, and compares it with the source in CHECKOUT, whose time is extrapolated from 100 files.
"""

import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from ignite.engine import Events

from benchmarks._harness import print_table, time_interleaved
from benchmarks._metastasis_data import unpack_pcam
from monai_ext.bundle import infer_bundle, list_bundles, open_workflow, read_metadata, train_bundle, write_demo_data

WARM_UP_STEPS, TIMED_STEPS = 8, 64
PATCH_BUNDLE, PATCH_COUNT, CHECKOUT_PATCH_COUNT = "lymph_node_metastasis_wsi", 1000, 100


def measure_training_overhead(name: str, data: Path, run: Path) -> dict[str, object]:
    """Time training steps with the bundle's default network and batch size."""
    workflow = open_workflow(name, "train", {"dataset_dir": data, "output_dir": run})
    workflow.initialize()
    trainer = workflow.trainer
    batches, seconds = iter(trainer.data_loader), [0.0, 0.0]
    for step in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        trainer.state.batch = next(batches)
        loaded = time.perf_counter()
        trainer.state.output = trainer._iteration(trainer, trainer.state.batch)
        computed = time.perf_counter()
        trainer.state.iteration, trainer.state.progress = step + 1, 0.5
        trainer.fire_event(Events.ITERATION_COMPLETED)
        if step >= WARM_UP_STEPS:
            seconds = [seconds[0] + computed - loaded, seconds[1] + time.perf_counter() - start]
    return {"ms per step": 1000 * seconds[1] / TIMED_STEPS, "% in the network": 100 * seconds[0] / seconds[1]}


def measure_startup_overhead(name: str, data: Path, run: Path) -> dict[str, object]:
    """Time inference with a run that is trained for two steps, since the weights do not affect the time."""
    short_settings = {"minutes": None, "epochs": 1, "steps_per_epoch": 2, "select": False}
    train_bundle(name, data, run, settings=read_metadata(name)["monai_ext"]["demo"]["settings"] | short_settings)
    image = data.parent / next(csv.DictReader(data.read_text().splitlines()))["image"]
    outputs = (run / f"out_{index}" for index in itertools.count())
    work = time_interleaved({"work": lambda: infer_bundle(run, [image], next(outputs))}, repeats=1)["work"]
    seconds = {"import monai, s": time_monai_import(), "work, s": work}
    seconds["monai-ext, s"] = time_call(run_infer_command, run, [image], next(outputs))
    seconds["monai.bundle, s"] = time_call(run_bundle_command, run, image, next(outputs))
    return seconds | {
        f"{entry_point} ratio": seconds[f"{entry_point}, s"] / (time_monai_import() + work)
        for entry_point in ("monai-ext", "monai.bundle")
    }


def measure_patch_batch(directory: Path, checkout: str | None) -> list[dict[str, object]]:
    """Time the three entry points on the shipped weights. Only the two commands include their imports."""
    files, inputs = sorted(unpack_pcam(directory, "valid", "pcam_large").rglob("*.jpg")), directory / "patches"
    inputs.mkdir()
    files = [file.rename(inputs / file.name) for file in files[:: len(files) // PATCH_COUNT][:PATCH_COUNT]]
    outputs = (directory / f"out_{index}" for index in itertools.count())
    seconds = {
        "monai-ext": time_call(run_infer_command, PATCH_BUNDLE, [inputs], next(outputs)),
        "monai.bundle": time_call(run_bundle_command, list_bundles()[PATCH_BUNDLE], inputs, next(outputs)),
        "Python": time_call(infer_bundle, PATCH_BUNDLE, [inputs], next(outputs)),
    }
    rows: list[dict[str, object]] = [{"entry point": name, "seconds": value} for name, value in seconds.items()]
    if checkout:
        run_checkout = partial(run_infer_command, cwd=checkout, env=os.environ | {"PYTHONPATH": "."})
        single, batch = (
            time_call(run_checkout, PATCH_BUNDLE, files[:count], next(outputs)) for count in (1, CHECKOUT_PATCH_COUNT)
        )
        work = (batch - single) * (PATCH_COUNT - 1) / (CHECKOUT_PATCH_COUNT - 1)
        for row, (name, value) in zip(rows, seconds.items(), strict=True):
            baseline = work + single * (name != "Python")
            row |= {"checkout, s": baseline, "times faster": baseline / value}
    return rows


def run_python(*arguments: object, **options: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, **options)


def run_infer_command(bundle: object, inputs: list[Path], output_dir: Path, **options: object) -> None:
    run_python("-m", "monai_ext.cli", "infer", bundle, *inputs, "-o", output_dir, **options)


def run_bundle_command(root: Path, inputs: Path, output_dir: Path) -> None:
    options = ["--config_file", root / "configs/inference.json", "--dataset_dir", inputs, "--output_dir", output_dir]
    run_python("-m", "monai.bundle", "run", *options)


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@cache
def time_monai_import() -> float:
    return min(time_call(run_python, "-c", "import monai") for _ in range(2))


def main(arguments: list[str]) -> None:
    mode, *names = arguments or ["training"]
    if mode == "patches":
        with tempfile.TemporaryDirectory() as temporary_directory:
            return print_table(measure_patch_batch(Path(temporary_directory), next(iter(names), None)))
    measure, rows = {"training": measure_training_overhead, "starting": measure_startup_overhead}[mode], []
    for name in names or list_bundles():
        with tempfile.TemporaryDirectory() as temporary_directory:
            data = write_demo_data(name, Path(temporary_directory, "data"), patients=6)
            rows.append({"bundle": name} | measure(name, data, Path(temporary_directory, "run")))
    print_table(rows)
