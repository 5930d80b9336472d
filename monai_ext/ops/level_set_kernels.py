"""The CPU kernels of `level_set`. They use explicit loops, which Numba compiles much faster than broadcasting."""

from typing import Any

import numba
import numpy as np

from monai_ext.ops.simd import compile_kernel, full, inline_kernel, load, sqrt, store

TILE = 16  # the SIMD vector length, in pixels of a row


@numba.njit(cache=True, nogil=True)
def compute_signed_distance(inside: np.ndarray, limit: int) -> np.ndarray:
    """Compute the Euclidean distance to the contour, positive inside. It is exact up to `limit` and clipped there."""
    height, width = inside.shape
    result = np.empty((height, width), np.float32)
    padded = np.full((2, width + 2 * limit), np.int32(limit * limit))
    min_squared = padded[1]
    for sign in (1, -1):
        # The vertical distance to the other region in each column, then the minimum over the columns within limit.
        rows = np.full((height, width), np.int32(limit))
        for y in range(height):
            for x in range(width):
                if inside[y, x] != (sign > 0):
                    rows[y, x] = 0
                elif y > 0:
                    rows[y, x] = min(limit, rows[y - 1, x] + 1)
        for y in range(height - 2, -1, -1):
            for x in range(width):
                rows[y, x] = min(rows[y, x], rows[y + 1, x] + 1)
        for y in range(height):
            for x in range(width):
                padded[0, limit + x] = min_squared[x] = rows[y, x] * rows[y, x]
            for shift in range(2 * limit + 1):
                cost, shifted = np.int32((shift - limit) ** 2), padded[0, shift:]
                for x in range(width):
                    min_squared[x] = min(min_squared[x], shifted[x] + cost)
            for x in range(width):
                if min_squared[x] > 0:
                    result[y, x] = sign * (np.sqrt(min_squared[x]) - 0.5)
    return result


@inline_kernel
def _compute_flux(step: Any, across: Any) -> Any:
    return step / sqrt(step * step + across)


@compile_kernel
def evolve_band(
    tiles: np.ndarray,
    phi: np.ndarray,
    steps: np.ndarray,
    values: np.ndarray,
    totals: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    width: int,
    iterations: int,
    window: int,
    smoothness: float,
    max_force: float,
    mean_prior_weight: float,
) -> None:
    """Evolve `phi` in place, only in `tiles`: the (row, column) of each tile whose windows overlap the band.

    The float32 maps are zero-padded from `width` to whole tiles. `steps` holds each pixel's time step, and `values`
    holds a map of ones followed by the image channels. `scratch` holds zeros: two maps for each of `values` and one
    more, each padded by the window's radius.
    """
    map_count, height, padded_width = values.shape
    radius, row_tiles = window // 2, padded_width // TILE
    # Each map weighted by the pixel's inside fraction, and its sums along the rows of the window.
    inside, row_sums, previous_phi = scratch[:map_count], scratch[map_count:-1], scratch[-1]
    for iteration in range(iterations):
        tile_count = len(tiles) if iteration else height * row_tiles
        for tile in range(tile_count):
            y, x = (tiles[tile, 0], tiles[tile, 1]) if iteration else (tile // row_tiles, tile % row_tiles * TILE)
            level = load(phi, (y, x), TILE)
            store(previous_phi, (y + 1, x + 1), level)
            inside_fraction = min(max(level * 0.5 + 0.5, 0), 1)
            for index in range(map_count):
                store(inside, (index, y, x + radius), inside_fraction * load(values, (index, y, x), TILE))
        for tile in range(tile_count):
            y, x = (tiles[tile, 0], tiles[tile, 1]) if iteration else (tile // row_tiles, tile % row_tiles * TILE)
            for index in range(map_count):
                window_sum = full(TILE, 0)
                for shift in range(window):
                    window_sum = window_sum + load(inside, (index, y, x + shift), TILE)
                store(row_sums, (index, y + radius, x), window_sum)
        for x in range(padded_width + 2):
            previous_phi[0, x], previous_phi[height + 1, x] = previous_phi[1, x], previous_phi[height, x]
        for y in range(height + 2):
            previous_phi[y, 0], previous_phi[y, width + 1] = previous_phi[y, 1], previous_phi[y, width]
        for tile in range(len(tiles)):
            y, x = tiles[tile, 0], tiles[tile, 1]
            pixel_count = max(load(totals, (0, y, x), TILE), 1)
            force = inner_scale = outer_scale = full(TILE, 0)
            for index in range(map_count):
                window_sum = full(TILE, 0)
                for shift in range(window):
                    window_sum = window_sum + load(row_sums, (index, y + shift, x), TILE)
                if index == 0:
                    inner_scale = 1 / (window_sum + mean_prior_weight)
                    outer_scale = 1 / (pixel_count - window_sum + mean_prior_weight)
                    continue
                value, total = load(values, (index, y, x), TILE), load(totals, (index, y, x), TILE)
                prior_sum = mean_prior_weight * total / pixel_count
                inner = value - (window_sum + prior_sum) * inner_scale
                outer = value - (total - window_sum + prior_sum) * outer_scale
                force = force + load(weights, (1, y, x), TILE) * outer * outer
                force = force - load(weights, (0, y, x), TILE) * inner * inner
            level = load(previous_phi, (y + 1, x + 1), TILE)
            up, down = load(previous_phi, (y, x + 1), TILE) - level, load(previous_phi, (y + 2, x + 1), TILE) - level
            left, right = load(previous_phi, (y + 1, x), TILE) - level, load(previous_phi, (y + 1, x + 2), TILE) - level
            along_x, along_y = (right - left) * (right - left) * 0.25 + 1, (down - up) * (down - up) * 0.25 + 1
            vertical_flux = _compute_flux(up, along_x) + _compute_flux(down, along_x)
            curvature = vertical_flux + _compute_flux(left, along_y) + _compute_flux(right, along_y)
            speed = min(max(force, -max_force), max_force) + smoothness * curvature
            store(phi, (y, x), level + load(steps, (y, x), TILE) / (level * level * 0.25 + 1) * speed)
