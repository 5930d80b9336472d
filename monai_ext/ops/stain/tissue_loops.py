"""Numba kernels of `tissue_mask`. They fuse passes that would each allocate a full image in NumPy or SciPy."""

import numpy as np

from monai_ext.ops.stain.elementwise import log
from monai_ext.ops.stain.formulas import f32, has_stain_hue
from monai_ext.ops.stain.kernels import compile_kernel


@compile_kernel
def classify_hues(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three masks of (3, N) uint8 pixels: H&E hue, red, and unambiguous red ink."""
    count = rgb.shape[1]
    has_hue, is_red, is_ink = np.empty(count, np.bool_), np.empty(count, np.bool_), np.empty(count, np.bool_)
    for index in range(count):
        red = -log((f32(rgb[0, index]) + f32(1)) * f32(1 / 256))
        green = -log((f32(rgb[1, index]) + f32(1)) * f32(1 / 256))
        blue = -log((f32(rgb[2, index]) + f32(1)) * f32(1 / 256))
        stained, reddish = has_stain_hue(red, green, blue), (red < f32(0.45) * green) & (blue > f32(0.65) * green)
        has_hue[index], is_red[index], is_ink[index] = stained, reddish, reddish & ~stained & (green > f32(0.8))
    return has_hue, is_red, is_ink


@compile_kernel
def compute_cell_histograms(levels: np.ndarray, cell_size: int) -> np.ndarray:
    """Return the (rows, columns, 256) histograms of an (H, W) uint8 image in square cells of `cell_size` pixels."""
    height, width = levels.shape
    counts = np.zeros((-(-height // cell_size), -(-width // cell_size), 256), np.int32)
    for y in range(height):
        for column in range(counts.shape[1]):
            cell = counts[y // cell_size, column]
            for level in levels[y, column * cell_size : (column + 1) * cell_size]:
                cell[level] += 1
    return counts


@compile_kernel
def apply_local_thresholds(mask: np.ndarray, levels: np.ndarray, thresholds: np.ndarray, cell_size: int) -> None:
    """Clear `mask` where `levels` reach the bilinear interpolation of the `thresholds` at the cell corners."""
    for y in range(len(mask)):
        above, below, fraction = (
            thresholds[y // cell_size],
            thresholds[y // cell_size + 1],
            f32(y % cell_size / cell_size),
        )
        for column in range(thresholds.shape[1] - 1):
            left = above[column] + fraction * (below[column] - above[column])
            slope = (above[column + 1] + fraction * (below[column + 1] - above[column + 1]) - left) / f32(cell_size)
            mask_row, values = mask[y, column * cell_size : (column + 1) * cell_size], levels[y, column * cell_size :]
            for x in range(len(mask_row)):
                mask_row[x] &= f32(values[x]) < left + slope * f32(x)


@compile_kernel
def invert_small_components(mask: np.ndarray, value: bool, min_area: int) -> None:
    """Invert, in place, each 8-connected component of `value` that has fewer than `min_area` pixels."""
    height, width = mask.shape
    max_run_count = height * (width // 2 + 1)  # memory pages are committed only when written
    starts, stops, parents = (
        np.empty(max_run_count, np.int32),
        np.empty(max_run_count, np.int32),
        np.empty(max_run_count, np.int64),
    )
    first_runs, edges, run_count = np.zeros(height + 1, np.int64), np.empty(width + 2, np.int32), 0
    for y in range(height):
        row, edge_count, was_inside = mask[y], 0, False
        for x in range(width):
            if (row[x] == value) != was_inside:
                edges[edge_count], edge_count, was_inside = x, edge_count + 1, not was_inside
        edges[edge_count] = width
        above = first_runs[max(y - 1, 0)]
        for edge in range(0, edge_count, 2):
            # Union-find over runs: a root stores the negated area of its component.
            starts[run_count], stops[run_count], parents[run_count] = (
                edges[edge],
                edges[edge + 1],
                edges[edge] - edges[edge + 1],
            )
            while above < first_runs[y] and stops[above] < starts[run_count]:
                above += 1
            for other in range(above, first_runs[y]):
                if starts[other] > stops[run_count]:
                    break
                _merge_roots(parents, _find_root(parents, other), _find_root(parents, run_count))
            run_count += 1
        first_runs[y + 1] = run_count
    for y in range(height):
        for run in range(first_runs[y], first_runs[y + 1]):
            if -parents[_find_root(parents, run)] < min_area:
                mask[y, starts[run] : stops[run]] = not value


@compile_kernel
def _find_root(parents: np.ndarray, run: int) -> int:
    while parents[run] >= 0:
        run = parents[run]
    return run


@compile_kernel
def _merge_roots(parents: np.ndarray, first: int, second: int) -> None:
    if first != second:
        larger, smaller = (first, second) if parents[first] < parents[second] else (second, first)
        parents[larger] += parents[smaller]
        parents[smaller] = larger
