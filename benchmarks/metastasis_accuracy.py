"""The calibration of the shipped metastasis weights, their scores, and the JPEG 2000 study on PatchCamelyon."""

import argparse
import tempfile
from pathlib import Path

from benchmarks._harness import print_table
from benchmarks._metastasis_data import BUNDLE, unpack_pcam, write_scored_slides
from monai_ext.bundle import (
    evaluate_bundle,
    find_bundle,
    load_weights,
    open_workflow,
    run_compression_study,
)
from monai_ext.data import read_metastasis_cases, write_csv
from monai_ext.handlers import fit_patch_calibration, tune_slide_crf
from monai_ext.utils.builtin_bundles import CALIBRATION

VALIDATION_INTERVAL = 25


def write_pcam_list(directory: Path) -> Path:
    """Write a data list of PatchCamelyon with ``valid`` as the test split. It has no slide IDs, so each patch is a
    patient.
    """
    rows = [
        {"image": path, "label": path.parent.name, "patient": f"{part}/{path.parent.name}/{path.stem}", "split": split}
        for part in ("train", "valid")
        for index, path in enumerate(sorted(unpack_pcam(directory, part).glob("*/*.jpg")))
        for split in ["test" if part == "valid" else "train" if index % VALIDATION_INTERVAL else "val"]
    ]
    write_csv(directory / "pcam.csv", rows)
    return directory / "pcam.csv"


def print_scores(results: dict) -> None:
    intervals = {name: f"{low:.3f} to {high:.3f}" for name, (low, high) in results["intervals"].items()}
    print_table(
        [{"score": name, "value": value, "95%": intervals.get(name, "")} for name, value in results["scores"].items()]
    )


def calibrate_weights(bundle: str, directory: Path) -> None:
    """Fit ``models/calibration.pt`` of `bundle` on ``pcam_large``, so that the scored patches stay held out."""
    get_component = open_workflow(bundle, "inference").parser.get_parsed_content
    load_weights(get_component("network_def"), bundle)
    training, validation = (
        [
            {"image": path, "patient": path, "label": int(path.parent.name)}
            for path in sorted(split_directory.glob("*/*.jpg"))
        ]
        for split_directory in (unpack_pcam(directory, split, "pcam_large") for split in ("train", "valid"))
    )
    calibration = fit_patch_calibration(get_component("classifier"), training, validation, get_component("load_patch"))
    calibration.save_tissue(find_bundle(bundle) / CALIBRATION)
    print(f"Set temperature in the bundle's source to {calibration.temperature:.3f}")


def run_study(data: Path, output: Path) -> None:
    """Each run fine-tunes the shipped weights for about one pass over the patches."""
    settings = {"init": BUNDLE, "epochs": 1, "steps_per_epoch": 80, "learning_rate": 0.001}
    results = run_compression_study(BUNDLE, data, output, settings=settings)
    print_table(results["ratios"])
    print(results["scores"])


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks metastasis_accuracy", description=__doc__)
    parser.add_argument("task", choices=["calibrate", "pcam", "search", "slides", "jpeg2000"])
    parser.add_argument("--bundle", default=BUNDLE, help="a run to use instead of the shipped weights")
    parser.add_argument("--keep", type=Path, help="a directory for the run or report")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, bundle = Path(temporary_directory), options.bundle
        output = options.keep or directory / "out"
        if options.task == "calibrate":
            calibrate_weights(bundle, directory)
        elif options.task == "pcam":
            print_scores(evaluate_bundle(bundle, unpack_pcam(directory, "valid"), output))
        elif options.task == "slides":
            print_scores(evaluate_bundle(bundle, write_scored_slides(directory), output))
        elif options.task == "search":
            get_component = open_workflow(bundle, "evaluate").parser.get_parsed_content
            load_weights(get_component("network_def"), bundle)
            cases = [case for case in read_metastasis_cases(write_scored_slides(directory)) if case["split"] == "val"]
            components = map(get_component, ("network_def", "slide_inferer", "analysis"))
            print_table(tune_slide_crf(cases, *components)[1])
        else:
            run_study(write_pcam_list(directory), output)
