"""The metastasis detector's lesion diameters, its tissue check, and its patch AUC after each stain normalizer."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks._harness import get_data_directory, print_table
from benchmarks._metastasis_data import BUNDLE, paste_tumor_discs, read_tumor_tiles, unpack_pcam, write_slide
from monai_ext.bundle import find_bundle, infer_bundle, load_weights, open_workflow
from monai_ext.data import ScaledSlide, open_slide
from monai_ext.data.readers.slides.tissue import compute_tissue_grid
from monai_ext.inferers import make_normalizer
from monai_ext.inferers.stain.files import METHODS
from monai_ext.metrics import binary_auc, slide_class
from monai_ext.visualize.calibration import compute_calibration_curve

DIAMETERS_UM = (100, 150, 260)


def measure_diameters(bundle: str, directory: Path, count: int) -> None:
    """Paste discs from the odd tiles into negative nodes. The even tiles informed the design."""
    expected, tiles = {}, read_tumor_tiles()[1::2]
    for diameter in DIAMETERS_UM:
        for index, pixels in zip(range(count), paste_tumor_discs(diameter, tiles), strict=False):
            padded = np.pad(pixels, [(0, 0), (128, 128), (128, 128)], constant_values=240)
            expected[write_slide(directory / f"disc_{diameter}_{index}.tif", padded).stem] = diameter
    infer_bundle(bundle, [directory], directory / "out", {"viewer_files": False})
    with (directory / "out/slides.csv").open(newline="") as file:
        slides = list(csv.DictReader(file))
    rows = []
    for diameters in (*zip(DIAMETERS_UM), DIAMETERS_UM):
        selected = [row for row in slides if expected[row["name"]] in diameters]
        errors = np.array([1000 * float(row["largest_mm"] or 0) - expected[row["name"]] for row in selected])
        rows.append(
            {
                "diameter, µm": ", ".join(map(str, diameters)),
                "discs": len(selected),
                "median error": float(np.median(errors)),
                "median absolute error": float(np.median(np.abs(errors))),
                "correct class": sum(row["class"] == slide_class(expected[row["name"]] / 1000) for row in selected),
                "not reported": sum(row["class"] in ("", "negative") for row in selected),
            }
        )
    print_table(rows)


def measure_novelty(bundle: str, directory: Path) -> None:
    """Print the novel fraction of lymph nodes and of other organs, as scanned and after each normalizer."""
    get_component = open_workflow(bundle, "inference", {"bundle_root": find_bundle(bundle)}).parser.get_parsed_content
    load_weights(get_component("network_def"), bundle)
    network, calibration, root = get_component("classifier"), get_component("calibration"), get_data_directory()

    def read_slide(name: str) -> np.ndarray:
        with open_slide(root / "pathology/slides" / name) as slide:
            return (scaled := ScaledSlide(slide, 0.97, 0.5)).read((0, 0), scaled.shape)

    def read_tiles(pattern: str) -> list[np.ndarray]:
        paths = sorted((root / "pathology").glob(pattern))
        return [np.moveaxis(np.asarray(Image.open(path).convert("RGB").reduce(4)), -1, 0) for path in paths]

    groups = {
        "nodes of four Camelyon17 centers": read_tiles("camelyon-centres/centre_*"),
        "nodes with metastases": [np.moveaxis(tile, -1, 0) for tile, _ in read_tumor_tiles()[1::8]],
        "skin": [read_slide("cmu-1-small-region.svs")],
        "head and neck, frozen": [read_slide("tcga-cr-7395-01a-01-ts1.svs")],
        "primary tumors of other organs": read_tiles("monuseg-tcga-nc/*"),
    }
    rows, limit = [], get_component("max_novelty")
    for name, images in groups.items():
        fractions = []
        for method in [None, *METHODS] if name.startswith(("nodes of", "skin")) else [None]:
            for image in map(np.ascontiguousarray, images):
                path = write_slide(directory / "slide.tif", make_normalizer(method)(image) if method else image)
                with open_slide(path) as slide:
                    scaled = ScaledSlide(slide, 0.97)
                    shape = tuple(side // network.stride for side in scaled.shape)
                    tissue = compute_tissue_grid(slide, scaled.scale * network.stride, shape)
                    fractions.append(calibration.measure_novelty(scaled, tissue, network))
        rejected_count = sum(fraction > limit for fraction in fractions)
        extremes = {"lowest novelty": min(fractions), "highest novelty": max(fractions)}
        rows.append({"tissue": name, "images": len(fractions), "rejected": rejected_count, **extremes})
    print_table(rows)


@torch.no_grad()
def measure_normalized_auc(bundle: str, directory: Path, orientations: bool) -> None:
    """Print the AUC and the expected calibration error on the 600 validation patches of ``pathology/pcam``."""
    settings = {"bundle_root": find_bundle(bundle), "orientations": orientations}
    get_component = open_workflow(bundle, "inference", settings).parser.get_parsed_content
    load_weights(network := get_component("network_def"), bundle)
    paths = sorted(unpack_pcam(directory, "valid").glob("*/*.jpg"))
    labels = np.array([int(path.parent.name) for path in paths])
    patches, rows = torch.stack([get_component("load_patch")({"image": path})["image"] for path in paths]), []
    for method in (None, *METHODS):
        scores = get_component("inferer")(make_normalizer(method)(patches) if method else patches, network)[
            :, 1
        ].numpy()
        error = compute_calibration_curve(scores, labels).expected_error
        rows.append({"normalizer": method or "none", "AUC": binary_auc(labels, scores), "calibration error": error})
    print_table(rows)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks metastasis_robustness", description=__doc__)
    parser.add_argument("task", choices=["diameters", "tissue", "normalizers"])
    parser.add_argument("--bundle", default=BUNDLE, help="a run to use instead of the shipped weights")
    parser.add_argument("--count", type=int, default=6, help="discs per diameter")
    parser.add_argument("--orientations", action="store_true", help="average over eight orientations, as infer does")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.task == "diameters":
            measure_diameters(options.bundle, Path(temporary_directory), options.count)
        elif options.task == "tissue":
            measure_novelty(options.bundle, Path(temporary_directory))
        else:
            measure_normalized_auc(options.bundle, Path(temporary_directory), options.orientations)
