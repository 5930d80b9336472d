"""Ablation study of the tooth models, with equal numbers of training steps."""

import argparse
import re
import sys
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks._harness import get_data_directory, print_table
from monai_ext.bundle import open_workflow
from monai_ext.bundle.weights import load_network
from monai_ext.data.views.teeth import compute_label_alignment
from monai_ext.engines import JawPrepareBatch, collate_jaws
from monai_ext.inferers.teeth.posing import AlignedJaw
from monai_ext.metrics import to_table
from monai_ext.ops import Cloud
from monai_ext.transforms import AlignJawd, LabelVerticesd

# Table 5.1 compares two ways to sample a sixth of a scan's points. A very wide fovea samples uniformly.
UNIFORM = {"points": 1024, "sigma": 1000.0, "floor": 0.0, "weighted_loss": True, "backbone#batch_norm": False}
FOVEA = UNIFORM | {"sigma": 9.8}
VARIANTS: dict[str, dict[str, dict]] = {
    "instance": {
        "Default": {},
        "PointNet backbone": {"backbone#_target_": "monai_ext.networks.PointNet"},
        "No normals": {"geometry": "none"},
        "Local covariance": {"geometry": "covariance"},
        "Max-pool coupling": {"coupling": "max_pool"},
        "Grid step 1.5 mm": {"grid_step": 1.5},
        "Grid step 4 mm": {"grid_step": 4.0},
        "Normals by PCA": {"normals": "pca"},
    },
    "semantic": {
        "Default": {},
        "No adversary": {"adversary": False},
        "Adversary at weight 1": {"loss#adversary_weight": 1.0},
        "PointNet backbone": {"backbone#_target_": "monai_ext.networks.PointNet"},
        "Uniform sample": UNIFORM | {"adversary": False},
        "Fovea": FOVEA | {"adversary": False},
        "Fovea with batch normalization": FOVEA | {"adversary": False, "backbone#batch_norm": True},
        "Uniform sample and adversary": UNIFORM,
        "Fovea and adversary": FOVEA,
    },
}
SCORES = {
    "instance": ("tooth_iou", "identification", "box_ap_25", "box_ap_50"),
    "semantic": ("miou", "precision", "recall", "tooth_iou"),
}


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("teeth_ablation", description=__doc__)
    parser.add_argument("model", choices=VARIANTS)
    parser.add_argument(
        "run",
        type=Path,
        nargs="?",
        help="a run whose pose network aligns the validation jaws; by default the labels do",
    )
    parser.add_argument("--data", type=Path, help="labeled jaws; by default 3D-IOSSeg")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each variant is trained once per seed")
    parser.add_argument("--only", default="", help="a regular expression for the variants to run")
    options = parser.parse_args(arguments)
    dataset_dir, rows = options.data or get_data_directory() / "dental" / "iosseg", []
    for name, settings in VARIANTS[options.model].items():
        if not re.search(options.only, name):
            continue
        results = []
        for seed in options.seeds:
            get_component = _open_variant(options.model, settings | {"seed": seed})
            cases, training, validation = _load_jaws(options.model, dataset_dir, get_component("normals"), options.run)
            start = time.process_time()
            _train_network(get_component, training, cases, options.steps)
            results.append({"CPU s": time.process_time() - start} | _score_network(get_component, validation))
            print(name, seed, {key: round(results[-1][key], 4) for key in SCORES[options.model]}, file=sys.stderr)
        columns = {key: [result[key] for result in results] for key in (*SCORES[options.model], "CPU s")}
        rows.append({"Variant": name, **{key: _format_mean(values) for key, values in columns.items()}})
    print_table(rows)


def _format_mean(values: list[float]) -> str:
    """Return the mean of `values`, and their standard deviation if there are several."""
    return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else "")


def _open_variant(model: str, settings: dict) -> Any:
    settings = {**settings, "pose_views": 0, "inferer#find_pose": False}
    workflow = open_workflow(f"teeth_{model}_segmentation", "train", settings)
    workflow.initialize()
    return workflow.parser.get_parsed_content


@lru_cache(1)
def _load_jaws(model: str, dataset_dir: Path, normals: str, run: Path | None) -> tuple[list[dict], ...]:
    """Return the training cases of the default split, their tables, and the aligned validation items."""
    get_component = _open_variant(model, {"dataset_dir": str(dataset_dir), "normals": normals})
    split, preprocess = get_component("split"), get_component("labelled_preprocessing")
    pose_model = load_network(run) if run else None
    training = [AlignJawd()(preprocess(case)) for case in split["train"]]
    return split["train"], training, [_align_jaw(preprocess(case), pose_model) for case in split["val"]]


def _align_jaw(item: dict, pose_model: torch.nn.Module | None) -> dict:
    if pose_model is None:
        pose = compute_label_alignment(item["mesh"], item["label"])[1]
    else:
        pose = AlignedJaw.from_image(item["image"], pose_model).pose
    return item | {"image": Cloud.from_rows(item["image"].T).moved(pose).rows().T, "pose": pose.numpy()}


def _train_network(get_component: Any, jaws: list[dict], cases: list[dict], steps: int) -> None:
    network, optimizer, loss, crop = (
        get_component("network"),
        get_component("optimizer"),
        get_component("loss"),
        get_component("crop"),
    )
    if hasattr(network, "priors"):
        network.priors.fit(cases)
    rng = np.random.default_rng(get_component("seed"))
    crop.set_random_state(get_component("seed"))
    for progress in (np.arange(steps) + 0.5) / steps:
        for group in optimizer.param_groups:
            group["lr"] = get_component("learning_rate") * min(progress / 0.05, (1 - progress) / 0.95)
        batch = collate_jaws([crop(jaws[index]) for index in rng.integers(len(jaws), size=get_component("batch_size"))])
        points, batch, *_ = JawPrepareBatch()(batch, get_component("device"))
        optimizer.zero_grad()
        loss(network(points, batch), batch).backward()
        optimizer.step()


def _score_network(get_component: Any, jaws: list[dict]) -> dict[str, float]:
    network, rows = get_component("network_def").eval(), []
    for jaw in jaws:
        prediction = get_component("inferer")(jaw["image"][None].to(get_component("device")), network)[0]
        # As in the thesis, the semantic model is given the jaw, and boundaries are not moved to creases.
        item = LabelVerticesd(jaw["label"].jaw)(jaw | {"pred": prediction})
        if item["pred"].pose is not None:
            item["pred"] = replace(item["pred"], pose=jaw["pose"])
        rows.append(get_component("scoring").case(item))
    return get_component("scoring").summary(to_table(rows))
