"""The figures of a salient-object report."""

from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.figure import Figure

from monai_ext.metrics.scoring import compute_defined_mean
from monai_ext.metrics.segmentation.saliency import FALSE_POSITIVE_RATES
from monai_ext.visualize.lesions import draw_contours
from monai_ext.visualize.report import best_median_worst

__all__ = ["SaliencyFigures"]


class SaliencyFigures:
    """Plot the best, median and worst images, the mean ROC curve and the distribution of the F-measure.

    Args:
        use_contour: as in `SaliencyScoring`.
    """

    def __init__(self, use_contour: bool = False) -> None:
        self.key = "pred" if use_contour else "plain"

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        curves = {"ROC curve and F-measure": _plot_curves(table)}
        if load is None:
            return curves

        def load_mask(row: int) -> dict:
            item = load(row)
            return item | {"mask": item[self.key][1:] > 0.5}

        titles = {row: f"{rank}: F {table['f1'][row]:.2f}" for row, rank in best_median_worst(table["f1"]).items()}
        return {"Best, median and worst images": draw_contours(titles, load_mask, "mask"), **curves}


def _plot_curves(table: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    roc_axes, ecdf_axes = figure.subplots(1, 2)
    rates = [compute_defined_mean(table[f"tpr_at_{rate}"]) for rate in FALSE_POSITIVE_RATES]
    roc_axes.plot([0, *FALSE_POSITIVE_RATES, 1], [0, *rates, 1], marker=".")
    roc_axes.set(xlabel="false positive rate", ylabel="true positive rate, mean over images")
    for name in ("f1_without_contour", "f1_with_contour"):
        ecdf_axes.ecdf(table[name], complementary=True, label=name.removeprefix("f1_").replace("_", " "))
    ecdf_axes.set(xlim=(0, 1), xlabel="F-measure, beta² = 1", ylabel="fraction of images at or above")
    ecdf_axes.legend(frameon=False)
    for axes in (roc_axes, ecdf_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
