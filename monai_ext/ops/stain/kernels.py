"""Numba pixel kernels, which make Macenko's method at least 9x faster than torchstain's (see docs/speed.md).

Import this module lazily, because Numba is slow to import. The kernels do not use Numba's threading layers, because
some are not fork-safe, and DataLoader workers are forked.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from monai_ext.ops.stain import class_formulas, fastmath, formulas, pixels
from monai_ext.ops.stain.fastmath import INLINED, f32
from monai_ext.utils.numba_cache import create_compiler

_DENSITY = pixels.compute_optical_density(pixels.UNIT_LEVELS)
compile_kernel = create_compiler(class_formulas, fastmath, formulas, pixels)

for _module in (formulas, class_formulas):
    for _, _formula in inspect.getmembers(_module, inspect.isfunction):
        if _formula.__module__ == _module.__name__:
            register_jitable(**INLINED)(_formula)


@cache
def compile_pixel_loop(formula: Callable[..., Any]) -> Callable[..., None]:
    """Compile a kernel that applies `formula` to the range `span` of (3, N) pixels with the white level `white`."""

    def map_colors(rgb: np.ndarray, parameters: Any, white: Any, rounding: Any, out: np.ndarray, span: Any) -> None:
        for index in range(np.uint64(span[0]), np.uint64(span[1])):  # a signed index would prevent vectorization
            color = (f32(rgb[0, index]) / white, f32(rgb[1, index]) / white, f32(rgb[2, index]) / white)
            red, green, blue = formula(color, parameters)
            out[0, index] = red * white + rounding
            out[1, index] = green * white + rounding
            out[2, index] = blue * white + rounding

    return compile_kernel(map_colors, formula.__name__)


@compile_kernel
def collect_stained_pixels(rgb: np.ndarray, level_scale: int, step: int, visit_count: int, count: int) -> np.ndarray:
    """Traverse (3, N) pixels cyclically with stride `step`, and return the first `count` stained ones as uint8."""
    sample = np.empty((3, count), np.uint8)
    sample_count, index = 0, 0
    for _ in range(visit_count):
        red = np.uint8(rgb[0, index] * level_scale + 0.5)
        green = np.uint8(rgb[1, index] * level_scale + 0.5)
        blue = np.uint8(rgb[2, index] * level_scale + 0.5)
        sample[0, sample_count], sample[1, sample_count], sample[2, sample_count] = red, green, blue
        sample_count += formulas.is_stained(_DENSITY[red], _DENSITY[green], _DENSITY[blue])
        if sample_count == count:
            break
        index += step
        if index >= rgb.shape[1]:
            index -= rgb.shape[1]
    return sample[:, :sample_count].copy()


@compile_kernel
def factorize_sparse(density: np.ndarray, initial_stains: np.ndarray, sparsity: float, iterations: int) -> np.ndarray:
    """Find non-negative unit (3, 2) stains S that minimize |density - S C|^2 / 2 + sparsity |C|_1 over C >= 0."""
    stains = initial_stains.astype(f32)
    zero, penalty = f32(0), f32(sparsity)
    for _ in range(iterations):
        h0, h1, h2, e0, e1, e2 = stains[0, 0], stains[1, 0], stains[2, 0], stains[0, 1], stains[1, 1], stains[2, 1]
        cosine = h0 * e0 + h1 * e1 + h2 * e2
        if cosine > 0.9999:
            break
        inverse = f32(1) / (f32(1) - cosine * cosine)
        he = hr = hg = hb = er = eg = eb = zero
        for index in range(density.shape[1]):
            red, green, blue = density[0, index], density[1, index], density[2, index]
            # With two unknowns the lasso has a closed form: clip one, then solve for each given the other.
            along_h, along_e = h0 * red + h1 * green + h2 * blue - penalty, e0 * red + e1 * green + e2 * blue - penalty
            e = max((along_e - cosine * along_h) * inverse, zero)
            h = max(along_h - cosine * e, zero)
            e = max(along_e - cosine * h, zero)
            he += h * e
            hr, hg, hb = hr + h * red, hg + h * green, hb + h * blue
            er, eg, eb = er + e * red, eg + e * green, eb + e * blue
        _set_unit_column(stains, 0, hr - he * e0, hg - he * e1, hb - he * e2)
        _set_unit_column(stains, 1, er - he * stains[0, 0], eg - he * stains[1, 0], eb - he * stains[2, 0])
    return stains.astype(np.float64)


@compile_kernel
def _set_unit_column(stains: np.ndarray, column: int, red: float, green: float, blue: float) -> None:
    red, green, blue = max(red, 0), max(green, 0), max(blue, 0)
    length = np.sqrt(red * red + green * green + blue * blue)
    if length > 0:  # otherwise this stain's concentration is 0 in every pixel
        stains[0, column], stains[1, column], stains[2, column] = red / length, green / length, blue / length
