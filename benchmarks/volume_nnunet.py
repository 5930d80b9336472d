"""Train the volume bundle and nnU-Net v2 on the same real split, and compare Dice against time, and inference."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import _nnunet_peer
from benchmarks._harness import get_data_directory, print_table
from monai_ext.bundle import infer_bundle, train_bundle
from monai_ext.bundle.location import read_json
from monai_ext.data import read_cases, split_cases

CLASSES = ["background", "brainstem", "spinal_cord", "right_parotid", "left_parotid", "mandible"]


def main(arguments: list[str]) -> None:
    """Print the table and save the plot. Each point is a separate training, whose schedule ends with its budget."""
    parser = argparse.ArgumentParser("volume_nnunet", description=__doc__)
    parser.add_argument("--ours", type=float, nargs="*", default=[1, 5, 20], help="our budgets in minutes")
    parser.add_argument("--nnunet", type=float, nargs="*", default=[20], help="nnU-Net's budgets in minutes")
    parser.add_argument("--cases", type=int, help="score only this many of the validation cases")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", type=Path, default=Path("dice_against_time.png"))
    options, rows = parser.parse_args(arguments), []
    split = split_cases(read_cases(get_data_directory() / "openkbp"))
    scored_cases = split["val"][: options.cases]
    for model, run_model, budgets in (("ours", _run_bundle, options.ours), ("nnU-Net", _run_nnunet, options.nnunet)):
        for minutes in budgets:
            with tempfile.TemporaryDirectory() as temporary_dir:
                directory = Path(temporary_dir)
                timings = run_model(directory, split["train"], scored_cases, minutes, options.device)
                dice = np.mean([_compute_dice(case, directory / "predictions") for case in scored_cases], axis=0)
            rows.append(
                {"model": model, "minutes": timings["training"] / 60, "steps": timings["steps"], "Dice": dice.mean()}
                | dict(zip(CLASSES[1:], dice.tolist(), strict=True))
                | {"inference, s a volume": timings["inference"] / len(scored_cases)}
            )
    print_table(rows)
    _plot_dice(rows).savefig(options.plot)


def _run_bundle(directory: Path, _train: list[dict], scored_cases: list[dict], minutes: float, device: str) -> dict:
    """Train with the defaults, which give the same split. Unlike nnU-Net's, the time includes the preprocessing."""
    start, run = time.perf_counter(), directory / "run"
    settings = {"minutes": minutes, "device": device, "select": False}  # nnU-Net also keeps its last weights
    train_bundle("volume_vnet_segmentation", get_data_directory() / "openkbp", run, settings=settings)
    timings = {"training": time.perf_counter() - start, "steps": read_json(run / "training.json")["steps"]}
    start = time.perf_counter()
    infer_bundle(run, [case["image"] for case in scored_cases], directory / "predictions", {"device": device})
    return timings | {"inference": time.perf_counter() - start}


def _run_nnunet(directory: Path, train: list[dict], scored_cases: list[dict], minutes: float, device: str) -> dict:
    job = {
        "train": [[str(case["image"]), str(case["label"])] for case in train],
        "inputs": [str(case["image"]) for case in scored_cases],
        "classes": CLASSES,
        "modality": "CT",
        "minutes": minutes,
        "device": device,
        "threads": torch.get_num_threads(),
    }
    (directory / "job.json").write_text(json.dumps(job))
    subprocess.run([os.environ["MONAI_EXT_PEERS"], _nnunet_peer.__file__, directory / "job.json"], check=True)
    return read_json(directory / "timings.json")


def _compute_dice(case: dict, prediction_directory: Path) -> list[float]:
    paths = prediction_directory / f"{case['name']}_pred.nii.gz", case["label"]
    pred, label = (np.asarray(nibabel.load(path).dataobj) for path in paths)
    masks = [(pred == index, label == index) for index in range(1, len(CLASSES))]
    return [2 * (first & second).sum() / (first.sum() + second.sum()) for first, second in masks]


def _plot_dice(rows: list[dict]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for model in dict.fromkeys(row["model"] for row in rows):
        points = [(row["minutes"], row["Dice"]) for row in rows if row["model"] == model]
        axes.plot(*zip(*points, strict=True), "o-", label=model)
    axes.set(xlabel="Training, wall-clock minutes", ylabel="Mean Dice of five organs", xlim=(0, None), ylim=(-0.02, 1))
    axes.legend()
    return figure
