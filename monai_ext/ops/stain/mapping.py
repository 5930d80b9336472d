"""Application of a per-pixel formula to an image, with Numba or torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from monai_ext.ops.stain.pixels import convert_to_uint8, convert_to_unit_range
from monai_ext.utils.arrays import Array, get_array_module, move_to_host
from monai_ext.utils.threads import run_on_spans

MIN_PIXELS_PER_THREAD = 2**17


def map_pixels(formula: Callable[..., Any], rgb: Array, parameters: np.ndarray) -> Array:
    """Apply a function of `formulas` to a (3, ...) image: in one Numba pass on the CPU, otherwise with torch.

    If `parameters` has shape (B, 3, 4), `rgb` has shape (3, B, H, W), and each tile has a separate affine map.
    """
    xp = get_array_module(rgb)
    if parameters.ndim == 3:
        matrices = xp.asarray(parameters.astype(np.float32), device=rgb.device)
        return _map_with_torch(formula, rgb, matrices.flatten(1).T[..., None, None])
    coefficients = tuple(parameters.astype(np.float32).flat)
    if xp is not np and (not rgb.is_cpu or rgb.requires_grad):
        return _map_with_torch(formula, rgb, coefficients)
    from monai_ext.ops.stain.kernels import compile_pixel_loop

    pixels = np.ascontiguousarray(move_to_host(rgb)).reshape(3, -1)
    result = np.empty_like(pixels)
    white, rounding = np.array((255, 0.5) if pixels.dtype == np.uint8 else (1, 0), np.float32)
    kernel = partial(compile_pixel_loop(formula), pixels, coefficients, white, rounding, result)
    run_on_spans(kernel, pixels.shape[1], MIN_PIXELS_PER_THREAD)
    return result.reshape(rgb.shape) if xp is np else xp.from_numpy(result.reshape(rgb.shape))


def _map_with_torch(formula: Callable[..., Any], rgb: Array, parameters: Any) -> Array:
    import torch

    mapped = torch.stack(formula(convert_to_unit_range(rgb).unbind(), parameters))
    return convert_to_uint8(mapped) if rgb.dtype == torch.uint8 else mapped
