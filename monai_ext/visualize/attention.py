"""Attention heatmaps, and the report figures of slide classification."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from monai_ext.data import SlideFeatures, open_slide
from monai_ext.data.datalist.slide_diagnoses import SlideIndex
from monai_ext.metrics import SlideScoring
from monai_ext.networks import AttentionMIL
from monai_ext.utils.files import StrPath
from monai_ext.visualize.calibration import plot_calibration
from monai_ext.visualize.classification import plot_roc_and_confusion
from monai_ext.visualize.report import best_median_worst

__all__ = ["AttentionRenderer", "SlideFigures", "render_attention"]

IMAGE_SIDE = 1024
BLANK_PATCH_COLOR = (215, 215, 215)
MAX_OPACITY = 0.7
CONTRAST_RANGE = 100  # attention this many times below the highest is transparent


def render_attention(slide: SlideFeatures, attention: np.ndarray) -> Image.Image:
    """Return the (patches,) `attention` over the thumbnail of `slide`, or over gray patches if there is none.

    The color goes from transparent to yellow with the logarithm of the attention, relative to the slide's highest.
    """
    if slide.coords is None:
        raise ValueError("slide.coords is None, so the patches have no positions")
    extent = np.array(slide.slide_shape[::-1] if slide.slide_shape else slide.coords.max(0) + slide.footprint)
    zoom = IMAGE_SIDE / max(extent.max(), 1)
    width, height = np.maximum(extent * zoom, 1).round().astype(int).tolist()
    image = Image.new("RGB", (width, height), "white")
    if slide.thumbnail is not None:
        image = Image.fromarray(np.moveaxis(slide.thumbnail, 0, -1)).resize((width, height))
    log_ratios = np.log(np.maximum(attention / attention.max(), 1 / CONTRAST_RANGE))
    levels = 1 - log_ratios / min(log_ratios.min(), -np.log(2))
    colors = colormaps["viridis"](levels.clip(0, 1), MAX_OPACITY * levels.clip(0, 1), bytes=True)
    corners = (slide.coords * zoom).round()
    boxes = np.hstack([corners, np.maximum(((slide.coords + slide.footprint) * zoom).round() - 1, corners)])
    overlay = Image.new("RGBA", image.size)
    draw, draw_overlay = ImageDraw.Draw(image), ImageDraw.Draw(overlay)
    for index in np.argsort(attention, kind="stable"):  # where patches overlap, the highest attention is visible
        if slide.thumbnail is None:
            draw.rectangle(boxes[index].tolist(), BLANK_PATCH_COLOR)
        draw_overlay.rectangle(boxes[index].tolist(), tuple(colors[index].tolist()))
    image.paste(overlay, mask=overlay)
    return image


class AttentionRenderer:
    """Computes and renders the attention of a case that `LoadSlideFeaturesd` has loaded.

    Args:
        network: the classifier. Only an `AttentionMIL` has attention.
        slide_dir: a directory of slides, which provide the thumbnails that the files of CLAM and TRIDENT lack.
    """

    def __init__(self, network: torch.nn.Module, slide_dir: StrPath | None = None) -> None:
        self.network, self.index = network, None if slide_dir is None else SlideIndex(slide_dir)

    @torch.no_grad()
    def __call__(self, item: Mapping[str, Any]) -> tuple[np.ndarray, Image.Image] | None:
        """Return the attention of each patch and the heatmap, or None without attention or coordinates."""
        slide: SlideFeatures = item["slide"]
        if slide.coords is None or not isinstance(self.network, AttentionMIL):
            return None
        attention = self.network.compute_attention(item["image"][None].to(self.network.mean.device))[0].cpu().numpy()
        if slide.thumbnail is None and self.index and len(paths := self.index.find_files(item["file_name"])) == 1:
            with open_slide(paths[0]) as opened:
                slide = replace(slide, slide_shape=opened.shape, thumbnail=opened.overview(IMAGE_SIDE)[0])
        return attention, render_attention(slide, attention)


class SlideFigures:
    """Plot the attention of the best, median and worst slides, the ROC curves and the confusion matrix."""

    def __init__(self, scoring: SlideScoring, renderer: AttentionRenderer) -> None:
        self.scoring, self.renderer = scoring, renderer

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        figures = {}
        quality = np.array([table[f"probability_{label}"][row] for row, label in enumerate(table["label"])])
        selected = best_median_worst(quality)
        heatmaps = {row: result[1] for row in selected if load and (result := self.renderer(load(row)))}
        if heatmaps:
            figure = Figure(figsize=(11, 3.4 * (1 + (len(heatmaps) > 3))), layout="constrained")
            for position, (row, heatmap) in enumerate(heatmaps.items(), 1):
                axes = figure.add_subplot(1 + (len(heatmaps) > 3), 3, position, xticks=[], yticks=[])
                axes.imshow(heatmap)
                title = f"{selected[row]}: {table['label'][row]}, p = {quality[row]:.2f}\n{table['name'][row]}"
                axes.set_title(title, fontsize=9, parse_math=False)
            figures["Attention of the best, median and worst slides; yellow is the highest"] = figure
        curves, confusion = self.scoring.compute_roc_curves(table), self.scoring.compute_confusion(table)
        figures["ROC curve and confusion"] = plot_roc_and_confusion(curves, confusion, self.scoring.classes)
        names = self.scoring.classes[len(self.scoring.classes) == 2 :]  # with two classes, the curves are symmetric
        figures["Calibration"] = plot_calibration(
            {name: (table[f"probability_{name}"], table["label"] == name) for name in names}
        )
        return figures
