"""Figures of labeled jaws."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from monai_ext.data.readers.teeth.labels import JawLabels
from monai_ext.data.readers.teeth.mesh import Mesh
from monai_ext.data.views.teeth import compute_label_alignment, sample_jaw
from monai_ext.data.writers.teeth import TOOTH_COLORS
from monai_ext.ops.points.neighbors import nearest_neighbours
from monai_ext.ops.points.rigid import transform_points
from monai_ext.ops.teeth.arch import convert_to_tooth_indices
from monai_ext.visualize.report import best_median_worst

__all__ = ["ArchPicture", "TeethFigures"]

PIXEL_MM = 0.35
ERROR_COLOR = (0.85, 0.1, 0.1)


class ArchPicture:
    """An occlusal view of a jaw, with the incisors at the top, that can be drawn with any labels.

    Args:
        mesh: the scan.
        labels: the reference or predicted labels, which determine the pose.
        scale: millimeters per unit of `mesh`.
    """

    def __init__(self, mesh: Mesh, labels: JawLabels, scale: float = 1.0) -> None:
        vertices, pose = compute_label_alignment(mesh, labels, scale)
        surface = sample_jaw(mesh, PIXEL_MM / 2, scale)[0].moved(pose)
        vertices = transform_points(vertices, pose)
        crowns = vertices[torch.from_numpy(labels.vertices > 0), :2]
        low, high = crowns.amin(0) - 5, crowns.amax(0) + 5
        surface = surface[((surface.pos[:, :2] > low) & (surface.pos[:, :2] < high)).all(1)]
        surface = surface[surface.pos[:, 2].argsort(descending=True)]
        column, row = ((surface.pos[:, :2] - low) / PIXEL_MM).long().numpy().T
        self.shape = (row.max() + 1, column.max() + 1)
        self.pixels, highest = np.unique(row * self.shape[1] + column, return_index=True)
        visible = surface[torch.from_numpy(highest)]
        self.vertex_indices = nearest_neighbours(vertices, visible.pos, 1)[1][:, 0].numpy()
        self.shading = (0.35 + 0.65 * (visible.normal @ torch.tensor([-0.25, 0.25, 0.93])).abs()).numpy()[:, None]
        self.vertex_positions = ((vertices[:, :2] - low) / PIXEL_MM).numpy()

    def draw(self, axes: Axes, labels: np.ndarray, title: str = "") -> None:
        """Draw the teeth on `axes`, colored and annotated by `labels`, one FDI number per vertex."""
        self.paint(axes, TOOTH_COLORS[convert_to_tooth_indices(labels).clip(0)], title)
        for number in np.unique(labels[labels > 0]):
            x, y = np.median(self.vertex_positions[labels == number], axis=0)
            axes.text(x, y, str(number), ha="center", va="center", fontsize=8, fontweight="bold", clip_on=True)

    def paint(self, axes: Axes, colours: np.ndarray, title: str = "") -> None:
        """Draw the jaw on `axes` with `colours`, one RGB color per vertex."""
        image = np.ones((self.shape[0] * self.shape[1], 3))
        image[self.pixels] = (colours[self.vertex_indices] * self.shading).clip(0, 1)
        axes.imshow(image.reshape(*self.shape, 3), origin="lower")
        axes.set_title(title, fontsize=9, parse_math=False)
        axes.set_axis_off()


class TeethFigures:
    """Plot the best, median and worst jaws, and the distribution of the scores.

    Args:
        scale: millimeters per unit of the mesh files.
    """

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def __call__(self, table: Mapping[str, np.ndarray], load: Callable[[int], dict] | None) -> dict[str, Figure]:
        distribution = Figure(figsize=(7, 3), layout="constrained")
        axes = distribution.subplots()
        for name in ("tooth_iou", "miou", "identification"):
            axes.ecdf(table[name], complementary=True, label=name)
        axes.set(xlim=(0, 1.01), xlabel="score", ylabel="fraction of jaws at or above")
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        if load is None:
            return {"Scores by jaw": distribution}

        rows = best_median_worst(table["miou"], each=1)
        examples = Figure(figsize=(11, 3.2 * len(rows)), layout="constrained")
        for (row, rank_name), panels in zip(rows.items(), examples.subplots(len(rows), 3, squeeze=False), strict=True):
            item = load(row)
            target, predicted = item["label"].vertices, item["pred"].labels
            view = ArchPicture(item["mesh"], item["label"], self.scale)
            view.draw(panels[0], target, f"{rank_name}: {table['name'][row]}, reference")
            view.draw(panels[1], predicted, f"prediction: mIoU {table['miou'][row]:.2f}")
            is_error = (target != predicted) & (target >= 0)
            view.paint(panels[2], np.where(is_error[:, None], ERROR_COLOR, 0.9), "errors")
        return {"Best, median and worst jaws": examples, "Scores by jaw": distribution}
