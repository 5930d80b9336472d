"""Numba kernels that augment small uint8 patches, for which torch's per-call overhead exceeds the computation."""

import numpy as np
from numba import njit

from monai_ext.ops.stain.fastmath import INLINED
from monai_ext.ops.stain.formulas import f32
from monai_ext.ops.stain.kernels import compile_kernel

inlined = njit(**INLINED)


@compile_kernel
def warp_patch_bicubic(pixels: np.ndarray, affine: np.ndarray, size: int, low: int, high: int) -> np.ndarray:
    """Resample (3, H, W) `pixels` like `grid_sample` with reflection padding; round and clip to [`low`, `high`].

    `affine` (2, 3) maps the output's (x, y, 1) to the input's (x, y), both normalized to [-1, 1].
    """
    _, height, width = pixels.shape
    out = np.empty((3, size, size), np.uint8)
    for row in range(size):
        for column in range(size):
            u, v = (2 * column + 1) / size - 1, (2 * row + 1) / size - 1
            columns, column_weights = _compute_taps(affine[0, 0] * u + affine[0, 1] * v + affine[0, 2], width)
            rows, row_weights = _compute_taps(affine[1, 0] * u + affine[1, 1] * v + affine[1, 2], height)
            for channel in range(3):
                plane = pixels[channel]
                total = (
                    row_weights[0] * _interpolate_row(plane, rows[0], columns, column_weights)
                    + row_weights[1] * _interpolate_row(plane, rows[1], columns, column_weights)
                    + row_weights[2] * _interpolate_row(plane, rows[2], columns, column_weights)
                    + row_weights[3] * _interpolate_row(plane, rows[3], columns, column_weights)
                )
                out[channel, row, column] = min(max(total, f32(low)), f32(high)) + f32(0.5)
    return out


@inlined
def _interpolate_row(plane: np.ndarray, row: int, columns: tuple, weights: tuple) -> float:
    left = weights[0] * f32(plane[row, columns[0]]) + weights[1] * f32(plane[row, columns[1]])
    return left + weights[2] * f32(plane[row, columns[2]]) + weights[3] * f32(plane[row, columns[3]])


@inlined
def _compute_taps(coordinate: float, length: int) -> tuple[tuple, tuple]:
    """Return the four pixel indices around `coordinate` and their Keys cubic weights (a = -0.75, as in torch)."""
    position = ((coordinate + 1) * length - 1) / 2
    first = int(np.floor(position))
    t = f32(position - first)
    s, a = f32(1) - t, f32(-0.75)
    weights = (
        a * t * s * s,
        s * (f32(1) + t - (a + f32(2)) * t * t),
        t * (f32(1) + s - (a + f32(2)) * s * s),
        a * s * t * t,
    )
    indices = (
        _reflect_index(first - 1, length),
        _reflect_index(first, length),
        _reflect_index(first + 1, length),
        _reflect_index(first + 2, length),
    )
    return indices, weights


@inlined
def _reflect_index(index: int, length: int) -> np.uint64:
    while not 0 <= index < length:
        index = -1 - index if index < 0 else 2 * length - 1 - index
    return np.uint64(index)  # unsigned, so that Numba skips its test for negative indices


@compile_kernel
def mix_and_blur(pixels: np.ndarray, tables: np.ndarray, blur: float) -> np.ndarray:
    """Set channel c to the product of ``tables[c, k, pixels[k]]`` over k, and blend by `blur` with its 3 x 3 blur."""
    _, height, width = pixels.shape
    out, intensity, blur_weight = np.empty_like(pixels), np.empty((height + 2, width + 2), np.float32), f32(blur)
    for channel in range(3):
        red, green, blue = tables[channel, 0], tables[channel, 1], tables[channel, 2]
        for y in range(height):
            for x in range(width):
                intensity[y + 1, x + 1] = red[pixels[0, y, x]] * green[pixels[1, y, x]] * blue[pixels[2, y, x]]
            intensity[y + 1, 0], intensity[y + 1, width + 1] = intensity[y + 1, 1], intensity[y + 1, width]
        for x in range(width + 2):
            intensity[0, x], intensity[height + 1, x] = intensity[1, x], intensity[height, x]
        for y in range(height):
            sums = intensity[y] + f32(2) * intensity[y + 1] + intensity[y + 2]
            for x in range(width):
                center, mean = intensity[y + 1, x + 1], (sums[x] + f32(2) * sums[x + 1] + sums[x + 2]) / f32(16)
                out[channel, y, x] = min(max(center + blur_weight * (mean - center), f32(0)), f32(1)) * f32(255) + f32(
                    0.5
                )
    return out
