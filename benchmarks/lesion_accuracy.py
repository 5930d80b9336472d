"""Train on a real lesion dataset and score its validation patients, compared with baselines on the same split."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism
from scipy import ndimage

from benchmarks._harness import get_data_directory, print_table
from monai_ext.bundle import train_bundle
from monai_ext.bundle.location import read_json
from monai_ext.data import read_cases, split_cases
from monai_ext.metrics import LesionScoring, overlap_scores, to_table
from monai_ext.transforms import LoadScand, LoadScanMaskd

REPORTED_SCORES = ("dice", "slice_dice", "false_alarm_rate", "dice_without_contour", "dice_with_contour")
LOAD_TRANSFORMS = [LoadScand("image"), LoadScanMaskd("label")]


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("lesion_accuracy", description=__doc__)
    parser.add_argument("data", choices=["lgg_brain_mr", "lidc_nodule_ct"])
    parser.add_argument("models", nargs="+", help="default, a preset, monai_unet (brain MR) or threshold (nodules)")
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--keep", type=Path, help="directory in which to keep the runs")
    options = parser.parse_args(arguments)
    data_dir = get_data_directory() / "segmentation" / options.data
    split, rows = split_cases(read_cases(data_dir)), []
    for model in options.models:
        if model in BASELINES:
            scores, steps = score_cases(BASELINES[model](split["train"], options.minutes), split["val"]), {}
        else:
            with tempfile.TemporaryDirectory() as temporary_dir:
                run_dir = Path(options.keep or temporary_dir, f"{options.data}_{model}_{options.minutes:g}")
                scores = train_bundle("lesion_2d_segmentation", data_dir, run_dir, model, {"minutes": options.minutes})[
                    "scores"
                ]
                last_epoch = read_json(run_dir / "training.json")["history"][-1]
                steps = {"last weights' dice": last_epoch["val_dice"], "steps": last_epoch["step"]}
        rows.append({"model": model, **{name: scores[name] for name in REPORTED_SCORES if name in scores}, **steps})
    print_table(rows)


def score_cases(predict_mask: Callable, cases: Sequence[dict]) -> dict[str, float]:
    scoring, items = LesionScoring(["background", "lesion"]), map(transforms.Compose(LOAD_TRANSFORMS), cases)
    return scoring.summary(to_table([scoring.case({**item, "pred": predict_mask(item["image"])}) for item in items]))


def _train_monai_unet(cases: Sequence[dict], minutes: float) -> Callable:
    """Train MONAI's residual UNet with MONAI's transforms and loss, on whole slices, with a cosine schedule."""
    set_determinism(0)
    start, keys = time.monotonic(), ["image", "label"]
    normalize = transforms.NormalizeIntensity(nonzero=True, channel_wise=True)
    steps = [
        transforms.Lambdad("image", normalize),
        transforms.RandFlipd(keys, 0.5, 1),
        transforms.RandAffined(
            keys, (256, 256), 0.7, 0.3, scale_range=0.15, mode=("bilinear", "nearest"), cache_grid=True
        ),
        transforms.RandScaleIntensityd("image", 0.2, 0.5, channel_wise=True),
        transforms.RandShiftIntensityd("image", 0.2, prob=0.5, channel_wise=True),
    ]
    loader = DataLoader(
        CacheDataset(cases, transforms.Compose(LOAD_TRANSFORMS + steps), progress=False), batch_size=8, shuffle=True
    )
    network = UNet(2, 3, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters())
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    while time.monotonic() - start < 60 * minutes:
        for batch in loader:
            progress = min(1, (time.monotonic() - start) / (60 * minutes))
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 + np.cos(np.pi * progress)) / 2
            optimizer.zero_grad()
            loss(network(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
            optimizer.step()
    network.eval().requires_grad_(False)
    return lambda image: network(normalize(image)[None]).argmax(1)


def _fit_threshold(cases: Sequence[dict], minutes: float) -> Callable:
    """Fit a threshold and an opening on `cases`. The prediction is the component nearest to the crop's center."""

    def predict_mask(image: torch.Tensor, threshold: float, opening: int) -> np.ndarray:
        bright = image[0].numpy() > threshold
        components, count = ndimage.label(ndimage.binary_opening(bright, np.ones((opening, opening, 1))))
        points = np.argwhere(components)
        nearest = points[np.square(points - (np.array(components.shape) - 1) / 2).sum(1).argmin()] if count else None
        return bright & False if nearest is None else components == components[tuple(nearest)]

    def compute_mean_dice(setting: tuple[float, int]) -> float:
        return np.mean(
            [
                overlap_scores(predict_mask(item["image"], *setting), item["label"][0].numpy() > 0)["dice"]
                for item in items
            ]
        )

    items = list(map(transforms.Compose(LOAD_TRANSFORMS), cases))
    best = max(
        ((threshold, opening) for threshold in range(-750, -100, 50) for opening in (1, 2, 3, 4)), key=compute_mean_dice
    )
    return lambda image: torch.from_numpy(predict_mask(image, *best))[None]


BASELINES = {"monai_unet": _train_monai_unet, "threshold": _fit_threshold}
