"""Record what a released commit stores and documents: ``python -m tools.make_released_fixtures COMMIT``.

The commit is exported, and its own code writes ``tests/released/format_N``, where N is its format version. Run this
once for each format version: an existing directory is never overwritten. It takes a few minutes on one core.
"""

import argparse
import csv
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import tifffile
import torch
from monai.bundle import ConfigParser
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import monai_ext
from monai_ext import phantoms
from monai_ext.bundle import (
    evaluate_bundle,
    infer_bundle,
    list_bundles,
    list_presets,
    open_workflow,
    publish_bundle,
    read_metadata,
    train_bundle,
)
from monai_ext.data import write_csv
from monai_ext.inferers import make_normalizer, normalize_files
from tools.list_documented_interface import list_interface

ROOT = Path(__file__).parents[1]
EXPORTED_PATHS = ("monai_ext", "bundles", "docs", "tutorials", "README.md")
MAX_ARCHIVE_BYTES = 1_000_000
STEPS_PER_EPOCH = 2  # a resumed run cannot change it, and the tests train one more epoch
WEIGHT_MANTISSA_BITS = 4
PROBABILITY_STEP = 2**-10
STAIN_METHODS = ("macenko", "reinhard", "vahadane", "khan", "bejnordi", "dcgmm", "gan", "vae")
PUBLISHED_BUNDLE = "lesion_2d_segmentation"


class Recipe(NamedTuple):
    """How to train one bundle. `settings` shrink the network, and `min_scores` reject a trivial result."""

    dataset: str
    step_count: int
    min_scores: dict[str, float]
    settings: dict[str, Any]
    has_probabilities: bool = True


UNET = {
    "network_def#channels": [8, 8, 12, 12],
    "network_def#dense_layers": [1, 1, 1, 1],
    "network_def#growth_rate": 4,
    "network_def#dilations": [2, 4],
    "batch_size": 4,
    "learning_rate": 0.01,
}
NEEDLE = {"phantom_backgrounds": 1, "warped_backgrounds": 0, "simulated_copies": 2}
TEETH = {"spacing": 1.4, "queries": 400, "pose_views": 4, "backbone#channels": [16] * 5, "backbone#out_channels": 24}
RECIPES = {
    "he_stain_dcgmm": Recipe("stain", 100, {"ssim": 0.8}, {"patch_size": 48}, has_probabilities=False),
    "he_stain_gan": Recipe("stain", 100, {"ssim": 0.8}, {"patch_size": 48}, has_probabilities=False),
    "he_stain_vae": Recipe("stain", 100, {"ssim": 0.8}, {"patch_size": 48}, has_probabilities=False),
    "lesion_2d_segmentation": Recipe("lesions", 300, {"dice": 0.7}, UNET),
    "lymph_node_metastasis_wsi": Recipe(
        "slides",
        200,
        {"dice": 0.7, "froc": 0.9},
        {
            "network_def": {"_target_": "monai_ext.networks.OrientedPatchNet", "channels": [16, 16, 16, 32]},
            "pretrained": False,
            "learning_rate": 0.005,
            "batch_size": 16,
            "crop_size": 64,
            "patches_per_class": 100,
            "validation_patches": 10,
        },
    ),
    "msi_tumor_classification": Recipe("spectra", 200, {"balanced_accuracy": 0.7}, {}),
    "needle_us_fcn": Recipe(
        "needles",
        400,
        {"found": 1, "f1": 0.6},
        NEEDLE | {"network_def#channels": [12, 16, 16], "network_def#decoder": [16, 12]},
    ),
    "needle_us_triplanar": Recipe(
        "needles",
        400,
        {"found": 1, "f1": 0.6},
        NEEDLE | {"network_def#filters": [8, 8, 8, 8], "network_def#dense": [16, 16]},
    ),
    "salient_object_segmentation": Recipe("scenes", 1200, {"f1": 0.4}, UNET | {"backbone": None, "image_size": 64}),
    "teeth_instance_segmentation": Recipe(
        "teeth",
        400,
        {"tooth_iou": 0.7},
        TEETH | {"network_def#proposer": {"grid_step": 2.5, "channels": 16, "hidden": 32}},
        has_probabilities=False,
    ),
    "teeth_semantic_segmentation": Recipe("teeth", 400, {"tooth_iou": 0.7}, TEETH),
    "volume_vnet_segmentation": Recipe(
        "volumes",
        300,
        {"dice": 0.7},
        {
            "class_names": ["organ", "lesion"],
            "network_def#channels": [8, 8, 8, 8, 8, 8],
            "network_def#growth_rate": 4,
            "batch_size": 2,
            "learning_rate": 0.01,
        },
    ),
}


def select_cases(data_list: Path, **patterns: str) -> None:
    """Assign each case to the first split whose pattern is found in its image path, and delete the other cases."""
    selected = []
    for row in csv.DictReader(data_list.read_text().splitlines()):
        if splits := [split for split, pattern in patterns.items() if re.search(pattern, row["image"])]:
            selected.append(row | {"split": splits[0]})
        else:
            for file in data_list.parent.rglob(f"{Path(row['image']).stem}.*"):
                file.unlink()
    write_csv(data_list, selected)


def write_datasets(data_directory: Path) -> None:
    """Write the phantoms. They are archived, so that a change to a phantom generator cannot change a test's input."""
    stain = phantoms.write_stain_phantoms(data_directory / "stain", patients=4)
    select_cases(stain, train="00", val="01", test="02|03")
    lesions = phantoms.write_lesion_phantoms(data_directory / "lesions", patients=5)
    select_cases(lesions, train="0[012]_[23]", val="03_3", test="04_[03]")
    slides = phantoms.write_slide_phantoms(data_directory / "slides", patients=8)
    select_cases(slides, train="000_node_0", val="005_node_0", test="004")
    scenes = phantoms.write_scene_phantoms(data_directory / "scenes", patients=20)
    select_cases(scenes, test="1[89]", val="1[67]", train="")
    teeth = phantoms.write_teeth_phantoms(data_directory / "teeth", patients=5)
    select_cases(teeth, train="0[012]", val="04", test="03")
    phantoms.write_maldi_phantoms(data_directory / "spectra", patients=5, size=(4, 5), bins=1500)
    phantoms.write_needle_phantoms(data_directory / "needles", patients=5, size_mm=(20.0, 16.0, 18.0))
    phantoms.write_volume_phantoms(data_directory / "volumes", patients=5)


def compact_predictions(directory: Path) -> None:
    """Make paths relative, delete figures, and round large probability maps so that they compress."""
    local_prefix = f"{Path.cwd()}{os.sep}"
    for path in directory.glob("*.csv"):
        path.write_text(path.read_text().replace(local_prefix, ""))
    for path in directory.glob("*.tif"):
        with tifffile.TiffFile(path) as file:
            pixels, description = file.asarray(), file.pages.first.description
        if local_prefix in description:
            tifffile.imwrite(path, pixels, description=description.replace(local_prefix, ""), metadata=None)
    for path in directory.glob("*_plane.png"):
        path.unlink()
    for path in directory.glob("*_prob.*"):
        if path.stat().st_size < 20_000:
            continue
        if path.suffix == ".tif":
            tifffile.imwrite(path, round_probabilities(tifffile.imread(path)), photometric="minisblack")
        elif path.suffix == ".npy":
            np.save(path, round_probabilities(np.load(path)))
        else:
            image = nibabel.Nifti1Image.from_filename(path)
            nibabel.Nifti1Image(round_probabilities(np.asarray(image.dataobj)), image.affine).to_filename(path)


def round_probabilities(values: np.ndarray) -> np.ndarray:
    """`values` rounded to multiples of `PROBABILITY_STEP`."""
    return np.round(values / PROBABILITY_STEP) * PROBABILITY_STEP


def list_test_images(data_list: Path) -> list[Path]:
    """The images that `data_list` marks ``test``."""
    rows = csv.DictReader(data_list.read_text().splitlines())
    return [data_list.parent / row["image"] for row in rows if row["split"] == "test"]


def round_mantissa(tensor: torch.Tensor, bit_count: int) -> None:
    """Round a float32 `tensor` in place to `bit_count` mantissa bits."""
    dropped_bits = 23 - bit_count
    tensor.detach().view(torch.int32).add_(1 << (dropped_bits - 1)).bitwise_and_(-1 << dropped_bits)


@contextmanager
def round_after_step(step_count: int) -> Iterator[None]:
    """Round the weights and optimizer state after step `step_count`, before the release validates and saves them.

    The teeth networks have a pose network of fixed size, whose checkpoint would not compress to `MAX_ARCHIVE_BYTES`.
    """

    def round_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # A subclass that calls super().step() runs the hook twice, so read the count from the state.
        if max(int(state["step"]) for state in optimizer.state.values()) == step_count:
            for parameter, state in optimizer.state.items():
                round_mantissa(parameter, WEIGHT_MANTISSA_BITS)
                for name in state.keys() - {"step"}:
                    round_mantissa(state[name], 0)

    with register_optimizer_step_post_hook(round_state):
        yield


def record_run(name: str, recipe: Recipe) -> dict[str, Any]:
    """Write ``runs/NAME`` and its predictions in ``expected/NAME``, and return its manifest entry."""
    data_list, run = Path("data", recipe.dataset, "cases.csv"), Path("runs", name)
    epochs = recipe.step_count // STEPS_PER_EPOCH
    settings = recipe.settings | {"device": "cpu", "steps_per_epoch": STEPS_PER_EPOCH}
    with round_after_step(recipe.step_count):
        train_bundle(name, data_list, run, settings=settings | {"epochs": epochs, "val_interval": epochs})
    shutil.rmtree(run / "logs")  # the file name holds the host name
    (run / "validation" / "report.html").unlink()  # its figures are larger than the checkpoint

    # Inference in bfloat16 depends on the CPU.
    has_mixed_precision = "mixed_precision" in open_workflow(run, "inference").parser
    float32_settings = {"device": "cpu"} | ({"mixed_precision": False} if has_mixed_precision else {})
    inference_settings = float32_settings | ({"probabilities": True} if recipe.has_probabilities else {})
    inputs = list_test_images(data_list)
    infer_bundle(run, inputs, Path("expected", name), inference_settings)
    output_files = sorted(path.name for path in Path("expected", name).iterdir())
    compact_predictions(Path("expected", name))
    scores = evaluate_bundle(run, data_list, Path("evaluations", name), float32_settings)["scores"]
    print(name, scores, flush=True)
    for score, minimum in recipe.min_scores.items():
        if not scores[score] >= minimum:
            raise SystemExit(f"{name}: expected {score} >= {minimum}, got {scores[score]}; increase step_count")
    return {
        "data_list": data_list.as_posix(),
        "inputs": [path.as_posix() for path in inputs],
        "output_files": output_files,
        "epochs": epochs,
        "train_settings": settings,
        "inference_settings": inference_settings,
        "evaluate_settings": float32_settings,
        "scores": scores,
    }


def record_stain_references() -> dict[str, Any]:
    """Fit and save a reference with each method, and normalize one tile to it."""
    source, reference = Path("data/stain/source.png"), Path("data/stain/images/phantom02.png")
    Image.fromarray(np.moveaxis(phantoms.histology_phantom(96, seed=7, lab=1).image, 0, -1)).save(source)
    Path("references").mkdir()
    for method in STAIN_METHODS:
        statistics = Path("references", f"{method}.json")
        make_normalizer(method, reference).reference.save(statistics)
        normalize_files(make_normalizer(method, statistics), [source], Path("expected", method))
    return {"source": source.as_posix(), "methods": STAIN_METHODS}


def record_published_bundle() -> dict[str, Any]:
    """Publish one run as a zip. Its expected predictions are the run's."""
    Path("published").mkdir()
    archive = Path("published", "phantom_lesions_v0.1.0.zip")
    published = publish_bundle(Path("runs", PUBLISHED_BUNDLE), archive)
    return {"archive": archive.as_posix(), "name": published.name, "run": PUBLISHED_BUNDLE}


def record_configs() -> dict[str, list[str]]:
    """Copy the built-in configs, and record the state dictionary's layout for each preset at its full size."""
    presets = {}
    for name, root in list_bundles().items():
        target = Path("bundles", name)
        shutil.copytree(root / "configs", target / "configs")
        overlays = {"default": []} | {preset: [path] for preset, path in list_presets(name).items()}
        layouts = {}
        for preset, files in overlays.items():
            parser = ConfigParser(ConfigParser.load_config_files([root / "configs" / "train.json", *files]))
            weights = parser.get_parsed_content("network_def").state_dict()
            layouts[preset] = {key: list(tensor.shape) for key, tensor in weights.items()}
        (target / "weight_shapes.json").write_text(json.dumps(layouts))
        presets[name] = list(overlays)
    return presets


def write_archive(path: Path, directories: list[Path]) -> None:
    """Archive the files under `directories` without owners or times. Reject local paths and oversized archives."""
    local_strings = [str(Path.cwd()), str(ROOT), str(Path(monai_ext.__file__).parent), socket.gethostname()]
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for file in sorted(file for directory in directories for file in directory.rglob("*") if file.is_file()):
            content = file.read_bytes()
            if matches := [text for text in local_strings if len(text) > 5 and text.encode() in content]:
                raise SystemExit(f"{file}: contains the local path or host name {matches[0]}")
            entry = tarfile.TarInfo(file.as_posix())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    if path.stat().st_size > MAX_ARCHIVE_BYTES:
        raise SystemExit(f"{path.name}: expected at most {MAX_ARCHIVE_BYTES} bytes, got {path.stat().st_size}")


def write_fixtures(commit: str, export_directory: Path, output_directory: Path) -> None:
    """Write all fixtures with the `monai_ext` in `export_directory`."""
    if not Path(monai_ext.__file__).is_relative_to(export_directory):
        raise SystemExit(f"expected monai_ext from {export_directory}, got {monai_ext.__file__}; set PYTHONPATH")
    if missing := list_bundles().keys() - RECIPES.keys():
        raise SystemExit(f"RECIPES has no entry for {sorted(missing)}")
    target = output_directory / f"format_{read_metadata(PUBLISHED_BUNDLE)['monai_ext']['format_version']}"
    if target.exists():
        raise SystemExit(f"{target}: already exists, and released fixtures must not change")
    with tempfile.TemporaryDirectory() as work_directory, chdir(work_directory):
        write_datasets(Path("data"))
        manifest = {
            "commit": commit,
            "packages": {package: version(package) for package in ("monai", "numpy", "torch")},
            "runs": {name: record_run(name, RECIPES[name]) for name in list_bundles()},
            "stain_references": record_stain_references(),
            "published": record_published_bundle(),
            "presets": record_configs(),
        }
        (staging := Path("fixtures")).mkdir()
        for parent in ("data", "runs"):
            for directory in Path(parent).iterdir():
                write_archive(staging / f"{parent}_{directory.name}.tar.xz", [directory])
        for name in ("bundles", "expected", "published", "references"):
            write_archive(staging / f"{name}.tar.xz", [Path(name)])
        (staging / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
        (staging / "interface.json").write_text(list_interface(export_directory))
        shutil.copytree(staging, target)
    print(f"Wrote {target}")


def main() -> None:
    """Export the commit, and restart this tool with the export first on the import path."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the released commit")
    parser.add_argument("--output-directory", type=Path, default=ROOT / "tests" / "released")
    parser.add_argument("--export-directory", type=Path, help="an existing export of the commit, first on PYTHONPATH")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory.absolute()
    if arguments.export_directory:
        write_fixtures(arguments.commit, arguments.export_directory.absolute(), output_directory)
        return
    content = subprocess.check_output(["git", "archive", arguments.commit, *EXPORTED_PATHS], cwd=ROOT)
    with tempfile.TemporaryDirectory() as export_directory, tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(export_directory, filter="data")
        command = [sys.executable, "-m", __spec__.name, arguments.commit, "--export-directory", export_directory]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([export_directory, str(ROOT)])}
        command += ["--output-directory", str(output_directory)]
        sys.exit(subprocess.call(command, cwd=export_directory, env=environment))


if __name__ == "__main__":
    main()
