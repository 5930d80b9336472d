"""NMI variation across labs, SSIM and time of our normalizers and the peers; also trains the learned ones."""

import argparse
import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image
from skimage.exposure import match_histograms

from benchmarks import _stain_peers
from benchmarks._harness import get_data_directory, print_table
from monai_ext.bundle import load_weights, open_workflow, parse_settings, train_bundle
from monai_ext.bundle.location import read_json
from monai_ext.data import read_picture, write_csv
from monai_ext.inferers import StainInferer, make_normalizer
from monai_ext.inferers.stain.files import METHODS
from monai_ext.metrics.stain.comparison import score_normalizers, summarize_labs, summarize_methods
from monai_ext.metrics.stain.regions import find_background
from monai_ext.networks import DCGMM, StainVAE
from monai_ext.ops.stain.pixels import find_tissue_pixels
from monai_ext.transforms import DCGMMNormalize
from monai_ext.utils.builtin_bundles import get_builtin_weights

BUNDLES = ("he_stain_dcgmm", "he_stain_gan", "he_stain_vae")
TEMPLATE = "camelyon-centres/centre_4_patient_097_node_3.jpeg"  # the shipped weights' default reference
REFERENCE = "camelyon-centres/Uni_1.png"
Source = tuple[str, np.ndarray]  # a lab, and an (H, W, 3) image


def write_pcam(pathology: Path, directory: Path) -> Path:
    """Write the PatchCamelyon split as a data list. Its 1 µm pixels are upsampled up to 3x, as in scans."""
    rng, rows = np.random.default_rng(0), []
    for archive, split, count in (("train.tar", "train", None), ("valid.tar", "val", 100)):
        with tarfile.open(pathology / "pcam" / archive) as tar:
            for member in sorted(filter(tarfile.TarInfo.isfile, tar), key=lambda entry: Path(entry.name).name)[:count]:
                name, side = f"{split}_{len(rows)}", round(96 * 3 ** rng.random())
                patch = Image.open(io.BytesIO(tar.extractfile(member).read())).resize(
                    (side, side), Image.Resampling.BICUBIC
                )
                patch.save(directory / f"{name}.bmp")
                rows.append({"image": f"{name}.bmp", "patient": name, "split": split})
    write_csv(directory / "cases.csv", rows)
    return directory / "cases.csv"


def read_lab_sources(pathology: Path) -> Iterator[Source]:
    """Yield regions from four Camelyon17 centers and ten TCGA sites."""
    for path in sorted(pathology.glob("camelyon-centres/centre_*")) + sorted(pathology.glob("monuseg-tcga-nc/*.jpg")):
        yield path.name[:8].rstrip("-"), _stain_peers.read_rgb(path)


def read_other_sources(pathology: Path) -> Iterator[Source]:
    """Yield other tissues and magnifications, which were not used for tuning."""
    yield "bcss", _stain_peers.read_rgb(pathology / "bcss-region-bgr/images/1015.jpg")[..., ::-1]
    for path in sorted(pathology.glob("slides/*.svs")):
        with openslide.OpenSlide(path) as slide:
            yield path.stem, np.array(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))
    for path in sorted(pathology.glob("camelyon-masks-bgr/images/*.jpg"))[:4]:
        yield f"camelyon {path.stem[:3]}", _stain_peers.read_rgb(path)[..., ::-1]


def write_tiles(sources: Iterator[Source], directory: Path, side: int = 488, max_tile_count: int = 16) -> list[dict]:
    """Write evenly spaced tiles with over 25% tissue from each source, and list them in cases.csv."""
    (directory / "tiles").mkdir(parents=True)
    rows = []
    for lab, image in sources:
        corners = np.ndindex(image.shape[0] // side, image.shape[1] // side)
        tiles = [image[side * row :, side * column :][:side, :side].copy() for row, column in corners]
        tiles = [
            tile for tile in tiles if find_tissue_pixels(torch.from_numpy(tile).permute(2, 0, 1)).float().mean() > 0.25
        ]
        for index in np.linspace(0, len(tiles) - 1, min(max_tile_count, len(tiles))).round().astype(int):
            rows.append({"image": f"tiles/{len(rows):03}.png", "patient": lab, "lab": lab})
            Image.fromarray(tiles[index]).save(directory / rows[-1]["image"], compress_level=1)
    write_csv(directory / "cases.csv", rows)
    return rows


def create_methods(reference: Path) -> dict[str, Callable]:
    """Create the normalizers by name, with baselines that ablate training and tissue classes."""
    pixels = read_picture(reference)[:3]
    torch.manual_seed(0)
    return {
        "none": np.asarray,
        **{f"monai_ext {name}": make_normalizer(name, reference) for name in METHODS},
        "monai_ext dcgmm, detail=0": DCGMMNormalize(reference, DCGMM(), get_builtin_weights("he_stain_dcgmm")),
        "monai_ext dcgmm, detail=0, untrained": StainInferer(reference).normalizer(DCGMM()),
        "monai_ext vae, untrained": StainInferer(reference).normalizer(StainVAE()),
        "scikit-image histograms": lambda image: match_histograms(image, pixels, channel_axis=0),
    }


def load_run(run: Path, reference: Path, device: str) -> Callable:
    """Return a function that normalizes an array on `device` with the network of a training `run`."""
    network = open_workflow(run, "inference").parser.get_parsed_content("network_def")
    load_weights(network, run)
    normalizer = StainInferer(reference).normalizer(network)
    return lambda image: normalizer(torch.from_numpy(image).to(device)).cpu().numpy()


def run_peers(reference: Path, tiles: Path) -> Iterator[tuple[str, Callable]]:
    """Yield, for each peer, a function that returns its result for the next tile in the directory `tiles`."""
    for library, methods in _stain_peers.METHODS.items():
        for method in [method for method in methods if (library, method) != ("torch-staintools", "vahadane")]:
            with tempfile.TemporaryDirectory() as output:
                job = [_stain_peers.__file__, "files", reference, library, method, tiles, output]
                if subprocess.run([os.environ["MONAI_EXT_PEERS"], *job], capture_output=True).returncode:
                    print(f"{library} {method} raises an error on a tile.")
                    continue
                results = iter(list(map(read_picture, sorted(Path(output).iterdir()))))
                yield f"{library} {method}", lambda _, results=results: next(results)


def compare_methods(
    directory: Path, cases: list[dict], methods: dict[str, Callable], peers: dict[str, Callable]
) -> None:
    """Print one row per method, for all tiles and for those of TCGA, whose labs are in no training data."""
    rows = [
        {"lab": case["lab"]} | row
        for case in cases
        for row in score_normalizers(read_picture(directory / case["image"]), methods | peers)
    ]
    rows = [row | {"cpu_ms": np.nan} if row["method"] in peers else row for row in rows]  # peers ran in another process
    subsets = {"All": rows, "TCGA": [row for row in rows if row["lab"].startswith("TCGA")]}
    for title, subset in subsets.items():
        if subset and (title == "All" or len(subset) < len(rows)):
            print(
                f"\n{title}: {len(subset) // len(methods | peers)} tiles, {len({row['lab'] for row in subset})} labs\n"
            )
            lab_means = {row["method"]: row["mean"] for row in summarize_labs(subset) if row["statistic"] == "sd"}
            print_table(
                [row | {"nuclei_sd_within_labs": lab_means[row["method"]]} for row in summarize_methods(subset)]
            )


def check_backgrounds(pathology: Path, reference: Path) -> None:
    """Print how much each of our methods changes the background of tiles with ink, fat and slivers of tissue."""
    images = [read_picture(path)[:3] for path in sorted(pathology.glob("awkward-tiles/*"))]
    masks, rows = list(map(find_background, images)), []
    for method in METHODS:
        normalizer = make_normalizer(method, reference)
        changes = [
            np.abs(normalizer(image).astype(int) - image)[:, mask] for image, mask in zip(images, masks, strict=True)
        ]
        levels = np.hstack(changes)
        rows.append({"method": method, "mean change": levels.mean(), "changed by over 2": (levels.max(0) > 2).mean()})
    print(f"\nBackground of {len(images)} tiles: {sum(mask.sum() for mask in masks)} pixels, in 8-bit levels\n")
    print_table(rows)


def train_paper_preset(bundle: str, pathology: Path, directory: Path, settings: dict) -> Path:
    """Train the ``paper`` preset on the Camelyon17 regions, which are large enough for its patches. Return the run."""
    rows = [
        {"image": path, "patient": path.stem, "split": "train" if path.name.startswith("centre") else "val"}
        for path in sorted(pathology.glob("camelyon-centres/*"))
    ]
    write_csv(directory / "training.csv", rows)
    run = directory / f"{bundle}_paper"
    train_bundle(bundle, directory / "training.csv", run, "paper", {"reference": pathology / REFERENCE} | settings)
    training = read_json(run / "training.json")
    print(f"{training['steps']} steps in {training['seconds']} s with {settings}\n")
    print_table(
        [
            {key: row.get(key, "") for key in ("step", "loss", "val_nuclei_sd", "val_ssim")}
            for row in training["history"]
        ]
    )
    return run


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks stain_accuracy", description=__doc__)
    parser.add_argument("--other", action="store_true", help="score other tissue instead of the 14 labs")
    parser.add_argument("--runs", nargs="+", type=Path, default=[], help="also score these training runs")
    parser.add_argument("--tiles", type=Path, metavar="OUT", help="only write the tiles and their list")
    parser.add_argument("--train", type=Path, metavar="OUT", help="only train the shipped weights, into OUT/BUNDLE")
    parser.add_argument("--paper", choices=("dcgmm", "gan"), help="only train this paper preset, and score it on TCGA")
    parser.add_argument("--set", action="append", default=[], metavar="ID=VALUE", help="a setting for --paper")
    parser.add_argument("--device", default="cpu", help="the device of --paper and --runs")
    options = parser.parse_args(arguments)
    pathology = get_data_directory() / "pathology"
    if options.train:
        (options.train / "data").mkdir(parents=True)
        cases = write_pcam(pathology, options.train / "data")
        for bundle in BUNDLES:
            train_bundle(bundle, cases, options.train / bundle, settings={"reference": pathology / TEMPLATE})
        return
    sources = read_other_sources(pathology) if options.other else read_lab_sources(pathology)
    if options.tiles:
        write_tiles(sources, options.tiles)
        return
    with tempfile.TemporaryDirectory() as temporary_dir:
        directory, reference = Path(temporary_dir), pathology / REFERENCE
        if options.paper:
            settings = {"device": options.device} | parse_settings(options.set)
            run = train_paper_preset(f"he_stain_{options.paper}", pathology, directory, settings)
            cases = write_tiles((source for source in sources if source[0].startswith("TCGA")), directory)
            methods = {"none": np.asarray, "default": make_normalizer(options.paper, reference)}
            compare_methods(directory, cases, methods | {"paper": load_run(run, reference, options.device)}, {})
            return
        cases, peers = write_tiles(sources, directory), {}
        if os.environ.get("MONAI_EXT_PEERS"):
            peers = dict(run_peers(reference, directory / "tiles"))
        else:
            print("Skipping the peers: set MONAI_EXT_PEERS to the Python interpreter of their environment.")
        runs = {str(run): load_run(run, reference, options.device) for run in options.runs}
        compare_methods(directory, cases, create_methods(reference) | runs, peers)
        check_backgrounds(pathology, reference)
