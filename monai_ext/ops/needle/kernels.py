"""Numba kernels that sample volumes and render echoes into them.

`interpolate_grids` computes the coordinates of its affine grids itself, whereas SciPy and torch need them as arrays.
"""

import math
from typing import Any

import numba
import numpy as np

LN2 = math.log(2)
SHADOW_FADE_MM = 30.0
compile_kernel = numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


@compile_kernel
def interpolate_grids(volume: np.ndarray, origins: np.ndarray, steps: np.ndarray, result: np.ndarray) -> None:
    """Fill ``result[n, i, j, k]`` with the volume at ``origins[n] + (i, j, k) @ steps[n]``, or 0 outside it."""
    size_x, size_y, size_z = volume.shape
    values, zero, half = volume.ravel(), np.float32(0), np.float32(0.5)
    last_x, last_y, last_z = np.float32(size_x - 1), np.float32(size_y - 1), np.float32(size_z - 1)
    count = result.shape[2] * result.shape[3]
    # Cell indices are computed in a separate loop, which is SIMD-vectorized because it has no gathers.
    rows, columns = np.divmod(np.arange(count), result.shape[3])
    j, k = rows.astype(np.float32), columns.astype(np.float32)
    fractions, cells = np.empty((3, count), np.float32), np.empty(count, np.int32)
    next_x, next_y = np.uint64(size_y * size_z * (size_x > 1)), np.uint64(size_z * (size_y > 1))
    next_z = np.uint64(size_z > 1)
    for n in range(result.shape[0]):
        (x_j, y_j, z_j), (x_k, y_k, z_k) = steps[n, 1], steps[n, 2]
        for i in range(result.shape[1]):
            start_x, start_y, start_z = origins[n] + np.float32(i) * steps[n, 0]
            for p in range(count):
                x, y, z = start_x + j[p] * x_j + k[p] * x_k, start_y + j[p] * y_j + k[p] * y_k, start_z + j[p] * z_j
                z += k[p] * z_k
                in_x, in_y, in_z = min(max(x, zero), last_x), min(max(y, zero), last_y), min(max(z, zero), last_z)
                a, b = np.int32(max(min(in_x, last_x - half), zero)), np.int32(max(min(in_y, last_y - half), zero))
                c = np.int32(max(min(in_z, last_z - half), zero))
                fractions[0, p], fractions[1, p], fractions[2, p] = (
                    in_x - np.float32(a),
                    in_y - np.float32(b),
                    in_z - np.float32(c),
                )
                is_outside = max(abs(x - in_x), abs(y - in_y), abs(z - in_z)) > half
                cells[p] = -1 if is_outside else (a * size_y + b) * size_z + c
            plane = result[n, i].ravel()
            for p in range(count):
                if cells[p] < 0:
                    plane[p] = 0
                    continue
                near = np.uint64(cells[p])
                far, y, z = near + next_x, fractions[1, p], fractions[2, p]
                front = _interpolate_linearly(
                    _lerp_edge(values, near, next_z, z), _lerp_edge(values, near + next_y, next_z, z), y
                )
                back = _interpolate_linearly(
                    _lerp_edge(values, far, next_z, z), _lerp_edge(values, far + next_y, next_z, z), y
                )
                plane[p] = _interpolate_linearly(front, back, fractions[0, p])


@compile_kernel
def _interpolate_linearly(first: Any, second: Any, fraction: float) -> float:
    return first + fraction * (second - first)


@compile_kernel
def _lerp_edge(values: np.ndarray, start: np.uint64, step: np.uint64, fraction: float) -> float:
    return _interpolate_linearly(np.float32(values[start]), np.float32(values[start + step]), fraction)


@compile_kernel
def _apply_smoothstep(value: float) -> float:
    """Map [-1, 1] to [0, 1] with a smoothstep, clamped outside that range."""
    fraction = min(max(0.5 + 0.5 * value, 0.0), 1.0)
    return fraction * fraction * (3 - 2 * fraction)


@compile_kernel
def _compute_row_origin(to_local: np.ndarray, i: int, j: int) -> tuple[float, float, float]:
    return (
        to_local[0, 0] * i + to_local[0, 1] * j + to_local[0, 3],
        to_local[1, 0] * i + to_local[1, 1] * j + to_local[1, 3],
        to_local[2, 0] * i + to_local[2, 1] * j + to_local[2, 3],
    )


@compile_kernel
def draw_needle(volume: np.ndarray, to_local: np.ndarray, visibility: np.ndarray, parameters: np.ndarray) -> None:
    """Add a needle's echo, reverberation and shadow in place. `NeedleSimulator.draw_needle` builds `parameters`.

    `to_local` maps voxels to mm along the needle, away from the probe, and laterally.
    """
    length, bow_axial, bow_lateral, half_axial, half_lateral, edge_exponent, hollow, slant, rounded = parameters[:9]
    level, amplitude, opacity, speckle, shadow, reverberation, pitch = parameters[9:]
    last, blur = len(visibility) - 1, 0.5 * (half_axial + half_lateral)
    for i in range(volume.shape[0]):
        for j in range(volume.shape[1]):
            row = _compute_row_origin(to_local, i, j)
            for k in range(volume.shape[2]):
                along = row[0] + k * to_local[0, 2]
                bend = 4 * along * (length - along) / length**2
                lateral = (row[2] + k * to_local[2, 2] - bend * bow_lateral) / half_lateral
                if abs(lateral) > 2.7:
                    continue
                axial = row[1] + k * to_local[1, 2] - bend * bow_axial
                value = tissue = volume[i, j, k]
                if axial > 0 and tissue > 0:
                    source = along - slant * axial  # where the beam through this voxel intersects the needle
                    occlusion = _apply_smoothstep(min(source, length - source) / blur) * _apply_smoothstep(
                        axial / half_axial - 1.5
                    )
                    if occlusion > 0:
                        occlusion *= math.exp(-LN2 * lateral * lateral)
                        value *= 1 - shadow * occlusion * math.exp(-axial / SHADOW_FADE_MM)
                        echo_order = max(1, round(axial / pitch))
                        echo = (
                            math.exp(-LN2 * ((axial - echo_order * pitch) / (0.3 * pitch)) ** 2)
                            * reverberation**echo_order
                        )
                        value += (
                            amplitude * occlusion * echo * visibility[min(max(int(source / length * last), 0), last)]
                        )
                squared = lateral * lateral + (axial / half_axial) ** 2
                end_distance = min(along, length - along) / blur
                if rounded:
                    squared += min(end_distance, 0.0) ** 2
                if squared < 7.3 and (rounded or end_distance > -1):
                    coverage = math.exp(-LN2 * squared**edge_exponent) * (
                        1.0 if rounded else _apply_smoothstep(end_distance)
                    )
                    coverage *= 1 - hollow * math.exp(-6 * (axial / half_axial) ** 2)
                    coverage *= visibility[min(max(int(along / length * last), 0), last)]
                    echo = amplitude * (1 + speckle * (min(tissue / level, 2.0) - 1))
                    value += coverage * echo + min(coverage, 1.0) * opacity * (level - value)
                volume[i, j, k] = value


@compile_kernel
def draw_sheet(volume: np.ndarray, to_local: np.ndarray, parameters: np.ndarray) -> None:
    """Add a curved elliptical sheet in place. `to_local` maps voxels to mm along its normal, length and width."""
    half_thickness, half_length, half_width, curve_along, curve_across, amplitude, level, shadow, ripple = parameters
    for i in range(volume.shape[0]):
        for j in range(volume.shape[1]):
            row = _compute_row_origin(to_local, i, j)
            for k in range(volume.shape[2]):
                along, side = row[1] + k * to_local[1, 2], row[2] + k * to_local[2, 2]
                squared_radius = (along / half_length) ** 2 + (side / half_width) ** 2
                depth = (row[0] + k * to_local[0, 2] - curve_along * along**2 - curve_across * side**2) / half_thickness
                if squared_radius > 1.5 or depth < -2.7 or (depth > 2.7 and shadow == 0) or volume[i, j, k] <= 0:
                    continue
                coverage, tissue = _apply_smoothstep(2 * (1 - squared_radius)), volume[i, j, k]
                value = tissue * (1 - shadow * coverage * _apply_smoothstep(0.5 * depth - 0.5))
                if depth < 2.7:
                    modulation = 1 + 0.35 * math.sin(ripple * along + 2 * math.sin(0.8 * ripple * side))
                    speckle = 0.5 + 0.5 * min(tissue / level, 2.0)
                    value += amplitude * coverage * modulation * speckle * math.exp(-LN2 * depth * depth)
                volume[i, j, k] = value


@compile_kernel
def draw_tube(volume: np.ndarray, points: np.ndarray, radii: np.ndarray, amplitudes: np.ndarray) -> None:
    """Add a Gaussian tube in place, through closely spaced (N, 3) `points` with half widths `radii`, both in voxels."""
    echo = np.zeros_like(volume)
    for n in range(len(points)):
        x, y, z = points[n]
        extent = 2.5 * radii[n]
        for i in range(max(int(x - extent) + 1, 0), min(int(x + extent) + 1, volume.shape[0])):
            for j in range(max(int(y - extent) + 1, 0), min(int(y + extent) + 1, volume.shape[1])):
                for k in range(max(int(z - extent) + 1, 0), min(int(z + extent) + 1, volume.shape[2])):
                    if volume[i, j, k] > 0:
                        squared = ((i - x) ** 2 + (j - y) ** 2 + (k - z) ** 2) / radii[n] ** 2
                        echo[i, j, k] = max(echo[i, j, k], amplitudes[n] * math.exp(-LN2 * squared))
    volume += echo
