"""The ion images of a run's markers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from monai_ext.data import LazySpectra, to_pixel_map
from monai_ext.data.writers.spectra_maps import colorize_intensities

__all__ = ["plot_marker_images"]

COLUMNS, CELL_HEIGHT = 7, 1.22  # a cell is 1 wide


def plot_marker_images(markers: Sequence[Mapping[str, Any]], spectra: LazySpectra) -> Figure:
    """Plot the preprocessed intensity of each row of `find_markers` in `spectra`, or in their middle section in 3D."""
    from monai_ext.ops.spectra.loops import sum_ranges

    sections = spectra.coordinates[:, 2]
    spectra = spectra.select(np.flatnonzero(sections == np.sort(sections)[len(sections) // 2]))
    centers = spectra.axis.centres
    starts = centers.searchsorted([row["from_mz"] for row in markers])
    stops = centers.searchsorted([row["to_mz"] for row in markers], "right")
    blocks = (spectra.read(chunk)[:, 0].cpu().contiguous().numpy() for chunk in spectra.chunks())
    intensities = np.concatenate([sum_ranges(block, starts, stops) for block in blocks])
    images = to_pixel_map(intensities, spectra.coordinates - spectra.coordinates.min(0) + 1)
    row_count = -(-len(markers) // COLUMNS)
    figure = Figure(figsize=(11, CELL_HEIGHT * 11 / COLUMNS * row_count))
    axes = figure.add_axes((0, 0, 1, 1))  # one for all images, because each further one slows the report
    height, width = 0.92 * np.array(images.shape[1:]) / max(images.shape[1:])
    for index, (row, image) in enumerate(zip(markers, images, strict=True)):
        x, y = index % COLUMNS + 0.5, (index // COLUMNS + 1) * CELL_HEIGHT - 1
        extent = x - width / 2, x + width / 2, y + height, y
        axes.imshow(colorize_intensities(image), interpolation="nearest", extent=extent)
        title = f"m/z {row['mz']:.2f}\nhigher in {row['higher_in']}"
        axes.text(x, y - 0.02, title, fontsize=8, ha="center", va="bottom", parse_math=False)
    axes.set(xlim=(0, COLUMNS), ylim=(row_count * CELL_HEIGHT, 0))
    axes.set_axis_off()
    return figure
