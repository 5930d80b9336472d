"""The Numba kernel that finds pixels of nuclei by their shape. Import it lazily, because Numba is slow to import."""

import numpy as np

from monai_ext.ops.stain import formulas
from monai_ext.ops.stain.kernels import compile_kernel
from monai_ext.ops.stain.tissue_mask import DENSITIES

MIN_CHORD, MAX_CHORD = 3, 64  # pixels; lymphocytes at 10x to tumor nuclei at 40x
MAX_CHORD_RATIO = 2.5


@compile_kernel
def collect_nucleus_pixels(rgb: np.ndarray, red_threshold: float, step: int) -> np.ndarray:
    """Probe a (3, H, W) uint8 image on a grid of `step`, and return the (3, N) stained pixels in compact dark regions.

    A region is compact at a pixel if its horizontal, vertical and diagonal chords through it have similar lengths.
    That holds inside an ellipse, but not in a fiber, a fold or a speck.
    """
    red, height, width = rgb[0], rgb.shape[1], rgb.shape[2]
    sample, count = np.empty((3, (height // step + 1) * (width // step + 1)), np.uint8), 0
    for row in range(0, height, step):
        for column in range(0, width, step):
            if red[row, column] >= red_threshold or not formulas.is_stained(
                DENSITIES[red[row, column]], DENSITIES[rgb[1, row, column]], DENSITIES[rgb[2, row, column]]
            ):
                continue
            shortest, longest = np.inf, 0.0
            for row_step, column_step in ((0, 1), (1, 0), (1, 1), (1, -1)):
                length = 1
                for sign in (-1, 1):
                    y, x = row + sign * row_step, column + sign * column_step
                    while length <= MAX_CHORD and 0 <= y < height and 0 <= x < width and red[y, x] < red_threshold:
                        y, x, length = y + sign * row_step, x + sign * column_step, length + 1
                chord = length * np.sqrt(row_step**2 + column_step**2)
                shortest, longest = min(shortest, chord), max(longest, chord)
            if shortest >= MIN_CHORD and longest <= min(MAX_CHORD, MAX_CHORD_RATIO * shortest):
                for channel in range(3):
                    sample[channel, count] = rgb[channel, row, column]
                count += 1
    return sample[:, :count].copy()
