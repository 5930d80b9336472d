"""Conversion of images between uint8, float and optical density, and detection of stained pixels."""

import numpy as np

from monai_ext.ops.stain.elementwise import log
from monai_ext.ops.stain.formulas import blend_background, is_stained
from monai_ext.utils.arrays import Array, cast_array, get_array_module

UNIT_LEVELS = np.arange(256, dtype=np.float32) / 255


def convert_to_unit_range(rgb: Array) -> Array:
    """Convert a uint8 image to floats in [0, 1]. Other dtypes are returned unchanged."""
    xp = get_array_module(rgb)
    return xp.divide(rgb, np.float32(255)) if rgb.dtype == xp.uint8 else rgb


def convert_to_uint8(rgb: Array) -> Array:
    """Convert an image in [0, 1] to uint8. A uint8 image is returned unchanged."""
    uint8 = get_array_module(rgb).uint8
    return rgb if rgb.dtype == uint8 else cast_array((rgb * 255).round().clip(0, 255), uint8)


def compute_optical_density(rgb: Array) -> Array:
    """Return the natural-log optical density relative to pure white, in [0, log(256)]."""
    return -log((convert_to_unit_range(rgb) * 255 + 1) / 256)


def find_tissue_pixels(rgb: Array) -> Array:
    """Return the (..., H, W) mask of stained pixels in (..., 3, H, W) images."""
    return is_stained(*_split_channels(compute_optical_density(rgb)))


def preserve_background(original: Array, changed: Array) -> Array:
    """Blend `changed` back to `original` on the background. Both are (..., 3, H, W); the result is float."""
    before, after = (_split_channels(convert_to_unit_range(image)) for image in (original, changed))
    return get_array_module(original).stack(blend_background(before, after), -3)


def _split_channels(rgb: Array) -> tuple[Array, ...]:
    return tuple(get_array_module(rgb).moveaxis(rgb, -3, 0))
