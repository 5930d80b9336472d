"""Train on a real volume dataset and score its validation patients, compared with baselines on the same split."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.networks.nets import UNet, VNet
from monai.utils import set_determinism

from benchmarks._harness import get_data_directory, print_table
from benchmarks.lesion_accuracy import BASELINES as LESION_BASELINES
from monai_ext.bundle import train_bundle
from monai_ext.bundle.location import read_json
from monai_ext.data import read_cases, split_cases, write_csv
from monai_ext.engines import MixedPrecisionInferer
from monai_ext.metrics import VolumeScoring, to_table
from monai_ext.transforms import LoadScand, LoadScanMaskd

CLASSES = {"msd_hippocampus": ["anterior", "posterior"], "lidc_nodule_ct": ["foreground"]}
PEER_PATCH = {"msd_hippocampus": (32, 48, 32), "lidc_nodule_ct": (48, 48, 16)}
PEERS = {
    "monai_unet": partial(UNet, 3, 1, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2, norm="batch"),
    "monai_vnet": partial(VNet, 3, 1),
}


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("volume_accuracy", description=__doc__)
    parser.add_argument("data", choices=CLASSES)
    parser.add_argument("models", nargs="+", help=f"default, a preset, {', '.join(PEERS)} or threshold (nodules)")
    parser.add_argument("--epochs", type=int, help="the bundle's number of epochs; defaults to its config")
    parser.add_argument(
        "--cpu-minutes", type=float, default=4, help="a peer's training time, unless a bundle's run precedes it"
    )
    parser.add_argument("--keep", type=Path, help="directory in which to keep the runs")
    options, rows = parser.parse_args(arguments), []
    classes, minutes = CLASSES[options.data], options.cpu_minutes
    with tempfile.TemporaryDirectory() as temporary_dir:
        case_list = prepare_case_list(options.data, Path(temporary_dir))
        split = split_cases(read_cases(case_list))
        load = transforms.Compose([LoadScand("image"), LoadScanMaskd("label", label_values=[1, 2][: len(classes)])])
        for model in options.models:
            start = time.process_time()
            if model in PEERS:
                predict_mask, steps = _train_peer(model, options.data, map(load, split["train"]), minutes)
                scores = _score_cases(predict_mask, map(load, split["val"]), classes)
            elif model == "threshold":
                steps, predict_mask = "", LESION_BASELINES[model](split["train"], minutes)
                scores = _score_cases(predict_mask, map(load, split["val"]), classes)
            else:
                run_dir = Path(options.keep or temporary_dir, f"{options.data}_{model}")
                settings = {"epochs": options.epochs} if options.epochs else {}
                settings |= {"class_names": classes} if len(classes) > 1 else {}
                scores = train_bundle("volume_vnet_segmentation", case_list, run_dir, model, settings)["scores"]
                last_epoch = read_json(run_dir / "training.json")["history"][-1]
                scores["dice_of_last_weights"], steps = last_epoch["val_dice"], last_epoch["step"]
                minutes = (time.process_time() - start) / 60
            dice_scores = {name: f"{value:.4f}" for name, value in scores.items() if name.startswith("dice")}
            rows.append(
                {"model": model, "CPU minutes": (time.process_time() - start) / 60, "steps": steps, **dice_scores}
            )
    print_table(rows)


def prepare_case_list(name: str, temporary_dir: Path) -> Path:
    data_dir = get_data_directory() / "segmentation" / name
    if name != "msd_hippocampus":
        return data_dir
    # Consecutive numbers are one person's two hippocampi.
    rows = [
        {"image": case["image"], "label": case["label"], "patient": f"{(int(case['name'][-3:]) + 1) // 2:03}"}
        for case in read_cases(data_dir)
    ]
    write_csv(temporary_dir / "cases.csv", rows)
    return temporary_dir / "cases.csv"


def _score_cases(predict_mask: Callable, items: Iterable[dict], classes: list[str]) -> dict[str, float]:
    scoring = VolumeScoring(["background", *classes])
    return scoring.summary(to_table([scoring.case({**item, "pred": predict_mask(item["image"])}) for item in items]))


def _train_peer(model: str, dataset_name: str, cases: Iterable[dict], cpu_minutes: float) -> tuple[Callable, int]:
    """Train with MONAI's network, transforms and loss, and the bundle's patch size, memory format and precision."""
    set_determinism(0)
    start, keys, patch, steps = time.process_time(), ["image", "label"], PEER_PATCH[dataset_name], 0
    is_ct = dataset_name == "lidc_nodule_ct"
    normalize = transforms.ScaleIntensityRange(-1000, 800, 0, 2, True) if is_ct else transforms.NormalizeIntensity()
    augment = [
        transforms.Lambdad("image", normalize),
        transforms.SpatialPadd(keys, patch),
        transforms.RandSpatialCropd(keys, patch),
        transforms.RandAffined(keys, patch, 0.3, (0.2,) * 3, scale_range=(0.1,) * 3, mode=("bilinear", "nearest")),
        transforms.RandScaleIntensityd("image", 0.1, 0.5),
    ]
    items = [{key: case[key].as_tensor() for key in keys} for case in cases]
    loader = DataLoader(CacheDataset(items, transforms.Compose(augment), progress=False), batch_size=2, shuffle=True)
    network = PEERS[model](len(CLASSES[dataset_name]) + 1).to(memory_format=torch.channels_last_3d)
    optimizer, forward = torch.optim.AdamW(network.parameters(), fused=True), MixedPrecisionInferer()
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        if (progress := (time.process_time() - start) / (60 * cpu_minutes)) >= 1:
            break
        optimizer.param_groups[0]["lr"] = 3e-3 * min(progress / 0.05, (1 + np.cos(np.pi * progress)) / 2)
        optimizer.zero_grad()
        loss_value = loss(forward(batch["image"].as_tensor(), network), batch["label"].as_tensor())
        if not loss_value.isfinite():
            raise FloatingPointError(f"{model} diverged at step {steps}: the loss is {loss_value.item()}")
        loss_value.backward()
        optimizer.step()
        steps += 1
    network.eval().requires_grad_(False)

    def predict_mask(image: torch.Tensor) -> torch.Tensor:
        inferer = SlidingWindowInferer(
            [max(min_length, -(-length // 16) * 16) for length, min_length in zip(image.shape[1:], patch, strict=True)]
        )
        return inferer(normalize(image).as_tensor()[None], partial(forward, network=network)).argmax(1)

    return predict_mask, steps
