"""Extract lesions from a heatmap or mask, and measure them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import pdist

from monai_ext.data import SlideHeatmap

__all__ = ["Lesion", "find_lesions"]

CONNECTIVITY = np.ones((3, 3))


@dataclass(frozen=True)
class Lesion:
    """A connected component of tumor cells.

    Attributes:
        score: the highest mean probability of a 3 x 3 neighborhood, so that an isolated cell scores low.
        point: the level-0 (y, x) position of that maximum.
        diameter_mm: the maximum diameter.
        area_mm2: the total area of its cells.
        window: its bounding box, as row and column slices of the grid.
        cells: its mask within `window`.
        fine_cells: its refined mask within `window`, with several elements per cell, or None. If present, it is the
            source of the diameter, the area and the polygon.
    """

    score: float
    point: tuple[float, float]
    diameter_mm: float
    area_mm2: float
    window: tuple[slice, slice]
    cells: np.ndarray
    fine_cells: np.ndarray | None = None

    def outline(self, heatmap: SlideHeatmap) -> Any:
        """Return the polygon, with holes, as a Shapely geometry in level-0 (x, y) pixels relative to the origin."""
        import shapely

        mask = self.cells if self.fine_cells is None else self.fine_cells
        factor = len(mask) // len(self.cells)
        edges = np.diff(mask.astype(np.int8), axis=1, prepend=0, append=0)
        (rows, starts), (_, stops) = np.nonzero(edges == 1), np.nonzero(edges == -1)
        runs = shapely.union_all(shapely.box(starts, rows, stops, rows + 1)).simplify(0)
        corner = [part.start for part in self.window[::-1]]
        scaled = shapely.transform(runs, lambda points: ((points / factor + corner) * heatmap.step[::-1]).round(2))
        clipped = scaled.intersection(shapely.box(0, 0, *heatmap.slide_shape[::-1]))
        return shapely.transform(clipped, lambda points: points - heatmap.origin[::-1])


def find_lesions(heatmap: SlideHeatmap, threshold: float = 0.5, ranking: np.ndarray | None = None) -> list[Lesion]:
    """Return the connected components above `threshold`, sorted by descending score.

    Args:
        heatmap: the tumor probabilities and their grid.
        threshold: the tumor probability above which a cell belongs to a lesion.
        ranking: the probabilities from which scores are computed; by default those of `heatmap`.
    """
    scores = compute_local_scores(heatmap.tumor if ranking is None else ranking)
    labels, _ = ndimage.label(heatmap.tumor > threshold, CONNECTIVITY)
    lesions = []
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        cells = labels[window] == label
        lesion_scores = np.where(cells, scores[window], -1)
        peak = np.add(np.unravel_index(lesion_scores.argmax(), lesion_scores.shape), [part.start for part in window])
        y, x = np.minimum((peak + 0.5) * heatmap.step, np.subtract(heatmap.slide_shape, 1)).tolist()
        area = float(cells.sum() * heatmap.cell_um.prod() / 1e6)
        diameter = measure_diameter_mm(cells, heatmap.cell_um)
        lesions.append(Lesion(float(lesion_scores.max()), (y, x), diameter, area, window, cells))
    return sorted(lesions, key=lambda lesion: -lesion.score)


def compute_local_scores(probabilities: np.ndarray) -> np.ndarray:
    """Return the mean of each cell's 3 x 3 neighborhood."""
    return ndimage.uniform_filter(probabilities, 3, mode="nearest").clip(0, 1)


def measure_max_diameter_mm(mask: np.ndarray, cell_um: Sequence[float] | np.ndarray) -> float:
    """Return the maximum diameter among the connected components of `mask`, or 0 if it is empty."""
    labels, _ = ndimage.label(mask, CONNECTIVITY)
    windows = enumerate(ndimage.find_objects(labels), 1)
    return max((measure_diameter_mm(labels[window] == label, cell_um) for label, window in windows), default=0.0)


def measure_diameter_mm(cells: np.ndarray, cell_um: Sequence[float] | np.ndarray) -> float:
    """Return the maximum distance between the centers of a connected component's `cells`, plus one cell size."""
    rows, last = np.flatnonzero(cells.any(1)), cells.shape[1] - 1
    ends = [np.column_stack([rows, end]) for end in (cells[rows].argmax(1), last - cells[rows, ::-1].argmax(1))]
    return float(pdist(np.concatenate(ends) * cell_um).max() + np.mean(cell_um)) / 1000
