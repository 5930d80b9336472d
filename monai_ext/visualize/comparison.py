"""The figures that compare runs."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure


def plot_paired_scores(first: np.ndarray, second: np.ndarray, score_name: str) -> Figure:
    """Plot each patient's score under the second run against the first, and the sorted differences."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    scatter, bars = figure.subplots(1, 2, width_ratios=(2, 3))
    limits = [min(first.min(), second.min()), max(first.max(), second.max())]
    scatter.plot(limits, limits, ":", color="0.6")
    scatter.scatter(first, second, s=16)
    scatter.set(xlabel="first run", ylabel="second run")
    scatter.set_title(score_name, parse_math=False)
    bars.stairs(np.sort(second - first), fill=True)
    bars.axhline(0, color="0.3", linewidth=0.8)
    bars.set(title="Second minus first", xlabel="patients, sorted", xticks=[])
    for axes in (scatter, bars):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_variant_scores(scores: Mapping[str, np.ndarray], score_name: str) -> Figure:
    """Plot the `scores` of each variant's runs in one row, with a bar at their mean."""
    figure = Figure(figsize=(11, 0.9 + 0.3 * len(scores)), layout="constrained")
    axes = figure.subplots()
    for row, values in enumerate(scores.values()):
        if len(defined := values[~np.isnan(values)]):
            axes.plot(defined, np.full(len(defined), row), "o", color="C0", alpha=0.5)
            axes.plot(defined.mean(), row, "|", color="0.1", markersize=16)
    axes.set_yticks(range(len(scores)), list(scores))
    axes.set_ylim(len(scores) - 0.5, -0.5)
    axes.set_xlabel(score_name, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
