"""From a slide file to its heatmap on a GPU, beside MONAI's patch pipeline with ResNet-18."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai.data import DataLoader, PatchWSIDataset
from monai.networks.nets import TorchVisionFCModel
from monai.transforms import Lambdad

from benchmarks._harness import print_table, time_interleaved
from benchmarks._metastasis_data import BUNDLE, write_large_slide
from monai_ext.bundle import load_network
from monai_ext.inferers import SlideHeatmapInferer

LEVEL, DOWNSAMPLE = 2, 4  # 0.97 µm a pixel, the scale of our network
# The side and the stride of the peer's patches in pixels of that level, and the side of the tissue that it gets.
PEER_GRIDS = {"MONAI, our grid": (96, 16, 2048), "MONAI, 224 px patches without overlap": (224, 224, 8192)}


def build_peer_loader(slide: Path, side: int, stride: int, extent: int) -> DataLoader:
    """The tissue's patches are given, and the workers stay, so the peer pays for neither."""
    starts = range(0, extent * DOWNSAMPLE, stride * DOWNSAMPLE)
    locations = [{"image": str(slide), "location": (top, left)} for top in starts for left in starts]
    to_tensor = Lambdad("image", lambda image: image.as_tensor(), track_meta=False)  # collating metadata is slow
    dataset = PatchWSIDataset(locations, side, LEVEL, to_tensor, False, False, reader="openslide")
    options = {"pin_memory": True, "persistent_workers": True, "multiprocessing_context": "fork"}
    worker_count = len(os.sched_getaffinity(0)) - 1
    batch_size = min(256, len(locations) // worker_count // 4)
    return DataLoader(dataset, worker_count, batch_size=batch_size, **options)


@torch.no_grad()
def classify_patches(loader: DataLoader, network: torch.nn.Module) -> np.ndarray:
    with torch.autocast("cuda"):
        logits = [network(batch["image"].cuda(non_blocking=True) / 127.5 - 1) for batch in loader]
    return torch.cat(logits).sigmoid().cpu().numpy()


def main(arguments: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        slide = write_large_slide(Path(scratch, "slide.tif"), (40960, 49152), (32768, 32768))
        network, inferer = load_network(BUNDLE).cuda(), SlideHeatmapInferer(0.97)
        heatmap = inferer(slide, network)
        resnet = TorchVisionFCModel("resnet18", use_conv=True, pool=("adaptiveavg", {"output_size": 1})).cuda().eval()
        jobs = {"ours": partial(inferer, slide, network)}
        jobs["ours, with the CRF's descriptors"] = partial(SlideHeatmapInferer(0.97, 5), slide, network)
        areas = dict.fromkeys(jobs, heatmap.tissue.sum() * heatmap.cell_um.prod() / 1e6)
        for name, (side, stride, extent) in PEER_GRIDS.items():
            loader = build_peer_loader(slide, side, stride, extent)
            jobs[name] = partial(classify_patches, loader, resnet)
            areas[name] = len(loader.dataset) * (stride * 0.972 / 1000) ** 2
        seconds = time_interleaved(jobs, 2)
    per_area = {name: 1000 * seconds[name] / areas[name] for name in jobs}
    print_table(
        [
            {"path": name, "mm²": areas[name], "ms a mm² of tissue": value, "times ours": value / per_area["ours"]}
            for name, value in per_area.items()
        ]
    )
