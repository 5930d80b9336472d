"""The figures of a metastasis report, and of the JPEG 2000 study."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from monai_ext.data import open_slide
from monai_ext.data.datalist.patch_classes import CLASSES
from monai_ext.metrics import froc_curve
from monai_ext.metrics.metastasis.binary import compute_operating_points
from monai_ext.metrics.metastasis.froc import FALSE_POSITIVE_RATES
from monai_ext.metrics.metastasis.multiclass import select_patch_predictions
from monai_ext.metrics.metastasis.scoring import VARIANTS, collect_detections, compute_patient_stages, select_slides
from monai_ext.metrics.metastasis.staging import STAGES
from monai_ext.metrics.scoring import Table
from monai_ext.visualize.calibration import plot_calibration
from monai_ext.visualize.report import best_median_worst
from monai_ext.visualize.slide_overview import render_slide_overview

__all__ = ["MetastasisFigures"]

CONTOUR_COLORS = {"annotation": "#00e65c", "prediction": "#00c8ff"}
OVERVIEW_SIDE = 900


def _plot_patch_calibration(table: Table) -> Figure:
    """Plot each class that has a probability column. With two classes, only the second has one."""
    names = [column.removeprefix("probability_") for column in table if column.startswith("probability_")]
    names = [name for name in names if name not in VARIANTS]
    indexed_names = enumerate(names, start=int(len(names) == 1))
    return plot_calibration({name: (table[f"probability_{name}"], table["label"] == i) for i, name in indexed_names})


class MetastasisFigures:
    """For slides: FROC, ROC, stages and heatmaps. For patches: ROC, precision-recall and examples.

    Args:
        use_crf: as in `MetastasisScoring`.
        classes: as in `MetastasisScoring`.
    """

    def __init__(self, use_crf: bool = False, classes: Sequence[str] = CLASSES) -> None:
        self.variant, self.classes = VARIANTS[use_crf], classes

    def __call__(self, table: Table, load: Callable[[int], dict] | None) -> dict[str, Figure]:
        figures = {}
        if "true_class" in table:
            figures["Lesions, slides and patients"] = self._plot_slide_curves(select_slides(table))
            if load is not None:
                figures |= self._plot_heatmaps(table, load)
        if "label" in table:
            figures["Patches"] = _plot_patch_curves(table, self.classes)
            if load is not None:
                figures["Best, median and worst patches"] = _plot_patch_gallery(table, load, self.classes)
            figures["Calibration of the patches"] = _plot_patch_calibration(table)
        return figures

    def _plot_slide_curves(self, slides: Table) -> Figure:
        figure = Figure(figsize=(11, 3.6), layout="constrained")
        froc, roc, stages = figure.subplots(1, 3)
        for variant, style in zip(VARIANTS, ("-", "--"), strict=True):
            hits, false_positives, count = collect_detections(slides, variant)
            if len(hits):
                rates, sensitivity = froc_curve(hits, false_positives, count)
                froc.plot([*rates, max(8, rates[-1])], [*sensitivity, sensitivity[-1]], style)
            _plot_roc(roc, slides["true_class"] != "negative", slides[f"probability_{variant}"], style)
        roc.legend(["without the CRF", "with the CRF"], frameon=False, loc="lower right")
        roc.set_title("ROC of slides")
        froc.set_xscale("symlog", linthresh=FALSE_POSITIVE_RATES[0], base=2)
        froc.set_xticks([0, *FALSE_POSITIVE_RATES], ["0", *(f"{rate:g}" for rate in FALSE_POSITIVE_RATES)])
        froc.set(title="FROC", xlim=(0, 8), ylim=(0, 1.03), xlabel="false positives per slide", ylabel="sensitivity")
        pairs = [
            (STAGES.index(true_stage), STAGES.index(predicted_stage))
            for _, true_stage, predicted_stage in compute_patient_stages(slides, self.variant)
        ]
        names = STAGES[: max([5, *(max(pair) + 1 for pair in pairs)])]
        counts = np.array([[pairs.count((row, column)) for column in range(len(names))] for row in range(len(names))])
        stages.imshow(counts, cmap="Blues", vmax=2 * counts.max() + 1)
        for row, column in np.argwhere(counts):
            stages.text(column, row, counts[row, column], ha="center", va="center")
        stages.set(title="Patients", xlabel="predicted", ylabel="true")
        stages.set_xticks(range(len(names)), names, fontsize=8)
        stages.set_yticks(range(len(names)), names, fontsize=8)
        return figure

    def _plot_heatmaps(self, table: Table, load: Callable[[int], dict]) -> dict[str, Figure]:
        quality = 1 - np.abs((table["true_class"] != "negative") - table[f"probability_{self.variant}"])
        if np.nansum(table.get("cells_true", 0.0)):
            predicted, annotated = table[f"cells_marked_{self.variant}"], table["cells_true"]
            quality = 2 * table[f"cells_shared_{self.variant}"] / np.where(annotated > 0, predicted + annotated, np.nan)
        selected = best_median_worst(quality, each=1)
        figure = Figure(figsize=(11, 2.9 * len(selected) + 0.4), layout="constrained")
        figures = {"Best, median and worst slides": figure}
        panels = figure.subplots(len(selected), 3, squeeze=False)
        for (thumbnail, unrefined, refined), (row, rank) in zip(panels, selected.items(), strict=True):
            item = load(row)
            with open_slide(item["image"]) as slide:
                thumbnail.imshow(np.moveaxis(slide.overview(OVERVIEW_SIDE)[0], 0, -1), extent=_get_extent(slide.shape))
                overview = render_slide_overview(slide, item["findings"][self.variant])
            figures[f"Heatmap and largest lesions of {item['name']}"] = _plot_image(np.asarray(overview))
            thumbnail.set_title(f"{rank}: {item['name'][-30:]} ({table['true_class'][row]})", size=9, parse_math=False)
            for axes, variant in zip((unrefined, refined), VARIANTS, strict=True):
                _draw_heatmap(axes, findings := item["findings"][variant])
                axes.set_title(f"{variant.replace('_crf', ' the CRF')}: {findings.slide_class or 'rejected'}", size=9)
            for axes in (thumbnail, unrefined, refined):
                if item["truth"] is not None:
                    _draw_contour(axes, item["truth"].mask, item["truth"].step, CONTOUR_COLORS["annotation"])
                axes.set(xlim=(0, slide.shape[1]), ylim=(slide.shape[0], 0))
                axes.set_axis_off()
        handles = [Line2D([], [], color=color, label=name) for name, color in CONTOUR_COLORS.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
        return figures


def plot_compression_scores(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """Plot F1 and AUC with their intervals against the compression ratio, one line per scenario."""
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    ratios = sorted({row["ratio"] for row in rows})
    for axes, name in zip(figure.subplots(1, 2), ("f1", "auc"), strict=True):
        for scenario in dict.fromkeys(row["scenario"] for row in rows):
            keys = "ratio", name, f"{name}_low", f"{name}_high"
            x, y, low, high = np.array([[row[key] for key in keys] for row in rows if row["scenario"] == scenario]).T
            axes.plot(x, y, marker=".", label=f"scenario {scenario}")
            axes.fill_between(x, low, high, alpha=0.15)
        axes.set(xscale="log", xlabel="compression ratio", ylabel=name.upper())
        axes.set_xticks(ratios, [f"{ratio:g}" for ratio in ratios], fontsize=7)
        axes.minorticks_off()
        axes.legend(frameon=False)
    return figure


def plot_compression_curves(labels: np.ndarray, scenarios: Mapping[int, Mapping[float, np.ndarray]]) -> Figure:
    """Plot a precision-recall curve for each compression ratio, one panel per scenario."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, (scenario, curves) in zip(figure.subplots(1, len(scenarios)), scenarios.items(), strict=True):
        colors = colormaps["viridis"](np.linspace(0, 1, len(curves)))
        for color, (ratio, scores) in zip(colors, curves.items(), strict=True):
            _plot_precision(axes, labels, scores, color=color, label=f"{ratio:g}:1", linewidth=1)
        axes.set_title(f"Scenario {scenario}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=8)
    return figure


def _plot_roc(axes: Axes, labels: np.ndarray, scores: np.ndarray, style: str = "-") -> None:
    points = compute_operating_points(labels, scores)
    axes.plot([0, *points["false_positive_rate"]], [0, *points["recall"]], style)
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.03), xlabel="false positive rate", ylabel="sensitivity")


def _plot_precision(axes: Axes, labels: np.ndarray, scores: np.ndarray, **style: Any) -> None:
    points = compute_operating_points(labels, scores)
    axes.plot(points["recall"], points["precision"], **style)
    axes.set(xlim=(0, 1), ylim=(0, 1.03), xlabel="recall", ylabel="precision")


def _plot_image(pixels: np.ndarray) -> Figure:
    figure = Figure(figsize=(11, 11 * pixels.shape[0] / pixels.shape[1]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(pixels)
    axes.set_axis_off()
    return figure


def _add_normal_probability(table: Table) -> Table:
    """Return `table` with ``probability_normal``, which the rows of a binary classifier omit."""
    return {"probability_normal": 1 - table.get("probability_tumor", np.zeros(0)), **table}


def _plot_patch_curves(table: Table, classes: Sequence[str]) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    roc, precision = figure.subplots(1, 2)
    labels, probabilities = select_patch_predictions(_add_normal_probability(table), classes)
    for index in range(len(classes) == 2, len(classes)):
        _plot_roc(roc, labels == index, probabilities[:, index])
        _plot_precision(precision, labels == index, probabilities[:, index])
    for text in roc.legend(classes[len(classes) == 2 :], frameon=False, loc="lower right").get_texts():
        text.set_parse_math(False)
    return figure


def _plot_patch_gallery(table: Table, load: Callable[[int], dict], classes: Sequence[str]) -> Figure:
    labels, probabilities = select_patch_predictions(_add_normal_probability(table), classes)
    label_probabilities = np.full(len(table["label"]), np.nan)
    label_probabilities[~np.isnan(table["label"])] = probabilities[np.arange(len(labels)), labels]
    selected = best_median_worst(label_probabilities, each=6)
    figure = Figure(figsize=(11, 2.1 * -(-len(selected) // 6)), layout="constrained")
    for position, (row, rank) in enumerate(selected.items(), 1):
        axes = figure.add_subplot(-(-len(selected) // 6), 6, position)
        axes.imshow(load(row)["image"].permute(1, 2, 0).numpy())
        label, probability = classes[int(table["label"][row])], label_probabilities[row]
        axes.set_title(f"{rank}: p({label}) = {probability:.2f}", size=9, parse_math=False)
        axes.set_axis_off()
    return figure


def _draw_heatmap(axes: Axes, findings: Any) -> None:
    heatmap = findings.heatmap
    masked = np.ma.masked_array(heatmap.tumor, ~heatmap.tissue)
    axes.imshow(masked, cmap="magma", vmin=0, vmax=1, extent=_get_extent(heatmap.tumor.shape * heatmap.step))
    reported = np.zeros(heatmap.tumor.shape, bool)
    for lesion in findings.lesions:
        reported[lesion.window] |= lesion.cells
    _draw_contour(axes, reported, heatmap.step, CONTOUR_COLORS["prediction"])


def _draw_contour(axes: Axes, mask: np.ndarray, step: np.ndarray, color: str) -> None:
    stride = -(-max(mask.shape) // (2 * OVERVIEW_SIDE))
    if (padded := np.pad(mask[::stride, ::stride], 1)).any():
        y, x = (((np.arange(side) - 1) * stride + 0.5) * size for side, size in zip(padded.shape, step, strict=True))
        axes.contour(x, y, padded, [0.5], colors=color, linewidths=0.9)


def _get_extent(shape: Sequence[float]) -> tuple[float, float, float, float]:
    return 0, shape[1], shape[0], 0
