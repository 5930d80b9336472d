"""``python -m benchmarks embedding_speed [ENCODER]``: `SlideEmbedder` against MONAI's `PatchWSIDataset`.

Both run the same encoder on the tissue of a real Aperio slide and write HDF5. MONAI is given our patch coordinates.
"""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import torch
from monai.data import DataLoader, PatchWSIDataset

from benchmarks._harness import get_data_directory, print_table
from monai_ext.data import read_slide_features
from monai_ext.inferers import SlideEmbedder

REPEATS = 2


def embed_with_monai(embedder: SlideEmbedder, slide: Path, coords: np.ndarray, output: Path) -> None:
    samples = [{"image": str(slide), "location": (y, x)} for x, y in coords.tolist()]
    size = embedder.provenance["patch_size"]
    dataset = PatchWSIDataset(samples, size, 0, center_location=False, include_label=False, reader="openslide")
    with torch.inference_mode(), h5py.File(output, "w") as file:
        batches = DataLoader(dataset, batch_size=embedder.batch_size)
        file["features"] = torch.cat([embedder.encoder(batch["image"].as_tensor()) for batch in batches]).numpy()
        file["coords"] = coords


def main(arguments: list[str]) -> None:
    slide = get_data_directory() / "pathology" / "slides" / "cmu-1-small-region.svs"
    embedder = SlideEmbedder(arguments[0] if arguments else "resnet50.a1_in1k")
    coords, timestamps, timings = embedder(slide).coords, [], defaultdict(list)  # this call also warms up
    for register_hook in (embedder.encoder.register_forward_pre_hook, embedder.encoder.register_forward_hook):
        register_hook(lambda *_: timestamps.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as directory:
        ours, peer = Path(directory, "ours.h5"), Path(directory, "peer.h5")
        jobs = {
            "monai_ext, with tissue detection": lambda: embedder.write(slide, ours),
            "PatchWSIDataset": lambda: embed_with_monai(embedder, slide, coords, peer),
        }
        for name, job in [*jobs.items()] * REPEATS:
            timestamps.clear()
            start = time.perf_counter()
            job()
            timings[name].append((time.perf_counter() - start, np.diff(timestamps)[::2].sum()))
        difference = np.abs(read_slide_features(ours).features - read_slide_features(peer).features).max()
    best = {name: min(runs) for name, runs in timings.items()}
    print(f"{embedder.provenance['encoder']}, {len(coords)} patches; largest feature difference {difference:.2g}")
    print_table(
        [
            {
                "job": name,
                "ms per patch": 1000 * total / len(coords),
                "fraction in the encoder": encoding / total,
                "times faster than MONAI": best["PatchWSIDataset"][0] / total,
            }
            for name, (total, encoding) in best.items()
        ]
    )
