"""Train a needle bundle on needle-free scans, and score it on simulated needles in held-out backgrounds."""

import argparse
from pathlib import Path

import numpy as np
from nibabel.affines import voxel_sizes
from scipy import ndimage

from benchmarks._harness import print_table
from benchmarks._needle_data import write_test_set
from benchmarks._needle_training import train_on_brain_scans
from monai_ext.bundle import evaluate_bundle, parse_settings
from monai_ext.bundle.location import read_json
from monai_ext.data import read_needle_cases
from monai_ext.data.views.needle import get_affine_in_mm
from monai_ext.metrics import NeedleScoring, to_table
from monai_ext.metrics.needle import tabulate_needles
from monai_ext.transforms import FitNeedled, LoadNeedleCase

PERCENTILES = (98.0, 99.5, 99.9)
TEST_SETS = ("test", "empty", "several")


def main(arguments: list[str]) -> None:
    """Print the scores of each background type."""
    parser = argparse.ArgumentParser("needle_accuracy", description=__doc__)
    parser.add_argument("method", choices=["fcn", "triplanar", "threshold", "contrast"])
    parser.add_argument("--output-dir", type=Path, default=Path("needle_accuracy"), help="for the volumes and runs")
    parser.add_argument("--name", help="run name; trained if missing. Default: the method")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], metavar="ID=VALUE", help="training setting")
    parser.add_argument("--count", type=int, default=16, help="test volumes per background type")
    parser.add_argument("--development", action="store_true", help="score the set that was used for tuning")
    parser.add_argument("--sets", nargs="+", choices=TEST_SETS, default=TEST_SETS, help="see write_test_set")
    options = parser.parse_args(arguments)
    for set_name in options.sets:
        name = f"{'development_' * options.development}{set_name}_{options.count}"
        data = write_test_set(options.output_dir / name, options.count, options.development, set_name)
        print(f"\n{name}")
        if options.method in ("threshold", "contrast"):
            print_scores(_score_threshold_baseline(data, local=options.method == "contrast"))
            return  # the baselines always report one needle, so the other sets do not apply
        run = options.output_dir / (options.name or options.method)
        train_on_brain_scans(options.method, run, options.preset, parse_settings(options.set))
        path = run / name / "metrics.json"
        print_scores((read_json(path) if path.exists() else evaluate_bundle(run, data, path.parent))["cases"])


def print_scores(rows: list[dict]) -> None:
    """Print the scores by background type, and of all volumes by needle length."""
    scoring, lines = NeedleScoring(), []
    for background_type in [*dict.fromkeys(row["lab"] for row in rows), "all"]:
        table = to_table([row for row in rows if background_type in (row["lab"], "all")])
        counts = {
            "long": (tabulate_needles(table)["length_mm"] >= 10).sum(),
            "empty": np.isnan(table["length_mm"]).sum(),
        }
        lines.append({"Volumes": background_type, "n": len(table["f1"]), **counts, **scoring.summary(table)})
    print_table(lines)
    for lengths in scoring.tables(to_table(rows)).values():
        print_table(lengths)


def _score_threshold_baseline(data: Path, local: bool) -> list[dict]:
    """Score a baseline that thresholds the smoothed image and always reports the best fitted candidate.

    It uses the percentile with the highest detection rate on `data`. With `local`, it thresholds the contrast to a
    4 mm neighborhood, and enables `check_echo` as the bundles do.
    """
    load, fit, scoring = (
        LoadNeedleCase(),
        FitNeedled("pred", min_confidence=0, check_echo=local, details=True),
        NeedleScoring(),
    )
    rows: dict[float, list[dict]] = {percentile: [] for percentile in PERCENTILES}
    for case in read_needle_cases(data):
        item = load(case)
        image = item["image"].numpy()
        sizes = voxel_sizes(get_affine_in_mm(item["image"]))
        smooth = ndimage.gaussian_filter(image, [0, *0.3 / sizes])
        if local:
            window = [1, *(2 * np.rint(2 / sizes).astype(int) + 1)]
            local_mean, local_coverage = (ndimage.uniform_filter(values, window) for values in (image, np.sign(image)))
            smooth /= 0.3 + local_mean / local_coverage.clip(0.01)
        for percentile, threshold in zip(PERCENTILES, np.percentile(smooth[image > 0], PERCENTILES), strict=True):
            result = fit(item | {"pred": item["image"].new_tensor(smooth > threshold)})
            rows[percentile].append({"lab": case["lab"], **scoring.case(result)})
    detection_rates = {percentile: scoring.summary(to_table(rows[percentile]))["found"] for percentile in PERCENTILES}
    print("Detection rate by threshold percentile:", detection_rates)
    return rows[max(detection_rates, key=detection_rates.__getitem__)]
