"""Report figures for spectrum classification."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import expit

from monai_ext.data import to_pixel_map
from monai_ext.data.writers.spectra_maps import get_class_colors
from monai_ext.metrics import SpectraScoring
from monai_ext.visualize.calibration import plot_calibration
from monai_ext.visualize.classification import add_class_legend, plot_roc_and_confusion
from monai_ext.visualize.ion_images import plot_marker_images
from monai_ext.visualize.report import best_median_worst

__all__ = ["SpectraFigures", "plot_markers"]

UNMEASURED_COLOR = "0.88"
ANNOTATED_MARKER_COUNT = 10


class SpectraFigures:
    """Plot the maps of the best, median and worst cases, the ROC curves, the confusion matrix and the markers."""

    def __init__(self, scoring: SpectraScoring) -> None:
        self.scoring = scoring

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        figures = {}
        selected = best_median_worst(np.where(table["spectra"] > 1, table["accuracy"], np.nan))
        if load and selected:
            titles = {
                row: f"{rank_name}: {table['accuracy'][row]:.2f}\n{table['name'][row]}"
                for row, rank_name in selected.items()
            }
            figures["Best, median and worst cases; gray is unmeasured or unlabeled"] = self._plot_maps(titles, load)
        curves, confusion = self.scoring.roc_curves(table), self.scoring.confusion(table)
        figures["ROC curve and confusion"] = plot_roc_and_confusion(curves, confusion, self.scoring.classes)
        samples = self.scoring.collect_log_odds(table).items()
        figures["Calibration"] = plot_calibration({name: (expit(scores), *rest) for name, (scores, *rest) in samples})
        if self.scoring.markers:
            caption = "The m/z values with the largest attribution, on the training spectra"
            figures[caption] = plot_markers(self.scoring.markers, self.scoring.classes)
            if load and selected:
                row = next(iter(selected))
                caption = f"Ion image of each marker in {table['name'][row]}; yellow is high"
                figures[caption] = plot_marker_images(self.scoring.markers, load(row)["image"])
        return figures

    def _plot_maps(self, titles: Mapping[int, str], load: Callable[[int], dict]) -> Figure:
        figure, classes = Figure(figsize=(11, 4.6), layout="constrained"), self.scoring.classes
        colors = get_class_colors()[: len(classes)] / 255
        columns = figure.subplots(2, len(titles), squeeze=False).T
        for (row, title), pair in zip(titles.items(), columns, strict=True):
            item = load(row)
            labels, coordinates = item["label"], item["coordinates"]
            is_shown = coordinates[:, 2] == np.sort(coordinates[labels >= 0, 2])[(labels >= 0).sum() // 2]
            label_colors = np.where(labels[:, None] >= 0, colors[labels], np.nan)
            for axes, values in zip(pair, (label_colors, item["pred"].cpu().numpy() @ colors), strict=True):
                image = to_pixel_map(
                    values[is_shown], coordinates[is_shown] - coordinates[is_shown].min(0) + 1
                ).transpose(1, 2, 0)
                axes.imshow(np.nan_to_num(image, nan=float(UNMEASURED_COLOR)).clip(0, 1), interpolation="nearest")
                axes.set(xticks=[], yticks=[])
            pair[0].set_title(title, fontsize=9, parse_math=False)
        for axes, name in zip(columns[0], ("labels", "probabilities"), strict=True):
            axes.set_ylabel(name)
        add_class_legend(figure, classes)
        return figure


def plot_markers(markers: Sequence[Mapping[str, Any]], classes: Sequence[str]) -> Figure:
    """Plot the rows of `find_markers` as stems along the m/z axis, colored by their ``higher_in`` class."""
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes, gap = figure.subplots(), 0.012 * np.ptp([row["mz"] for row in markers])
    for rank, row in enumerate(markers):
        color = get_class_colors()[list(classes).index(row["higher_in"])] / 255
        axes.plot([row["mz"]] * 2, [0, row["share"]], color=color, marker="o", markevery=[1], markersize=4)
        is_crowded = any(
            abs(row["mz"] - other["mz"]) < gap for other in markers[:rank] if other["share"] < 2 * row["share"]
        )
        if rank < ANNOTATED_MARKER_COUNT and not is_crowded:
            position, text = (row["mz"], row["share"]), f"{row['mz']:.2f}"
            axes.annotate(text, position, (0, 5), textcoords="offset points", ha="center", rotation=90, fontsize=8)
    axes.set(
        xlabel="m/z",
        ylabel="fraction of the attribution",
        ylim=(0, 1.3 * max(1e-3, *(row["share"] for row in markers))),
    )
    axes.spines[["top", "right"]].set_visible(False)
    add_class_legend(figure, classes, "higher in")
    return figure
