"""Report figures that classifiers of any modality share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from monai_ext.data.writers.spectra_maps import get_class_colors


def plot_roc_and_confusion(curves: Mapping[str, Any], counts: np.ndarray, classes: Sequence[str]) -> Figure:
    """Plot the ROC `curves` by class name, and the confusion `counts` by true and predicted class."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    roc, matrix = figure.subplots(1, 2)
    for name, curve in curves.items():
        roc.plot(*curve, color=get_class_colors()[classes.index(name)] / 255)
    roc.plot([0, 1], [0, 1], ":", color="0.6")
    roc.set(xlabel="false positive rate", ylabel="true positive rate", aspect=1)
    roc.spines[["top", "right"]].set_visible(False)
    matrix.imshow(counts / counts.sum(1, keepdims=True).clip(1), colormaps["Blues"], vmin=0, vmax=1.6)
    for (true, predicted), count in np.ndenumerate(counts if len(counts) <= 10 else counts[:0]):
        matrix.text(predicted, true, f"{count:.0f}", ha="center", va="center")
    for side, name in ((matrix.xaxis, "predicted"), (matrix.yaxis, "true")):
        side.set_ticks(range(len(classes)), classes, parse_math=False)
        side.set_label_text(name)
    add_class_legend(figure, classes)
    return figure


def add_class_legend(figure: Figure, classes: Sequence[str], title: str | None = None) -> None:
    """Add a legend of the class colors to the right of `figure`."""
    patches = [Patch(color=color / 255) for color in get_class_colors()[: len(classes)]]
    for text in figure.legend(patches, classes, loc="outside right upper", frameon=False, title=title).get_texts():
        text.set_parse_math(False)
