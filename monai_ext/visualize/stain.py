"""The figures of a stain normalizer's report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from monai_ext.metrics.scoring import Table, to_table
from monai_ext.metrics.stain.scoring import convert_to_uint8_array, group_rows_by_lab
from monai_ext.visualize.report import best_median_worst

__all__ = ["plot_before_and_after", "plot_nmi_boxes", "stain_figures"]

MAX_LABS_SHOWN = 16
MAX_COLUMNS = 8
CROP_SIZE = 256


def stain_figures(table: Table, recompute: Callable[[int], dict] | None) -> dict[str, Figure]:
    """Create the figures for a `StainScoring` table. `recompute` returns a row's case; if None, plot only NMI."""
    figures = {}
    if recompute is not None:
        median_titles = {
            _find_median_row(table, rows): lab for lab, rows in list(group_rows_by_lab(table).items())[:MAX_LABS_SHOWN]
        }
        ranked_titles = {
            row: f"{label}: {table['ssim'][row]:.2f}" for row, label in best_median_worst(table["ssim"]).items()
        }
        for caption, titles in {"Median-SSIM image of each lab": median_titles, "By SSIM": ranked_titles}.items():
            if titles:
                cases = [(title, recompute(row)) for row, title in titles.items()]
                images = [
                    (title, convert_to_uint8_array(case["image"]), convert_to_uint8_array(case["pred"]))
                    for title, case in cases
                ]
                figures[caption] = plot_before_and_after(images)
    return figures | {"NMI by lab, before (gray) and after (purple)": plot_nmi_boxes(table)}


def plot_before_and_after(images: list[tuple[str, np.ndarray, np.ndarray]]) -> Figure:
    """Plot the center crop of each (title, original, normalized) item of (3, H, W) images, with the original on top."""
    band_count, column_count = -(-len(images) // MAX_COLUMNS), min(max(len(images), 4), MAX_COLUMNS)
    figure = Figure(figsize=(11, 23.5 / column_count * band_count), layout="constrained")
    grid = figure.subplots(2 * band_count, column_count, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for index, (title, *pair) in enumerate(images):
        band, column = divmod(index, MAX_COLUMNS)
        for axes, image, label in zip(grid[2 * band :, column], pair, ("before", "after"), strict=False):
            axes.imshow(_crop_center(image))
            axes.set_ylabel("" if column else label)
        grid[2 * band, column].set_title(title, fontsize=9, parse_math=False)
    return figure


def plot_nmi_boxes(table: Table) -> Figure:
    """Plot the NMI distribution in nuclei and in eosin regions for each lab, before and after normalization."""
    labs = group_rows_by_lab(table)
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, region in zip(figure.subplots(2, 1, sharex=True), ("nuclei", "eosin"), strict=True):
        for suffix, shift, color in (("_before", -0.18, "lightgrey"), ("", 0.18, "mediumorchid")):
            values = table[f"nmi_{region}{suffix}"]
            boxes = [values[rows & ~np.isnan(values)] for rows in labs.values()]
            style = {"patch_artist": True, "boxprops": {"facecolor": color}, "medianprops": {"color": "black"}}
            axes.boxplot(boxes, positions=np.arange(len(labs)) + shift, widths=0.3, manage_ticks=False, **style)
        axes.set_xticks(range(len(labs)), list(labs), rotation=30, ha="right", parse_math=False)
        axes.set_ylabel(f"NMI, {region}")
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_method_boxes(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """Plot the NMI distribution in nuclei and in eosin regions for each method in the `rows` of `score_normalizers`."""
    table = to_table(rows)
    methods = list(dict.fromkeys(table["method"]))
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, region in zip(figure.subplots(2, 1, sharex=True), ("nuclei", "eosin"), strict=True):
        values = table[f"nmi_{region}"]
        axes.boxplot([values[(table["method"] == name) & ~np.isnan(values)] for name in methods], manage_ticks=False)
        axes.set_xticks(range(1, len(methods) + 1), methods)
        axes.set_ylabel(f"NMI, {region}")
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_method_examples(
    images: Mapping[str, np.ndarray], normalizers: Mapping[str, Callable[[np.ndarray], np.ndarray]]
) -> Figure:
    """Plot center crops, with a column for each titled (3, H, W) image and a row for each named normalizer."""
    column_count = max(len(images), 4)
    figure = Figure(figsize=(11, 11 / column_count * len(normalizers)), layout="constrained")
    grid = figure.subplots(len(normalizers), len(images), squeeze=False)
    for column, (title, image) in enumerate(images.items()):
        grid[0, column].set_title(title, fontsize=9, parse_math=False)
        for axes, (method, normalize) in zip(grid[:, column], normalizers.items(), strict=True):
            axes.imshow(_crop_center(normalize(image)))
            axes.set(xticks=[], yticks=[], frame_on=False, ylabel="" if column else method)
    return figure


def _crop_center(image: np.ndarray) -> np.ndarray:
    """Return the central square of a (3, H, W) image, channel-last."""
    top, left = (max(0, (size - CROP_SIZE) // 2) for size in image.shape[1:])
    return np.moveaxis(image[:, top : top + CROP_SIZE, left : left + CROP_SIZE], 0, -1)


def _find_median_row(table: Table, rows: np.ndarray) -> int:
    indices = np.flatnonzero(rows)
    return int(indices[np.argsort(table["ssim"][indices])[(len(indices) - 1) // 2]])
