"""The figures of a volume report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from monai_ext.data import VolumeView
from monai_ext.visualize.lesions import draw_mask_contour, find_largest_false_positives, shade_ignored_pixels
from monai_ext.visualize.report import best_median_worst

__all__ = ["VolumeFigures"]

# For each normal RAS axis: the name of the view, and the directions at its left and top edges.
VIEWS = {2: ("axial", "R", "A"), 1: ("coronal", "R", "S"), 0: ("sagittal", "A", "S")}


class VolumeFigures:
    """Plot orthogonal views of the best, median and worst cases and the largest false positive, and Dice per class.

    Args:
        classes: the class names, background first.
        regions: as in `VolumeScoring`.
    """

    def __init__(self, classes: Sequence[str], regions: Sequence[Mapping[str, Any]] | None = None) -> None:
        self.classes = classes
        self.scored_names = [region["name"] for region in regions] if regions else classes[1:]

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        figures = {}
        if load is not None:
            ranked = best_median_worst(table["dice"], each=1)
            captions = {row: f"The {rank} case: Dice {table['dice'][row]:.2f}" for row, rank in ranked.items()}
            captions |= dict.fromkeys(find_largest_false_positives(table, 1), "The largest false positive")
            figures = {caption: self._plot_orthogonal_views(load(row)) for row, caption in captions.items()}
        if not np.isnan(table["dice"]).all():
            figures["Dice of each class"] = self._plot_dice(table)
        return figures

    def _plot_orthogonal_views(self, item: Mapping[str, Any]) -> Figure:
        view = VolumeView.of(item["image"])
        image, label, pred = (view.turned(item[key].cpu().numpy())[0] for key in ("image", "label", "final"))
        point = _choose_center_voxel(label > 0 if label.max() > 0 else pred)
        voxel_mm = np.ones(3) if view.spacing is None else view.spacing
        planes = {
            axis: [np.moveaxis(values, axis, 0)[point[axis]].T for values in (image, label, pred)] for axis in VIEWS
        }
        limits = np.percentile(np.concatenate([plane[0].ravel() for plane in planes.values()]), [0.5, 99.5])
        figure = Figure(figsize=(11, 4.4), layout="constrained")
        for axes, (axis, (name, left, top)) in zip(figure.subplots(1, 3), VIEWS.items(), strict=True):
            width_mm, height_mm = np.delete(voxel_mm, axis)
            axes.imshow(planes[axis][0], "gray", vmin=limits[0], vmax=limits[1], aspect=height_mm / width_mm)
            _draw_classes(axes, *planes[axis][1:])
            axes.set_title(f"{name} (left: {left}, top: {top})", fontsize=9)
        masks = [mask for plane in planes.values() for mask in plane[1:]]
        visible_classes = sorted({int(index) for mask in masks for index in np.unique(mask) if index > 0})
        handles = [Patch(color="gray", alpha=0.4, label="label"), Line2D([], [], color="gray", label="prediction")]
        handles += [Patch(color=_get_class_color(index), label=self.classes[index]) for index in visible_classes]
        for text in figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False).get_texts():
            text.set_parse_math(False)
        figure.suptitle(item["name"], fontsize=10, parse_math=False)
        return figure

    def _plot_dice(self, table: Mapping[str, np.ndarray]) -> Figure:
        names = self.scored_names
        figure = Figure(figsize=(11, 1 + 0.4 * len(names)), layout="constrained")
        axes = figure.subplots()
        for index, name in enumerate(names, 1):
            dice = table.get(f"dice_of_{name}", table["dice"])
            jitter = np.linspace(-0.25, 0.25, len(dice))
            axes.scatter(dice, index + jitter, s=14, alpha=0.7, color=_get_class_color(index))
        axes.set_yticks(range(1, len(names) + 1), names, parse_math=False)
        axes.set(xlim=(-0.01, 1.01), ylim=(len(names) + 0.5, 0.5), xlabel="Dice of a case")
        axes.spines[["top", "right"]].set_visible(False)
        return figure


def _choose_center_voxel(classes: np.ndarray) -> tuple[int, int, int]:
    """Choose the median foreground voxel of the line with the most foreground, in the axial slice with the most."""
    z = int(np.count_nonzero(classes, axis=(0, 1)).argmax())
    x = int(np.count_nonzero(classes[:, :, z], axis=1).argmax())
    line = np.flatnonzero(classes[x, :, z])
    return x, int(line[len(line) // 2]), z


def _draw_classes(axes: Axes, label: np.ndarray, pred: np.ndarray) -> None:
    rgba = _get_class_color(label.astype(int))
    rgba[..., 3] = 0.35 * (label > 0)
    axes.imshow(rgba, aspect=axes.get_aspect(), interpolation="nearest")
    shade_ignored_pixels(axes, label)
    for index in np.unique(pred[pred > 0]).tolist():
        draw_mask_contour(axes, pred == index, _get_class_color(index), 1.2)
    axes.set(xlim=(pred.shape[1] - 0.5, -0.5), ylim=(-0.5, pred.shape[0] - 0.5))
    axes.set_axis_off()


def _get_class_color(index: Any) -> Any:
    return colormaps["tab10"]((index - 1) % 10)
