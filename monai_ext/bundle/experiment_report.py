"""Summarize the runs of an experiment by variant."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from monai_ext.bundle.location import FORMAT_VERSION
from monai_ext.bundle.results import write_result_files
from monai_ext.metrics import to_table
from monai_ext.metrics.scoring import compute_defined_mean
from monai_ext.utils.files import StrPath
from monai_ext.visualize import Report
from monai_ext.visualize.comparison import plot_variant_scores

Rows = Sequence[Mapping[str, Any]]


def write_experiment_results(
    output: StrPath, title: str, runs: Rows, score_names: Sequence[str], notes: Sequence[str]
) -> dict[str, Any]:
    """Write the result files for the `runs`, and return the content of ``metrics.json``.

    Every variant must have its runs in the same order of seeds and folds, by which the differences are paired.
    """
    names = list(dict.fromkeys(row["variant"] for row in runs))
    tables = {name: to_table([row for row in runs if row["variant"] == name]) for name in names}
    undefined = np.full(len(runs) // len(names), np.nan)
    variant_rows, score_rows = [], []
    figures: dict[str, Figure] = {}
    for score in score_names:
        values = {name: table.get(score, undefined) for name, table in tables.items()}
        for name in names:
            differences = _compute_statistics(values[name] - values[names[0]])
            row: dict[str, Any] = {"score": score, "variant": name, **_compute_statistics(values[name])}
            score_rows.append(row | {"difference": differences["mean"], "difference_sd": differences["sd"]})
        figures = figures or {f"The {score} of each run, and its mean": plot_variant_scores(values, score)}
    for name, table in tables.items():
        row = {"variant": name, "runs": len(undefined)}
        row |= {score: compute_defined_mean(table.get(score, undefined)) for score in score_names}
        row |= {cost: round(table[cost].mean()) for cost in ("parameters", "steps", "seconds")}
        known = table["leveled_off"][~np.isnan(table["leveled_off"])]
        variant_rows.append(row | {"leveled_off": f"{known.sum():.0f} of {len(known)}" if len(known) else None})
    notes = [
        *notes,
        f"A difference is a variant's score minus that of {names[0]} with the same seed and fold.",
        "The standard deviations are over runs, and do not include the uncertainty from the choice of patients.",
    ]
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "notes": notes}
    content |= {"variants": variant_rows, "statistics": score_rows, "runs": runs}
    report_tables = {"Variants": variant_rows, "Statistics": score_rows, "Runs": runs}
    write_result_files(Path(output), runs, Report(title, notes, figures=figures, tables=report_tables), content)
    return content


def _compute_statistics(values: np.ndarray) -> dict[str, float]:
    values = values[~np.isnan(values)]
    low, median, high = np.percentile(values, [25, 50, 75]).tolist() if len(values) else [np.nan] * 3
    sd = float(values.std(ddof=1)) if len(values) > 1 else np.nan
    return {"mean": compute_defined_mean(values), "sd": sd, "median": median, "interquartile_range": high - low}
