"""``python -m benchmarks mil_accuracy CACHE_DIR [ENCODER...]``: attention MIL against mean pooling.

The slides are assembled from real PatchCamelyon patches; half of them have 5% tumor patches. Training and validation
slides draw on disjoint parts of its validation split, and test slides on its training split. Each patch is embedded
once, into `CACHE_DIR`, and a slide is the features that a mosaic of its patches gives with ``min_tissue=0``.
"""

import io
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks._harness import get_data_directory, print_table
from monai_ext.bundle import load_network, train_bundle
from monai_ext.data import write_csv
from monai_ext.networks import load_encoder

ARCHIVES = {"train": "pcam_large/valid.tar", "val": "pathology/pcam/valid.tar", "test": "pathology/pcam/train.tar"}
INPUT_SIZES = {"facebook/dinov2-small": 98, "resnet50.a1_in1k": 96}  # near the patches' 96 px
SLIDE_COUNT, TEST_SLIDE_COUNT = 200, 400
PATCH_COUNT, TEST_PATCH_COUNTS, TUMOR_FRACTION = 200, (200, 1000), 0.05
CLASSES = ("normal", "tumor")


def embed_patches(encoder_name: str, split: str, cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and labels of the patches of `split`."""
    path = cache_dir / f"{Path(encoder_name).name}_{split}.npz"
    if not path.exists():
        with tarfile.open(get_data_directory() / ARCHIVES[split]) as archive:
            members = sorted((member for member in archive if member.isfile()), key=lambda member: member.name)
            images = [Image.open(io.BytesIO(archive.extractfile(member).read())).convert("RGB") for member in members]
        encoder = load_encoder({"name": encoder_name, "input_size": INPUT_SIZES.get(encoder_name)})
        with torch.inference_mode():
            batches = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).split(32)
            features = torch.cat([encoder(batch) for batch in batches]).numpy()
        cache_dir.mkdir(parents=True, exist_ok=True)
        np.savez(path, features=features, labels=[int(Path(member.name).parent.name) for member in members])
    with np.load(path) as content:
        return content["features"], content["labels"]


def assemble_slides(features: np.ndarray, labels: np.ndarray, count: int, patch_count: int) -> Iterator[np.ndarray]:
    """Yield the (patches, features) of `count` slides, of which every second one has tumor."""
    rng = np.random.default_rng([len(labels), patch_count])
    for index in range(count):
        tumor_count = round(TUMOR_FRACTION * patch_count) * (index % 2)
        sizes = patch_count - tumor_count, tumor_count
        parts = [rng.choice(np.flatnonzero(labels == label), size) for label, size in enumerate(sizes)]
        yield features[np.concatenate(parts)]


def train_attention(slides: dict[str, list[np.ndarray]]) -> torch.nn.Module:
    """Train the bundle with its default settings on the slides of each split."""
    with tempfile.TemporaryDirectory() as directory:
        rows = []
        for split, bags in slides.items():
            for index, bag in enumerate(bags):
                name = f"{split}_{index}"
                with h5py.File(Path(directory, f"{name}.h5"), "w") as file:
                    file["features"] = bag
                rows.append({"slide_id": name, "label": CLASSES[index % 2], "patient": name, "split": split})
        write_csv(table := Path(directory, "slides.csv"), rows)
        train_bundle("slide_classification_mil", table, Path(directory, "run"))
        return load_network(Path(directory, "run"))


def train_mean_pooling(slides: dict[str, list[np.ndarray]]) -> Pipeline:
    """Fit a ridge classifier to the slides' mean features, with the penalty that validates best."""
    means, labels = {split: np.mean(bags, 1) for split, bags in slides.items()}, np.arange(SLIDE_COUNT) % 2
    models = [make_pipeline(StandardScaler(), RidgeClassifier(alpha)) for alpha in np.logspace(0, 5, 11)]
    models = [model.fit(means["train"], labels) for model in models]
    return max(models, key=lambda model: roc_auc_score(labels, model.decision_function(means["val"])))


def main(arguments: list[str]) -> None:
    cache_dir, *encoder_names = arguments
    rows, labels = [], np.arange(TEST_SLIDE_COUNT) % 2
    for encoder_name in encoder_names or INPUT_SIZES:
        patches = {split: embed_patches(encoder_name, split, Path(cache_dir)) for split in ARCHIVES}
        slides = {split: list(assemble_slides(*patches[split], SLIDE_COUNT, PATCH_COUNT)) for split in ("train", "val")}
        network, baseline = train_attention(slides).requires_grad_(False), train_mean_pooling(slides)
        for patch_count in TEST_PATCH_COUNTS:
            margins, means = [], []
            for bag in assemble_slides(*patches["test"], TEST_SLIDE_COUNT, patch_count):
                margins.append(network(torch.from_numpy(bag).T[None]).diff().item())
                means.append(bag.mean(0))
            row = {"encoder": encoder_name, "patches": patch_count}
            for name, scores in {"attention": np.array(margins), "mean": baseline.decision_function(means)}.items():
                row[f"{name}, AUC"] = roc_auc_score(labels, scores)
                row[f"{name}, balanced accuracy"] = balanced_accuracy_score(labels, scores > 0)
            rows.append(row)
    print_table(rows)
