"""Time the shipped V-Net from file to file, against MONAI's VNet with its SlidingWindowInferer."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from monai import transforms
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import VNet

from benchmarks._harness import get_data_directory, print_table, time_interleaved
from monai_ext.bundle import infer_bundle

BUNDLE = "volume_vnet_segmentation"


def main(arguments: list[str]) -> None:
    """Print the table. Our time includes reading the configs and weights; the peer's network is built beforehand."""
    data_dir, rows = get_data_directory() / "segmentation", []
    network = VNet(3, 1, 3).eval().requires_grad_(False)  # the weights do not affect the time
    # The CT is not resampled, as for the peer.
    ct_settings = {"plan#spacing": None, "plan#largest_volume": 2**31, "patch_size": [64] * 3, "overlap": 0.25}
    ct_settings["check_modality"] = False  # the weights are those of an MR model
    for title, files, settings in (
        ("16 hippocampus volumes", sorted(data_dir.glob("msd_hippocampus/imagesTr/*"))[:16], {}),
        ("One CT of 122 x 101 x 112", [data_dir / "abdomen_ct" / "example_ct_sm.nii.gz"], ct_settings),
    ):
        jobs = {
            "ours": partial(_run_bundle, files, settings),
            "float32": partial(_run_bundle, files, settings | {"mixed_precision": False}),
            "peer": partial(_run_monai_vnet, files, network),
        }
        ms = {name: 1000 * seconds / len(files) for name, seconds in time_interleaved(jobs, 1).items()}
        rows += [
            {"Job": title, "Ours in": precision, "Ours, ms a volume": round(ms[name]), "VNet, ms": round(ms["peer"])}
            | {"Times faster": ms["peer"] / ms[name]}
            for precision, name in (("default precision", "ours"), ("float32", "float32"))
        ]
    print_table(rows)


def _run_bundle(files: list[Path], settings: dict) -> None:
    with tempfile.TemporaryDirectory() as output_dir:
        infer_bundle(BUNDLE, files, output_dir, settings)


def _run_monai_vnet(files: list[Path], network: torch.nn.Module) -> None:
    load = transforms.Compose([transforms.LoadImage(ensure_channel_first=True), transforms.NormalizeIntensity()])
    inferer = SlidingWindowInferer((64, 64, 64), overlap=0.25, mode="gaussian")
    with tempfile.TemporaryDirectory() as output_dir:
        save = transforms.SaveImage(output_dir, output_dtype="uint8", print_log=False)
        for file in files:
            save(transforms.AsDiscrete(argmax=True)(inferer(load(file)[None], network)[0]))
