"""Measure the spectrum models on held-out phantom patients, on real spectra, and over Table 2.3's receptive fields."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks._harness import get_data_directory, print_table
from monai_ext.bundle import cross_validate, evaluate_bundle, parse_settings, train_bundle
from monai_ext.data import read_table, write_csv
from monai_ext.networks import IsotopeNet, dilations_for_field
from monai_ext.phantoms import planted_markers, write_maldi_phantoms

BUNDLE = "msi_tumor_classification"
MODELS = ("default", "pca_lda", "bilstm", "isotopenet", "dilationnet1", "dilationnet2")
SETS = ("breast_seldi", "imac_seldi", "tma_tumor_stroma")
FIELDS = (200, 273, 447, 765, 1039, 2275, 6115)
SCORES = {"balanced_accuracy": "Balanced accuracy", "f1": "F1", "auc": "AUC"}
HELD_OUT_PATIENTS = 40


def main(arguments: list[str]) -> None:
    """Print the table."""
    parser = argparse.ArgumentParser("spectra_accuracy", description=__doc__)
    studies = {
        "phantom": _evaluate_on_phantoms,
        "real": _cross_validate_real_data,
        "shuffled": _cross_validate_shuffled_labels,
        "sweep": _sweep_receptive_fields,
        "crf": _evaluate_crf,
    }
    parser.add_argument("study", choices=studies)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:2])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument(
        "--diseases", type=int, default=3, help="number of phantom diseases, each with different peptides"
    )
    parser.add_argument("--repeats", type=int, default=1, help="number of cross-validation repeats or shuffles")
    parser.add_argument("--steps", type=int, help="with --batch-size, the training steps of the thesis's networks")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--fields", type=int, nargs="+", default=FIELDS)
    parser.add_argument(
        "--set", action="append", default=[], metavar="ID=VALUE", help="a setting for every training run"
    )
    options = parser.parse_args(arguments)
    logging.getLogger("monai_ext").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(studies[options.study](Path(scratch), options))


def _build_settings(model: str, options: argparse.Namespace) -> dict:
    short = {"epochs": 1, "steps_per_epoch": options.steps, "batch_size": options.batch_size}
    return (short if options.steps and model not in MODELS[:2] else {}) | parse_settings(options.set)


def _write_phantoms(directory: Path, disease: int) -> tuple[Path, Path]:
    """Write phantoms, and return the training data list and the directory of held-out patients."""
    held_out = write_maldi_phantoms(
        directory / "held_out", HELD_OUT_PATIENTS, seed=1, size=(7, 8), disease=disease
    ).parent
    return write_maldi_phantoms(directory / "data", disease=disease), held_out


def _evaluate_on_phantoms(directory: Path, options: argparse.Namespace) -> list[dict]:
    rows = []
    for disease in range(2, 2 + options.diseases):  # the defaults were chosen on 0 and 1
        data, held_out = _write_phantoms(directory, disease)
        for model in options.models:
            run, start = directory / f"{model}_{disease}", time.process_time()
            train_bundle(BUNDLE, data, run, model, _build_settings(model, options))
            seconds, results = time.process_time() - start, evaluate_bundle(run, held_out, run / "held_out")
            planted = np.array(list(planted_markers(disease)))
            is_planted = [np.abs(planted - row["mz"]).min() < 0.3 for row in results["markers"]]
            row = {"Disease": disease, "Model": model, **{name: results["scores"][key] for key, name in SCORES.items()}}
            ranks = " ".join(str(rank) for rank, is_match in enumerate(is_planted, 1) if is_match)
            rows.append(row | {"Ranks of the 6 markers": ranks, "Training, CPU s": round(seconds)})
    return rows


def _evaluate_crf(directory: Path, options: argparse.Namespace) -> list[dict]:
    train_bundle(BUNDLE, write_maldi_phantoms(directory / "data", disease=2), directory / "run")
    rows = []
    for size in ((7, 8), (20, 24)):
        held_out = write_maldi_phantoms(directory / "held_out", 12, seed=1, size=size, disease=2).parent
        rows.append({"Section": size})
        for title, use_crf in (("Without", False), ("With the CRF", True)):
            results = evaluate_bundle(
                directory / "run", held_out, directory / f"{size[0]}_{use_crf}", {"use_crf": use_crf}
            )
            rows[-1][title] = results["scores"]["balanced_accuracy"]
    return rows


def _sweep_receptive_fields(directory: Path, options: argparse.Namespace) -> list[dict]:
    data, held_out = _write_phantoms(directory, 0)
    rows = []
    for field in options.fields:
        dilations, run = dilations_for_field(field, strided_conv=1), directory / f"field_{field}"
        train_bundle(
            BUNDLE, data, run, "dilationnet1", {"network_def#dilations": dilations} | _build_settings("", options)
        )
        scores = evaluate_bundle(run, held_out, run / "held_out")["scores"]
        network = IsotopeNet(field, dilations=dilations, strided_conv=1)
        row = {"Receptive field": network.receptive_field, "Dilations": dilations}
        rows.append(row | {name: scores[key] for key, name in SCORES.items()})
    return rows


def _cross_validate_real_data(directory: Path, options: argparse.Namespace) -> list[dict]:
    rows = []
    for name in options.sets:
        data = write_data_list(directory, name)
        for model in options.models:
            output, settings = directory / f"{name}_{model}", _build_settings(model, options)
            quartiles = cross_validate(BUNDLE, data, output, 5, options.repeats, model, settings)["spread"]
            template = "{median:.2f} ({lower_quartile:.2f} to {upper_quartile:.2f})"
            cells = {SCORES[row["score"]]: template.format(**row) for row in quartiles if row["score"] in SCORES}
            rows.append({"Set": f"`{name}`", "Model": model, **cells})
            print(rows[-1], flush=True)
    return rows


def _cross_validate_shuffled_labels(directory: Path, options: argparse.Namespace) -> list[dict]:
    rows = []
    for name, model in ((name, model) for name in options.sets for model in options.models):
        scores = []
        for seed in range(options.repeats):
            data, output = (
                write_data_list(directory, name, np.random.default_rng(seed)),
                directory / f"{name}_{model}_{seed}",
            )
            scores += cross_validate(BUNDLE, data, output, 5, 1, model, _build_settings(model, options))["folds"]
        template = "{1:.2f} ({0:.2f} to {2:.2f})"
        values = {title: np.array([row[key] for row in scores], float) for key, title in SCORES.items()}
        cells = {
            title: template.format(*np.nanpercentile(fold_scores, [25, 50, 75]))
            for title, fold_scores in values.items()
        }
        rows.append({"Set": f"`{name}`", "Model": f"{model}, shuffled labels", **cells})
    return rows


def write_data_list(directory: Path, name: str, shuffler: np.random.Generator | None = None) -> Path:
    """Write a dataset's data list. `shuffler` permutes labels by patient, or by pixel if patients have both classes."""
    source = get_data_directory() / "msi_us" / name
    if name == "tma_tumor_stroma":
        columns = {"x": (), "y": (), "label": ("tissue",), "patient": ("tmabatch",)}
        rows = list(read_table(source / "annotation_40pixel.tabular", columns, "x").values())
    elif name == "breast_seldi":
        columns = {"image": ("file",), "label": (), "patient": ("subject",)}
        entries = read_table(source / "labels.derived.csv", columns, "image").values()
        rows = [row | {"image": source / row["image"]} for row in entries]
    else:
        paths = sorted(source.glob("IMAC_*.csv"))
        rows = [{"image": path, "label": path.stem.split("_")[1], "patient": path.stem.split("(")[0]} for path in paths]
    if shuffler:
        units = [index if "x" in row else row["patient"] for index, row in enumerate(rows)]
        labels = {unit: row["label"] for unit, row in zip(units, rows, strict=True)}
        labels = dict(zip(labels, shuffler.permutation(list(labels.values())).tolist(), strict=True))
        rows = [row | {"label": labels[unit]} for unit, row in zip(units, rows, strict=True)]
    if name == "tma_tumor_stroma":
        write_csv(directory / "pixels.csv", rows)
        rows = [{"image": source / "Combat_40pixel.imzML", "label": "pixels.csv"}]
    write_csv(directory / "list.csv", rows)
    return directory / "list.csv"
