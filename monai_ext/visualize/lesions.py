"""The figures of a lesion report."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from monai_ext.data import SliceView
from monai_ext.visualize.report import best_median_worst

__all__ = ["LesionFigures"]

CONTOUR_COLORS = {"label": "#2ecc71", "prediction": "#ff3d9a"}
MAX_SIDE = 512


class LesionFigures:
    """Plot the best, median and worst cases, the largest false positives, and the distribution of Dice.

    Args:
        use_contour: as in `LesionScoring`.
    """

    def __init__(self, use_contour: bool = False) -> None:
        self.key = "pred" if use_contour else "plain"

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        figures = {}
        if load is not None:
            ranks = best_median_worst(table["dice"])
            titles = {row: f"{rank}: Dice {table['dice'][row]:.2f}" for row, rank in ranks.items()}
            titles |= dict.fromkeys(find_largest_false_positives(table, 2), "false positive")
            if titles:
                figures["Best, median and worst cases"] = draw_contours(titles, load, self.key)
        if not np.isnan(table["dice"]).all():
            figures["Dice of the cases with a lesion"] = _plot_dice(table)
        return figures


def find_largest_false_positives(table: Mapping[str, np.ndarray], count: int) -> list[int]:
    """Find the rows of up to `count` lesion-free cases with the most predicted pixels."""
    pixel_counts = np.where(table["lesions"] == 0, table["predicted_pixels"], 0)
    return [int(row) for row in np.argsort(-pixel_counts, kind="stable")[:count] if pixel_counts[row]]


def draw_mask_contour(axes: Axes, mask: np.ndarray, color: Any, line_width: float) -> None:
    """Draw the contour of a boolean (H, W) `mask`, closed along the image border."""
    rows, columns = (np.arange(-1, length + 1) for length in mask.shape)
    axes.contour(columns, rows, np.pad(mask, 1), [0.5], colors=[color], linewidths=line_width)


def shade_ignored_pixels(axes: Axes, label: np.ndarray) -> None:
    """Hatch the pixels that the (H, W) class indices `label` mark as ignored."""
    if label.min() < 0:
        rows, columns = (np.arange(-1, length + 1) for length in label.shape)
        axes.contourf(columns, rows, np.pad(label < 0, 1), [0.5, 1.5], colors=[(1, 1, 1, 0.3)], hatches=["//"])


def draw_contours(titles: Mapping[int, str], load: Callable[[int], dict], key: str) -> Figure:
    """Draw the case of each row in `titles`, with the contours of its ``label`` and of the class indices in `key`."""
    columns = 3 if len(titles) <= 6 else 4
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(11, rows * (11 / columns + 0.5) + 0.4), layout="constrained")
    for position, (row, title) in enumerate(titles.items(), 1):
        axes, item = figure.add_subplot(rows, columns, position), load(row)
        _draw_case(axes, item["image"], item["label"], item.get(key, item["pred"]))
        name = item["name"] if len(item["name"]) <= 32 else "…" + item["name"][-31:]
        axes.set_title(f"{title}\n{name}", fontsize=9, parse_math=False)
    handles = [Line2D([], [], color=color, label=name) for name, color in CONTOUR_COLORS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_case(axes: Axes, image: Any, label: Any, pred: Any) -> None:
    view = SliceView.of(image)
    stacks = [view.slices(tensor.cpu()) for tensor in (image, label, pred)]
    areas = [(stack > 0).count_nonzero((1, 2, 3)) for stack in stacks[1:]]
    slice_index = int((areas[0] if areas[0].any() else areas[1]).argmax())
    step = -(-max(stacks[0].shape[2:]) // MAX_SIDE)
    pixels, *masks = (view.upright(stack[slice_index])[:, ::step, ::step] for stack in stacks)
    pixels = pixels if len(pixels) == 3 else pixels[:1]
    low, high = torch.quantile(pixels.flatten(1), torch.tensor([0.005, 0.998]), dim=1)[..., None, None]
    rgb = ((pixels - low) / (high - low + 1e-6)).clamp(0, 1).expand(3, -1, -1)
    aspect = 1.0 if view.pixel_mm is None else view.pixel_mm[0] / view.pixel_mm[1]
    axes.imshow(rgb.permute(1, 2, 0).numpy(), aspect=aspect)
    shade_ignored_pixels(axes, masks[0][0].numpy())
    for mask, color in zip(masks, CONTOUR_COLORS.values(), strict=True):
        for index in mask[mask > 0].unique():
            draw_mask_contour(axes, (mask[0] == index).numpy(), color, 1.1)
    axes.set(xlim=(-0.5, pixels.shape[2] - 0.5), ylim=(pixels.shape[1] - 0.5, -0.5))
    axes.set_axis_off()


def _plot_dice(table: Mapping[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    ecdf_axes, scatter_axes = figure.subplots(1, 2)
    has_dice = ~np.isnan(table["dice"])
    for name in [name for name in ("dice_without_contour", "dice_with_contour") if name in table] or ["dice"]:
        ecdf_axes.ecdf(table[name][has_dice], complementary=True, label=name.replace("_", " "))
    ecdf_axes.set(xlim=(0, 1), xlabel="Dice", ylabel="fraction of cases at or above")
    ecdf_axes.legend(frameon=False)
    scatter_axes.scatter(table["lesion_pixels"][has_dice], table["dice"][has_dice], s=14, alpha=0.7)
    scatter_axes.set(xscale="log", ylim=(-0.03, 1.03), xlabel="lesion size in pixels", ylabel="Dice")
    scatter_axes.xaxis.set_major_formatter(LogFormatter())
    scatter_axes.xaxis.set_minor_formatter(LogFormatter())
    for axes in (ecdf_axes, scatter_axes):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
