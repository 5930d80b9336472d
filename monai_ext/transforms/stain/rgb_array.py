"""Conversion of color images to uint8 or unit-range float32 batches, and back to their original representation."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from monai_ext.data.readers.color_images import read_single_image, read_white_level
from monai_ext.ops.stain.pixels import convert_to_uint8, convert_to_unit_range
from monai_ext.utils.arrays import Array, cast_array, get_array_module
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath

RANGE_TOLERANCE = 0.25  # fraction of the range; resampling and noise produce values slightly outside it


class RGBArray:
    """A validated channel-first RGB or RGBA image, or a batch of them. For a NumPy array, torch is not imported.

    Args:
        img: a NumPy array or a tensor.
        max_value: the white level, or None to infer it from the data.
        is_channel_first: whether the layout is known, so that a width of 3 or 4 is not rejected as ambiguous.

    Attributes:
        image: `img`, unchanged.
        batch: a (B, 3, H, W) array on the input's device, uint8 or float32 in [0, 1]. Transparent and non-finite
            pixels are white. It may share memory with `img`, so it must not be modified.
    """

    def __init__(self, img: Any, max_value: float | None = None, is_channel_first: bool = False) -> None:
        array = self._unwrap_image(img)
        _check_layout(tuple(array.shape), is_channel_first)
        self.image = img
        self._original = array[None] if array.ndim == 3 else array
        self.batch, self._white = _convert_batch(self._original, max_value)

    @classmethod
    def read(cls, path: StrPath, max_value: float | None = None) -> Self:
        """Read and validate an RGB or RGBA image file with the white level `max_value`, by default the file's."""
        pixels = read_single_image(path)
        try:
            return cls(pixels, max_value or read_white_level(path, pixels), is_channel_first=True)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    @property
    def tiles(self) -> list[Array]:
        """The (3, H, W) images of `batch`."""
        return list(self.batch)

    def map(self, function: Callable[[Array], Array]) -> Any:
        """Apply `function` to each tile, and restore the input's type, range, alpha channel and metadata."""
        return self.map_batch(lambda batch: stack_tiles([function(tile) for tile in batch]))

    def map_batch(self, function: Callable[[Array], Array]) -> Any:
        """Like `map`, but call `function` once on the whole `batch`."""
        original, xp = self._original, get_array_module(self._original)
        result = _restore_dtype(function(self.batch), original.dtype, self._white)
        if original.shape[1] == 4:
            alpha = original[:, 3:]
            alpha = xp.nan_to_num(alpha, nan=0, posinf=0, neginf=0) if _is_floating(original.dtype) else alpha
            result = xp.concatenate([result, alpha], 1)
        if xp is np:
            return self._wrap_batch(result.copy() if np.may_share_memory(result, original) else result)
        return self._wrap_batch(result.clone() if result.data_ptr() == original.data_ptr() else result)

    def wrap_tiles(self, results: list[Array]) -> Any:
        """Convert one result per tile to the input's array type and batch layout, with its metadata."""
        return self._wrap_batch(stack_tiles(results))

    def _unwrap_image(self, img: Any) -> Array:
        return np.require(img, img.dtype.newbyteorder("="), ["C", "W"]) if isinstance(img, np.ndarray) else img

    def _wrap_batch(self, batch: Array) -> Any:
        return batch[0] if self.image.ndim == 3 else batch


def stack_tiles(tiles: list[Array]) -> Array:
    """Stack `tiles` into a batch; a single tile is not copied. A mix of uint8 and float tiles becomes float."""
    if len(tiles) == 1:
        return tiles[0][None]
    return get_array_module(tiles[0]).stack(
        tiles if len({tile.dtype for tile in tiles}) == 1 else [convert_to_unit_range(tile) for tile in tiles]
    )


def _check_layout(shape: tuple[int, ...], is_channel_first: bool) -> None:
    has_leading_channels = len(shape) in (3, 4) and shape[-3] in (3, 4)
    has_trailing_channels = len(shape) in (3, 4) and shape[-1] in (3, 4) and not is_channel_first
    if has_leading_channels and not has_trailing_channels and 0 not in shape:
        return
    if has_leading_channels and has_trailing_channels:
        cause = "is ambiguous: its channels could be first or last"
    elif has_trailing_channels:
        cause = "is channel-last: move the channels first, as EnsureChannelFirst does"
    elif len(shape) == 2 or (len(shape) in (3, 4) and shape[-3] in (1, 2)):
        cause = "is grayscale, but color is required"
    else:
        cause = "is not an RGB image"
    raise InputError(f"image shape {shape} {cause}; expected (3, H, W) or (B, 3, H, W), or 4 channels with alpha")


def _convert_batch(batch: Array, max_value: float | None) -> tuple[Array, Any]:
    """Return `batch` as uint8 or unit-range float32, and its white level: a scalar, or a tensor with one per image."""
    has_alpha, xp = batch.shape[1] == 4, get_array_module(batch)
    if batch.dtype == xp.uint8 and max_value in (None, 255):
        is_opaque = not has_alpha or batch[:, 3].min() == 255
        return (batch[:, :3] if is_opaque else convert_to_uint8(_composite_on_white(convert_to_unit_range(batch)))), 255
    if not _get_dtype_name(batch.dtype).startswith(("int", "uint", "float", "bfloat")):
        raise InputError(f"expected integer or floating-point pixel values, got {batch.dtype}")
    values, is_finite = cast_array(batch, xp.float32), None
    ranges = _measure_ranges(values)
    if not np.isfinite(ranges).all():
        is_finite = xp.isfinite(values).all(axis=1, keepdims=True)
        ranges = _measure_ranges(xp.where(is_finite, values, 0))
    whites = [_resolve_white_level(batch.dtype, low, high, max_value) for low, high in ranges]
    white = whites[0]
    if len(set(whites)) > 1:
        white = xp.asarray(whites, dtype=xp.float32, device=values.device)[:, None, None, None]
    if set(whites) != {1}:
        values = values / white
    if any(low < 0 or high > limit for (low, high), limit in zip(ranges, whites, strict=True)):
        values = values.clip(0, 1)
    if is_finite is not None:
        values = xp.where(is_finite, values, 1)
    return (_composite_on_white(values) if has_alpha else values), white


def _measure_ranges(batch: Array) -> list[list[float]]:
    """Return the minimum and maximum of each image, with one device synchronization."""
    xp = get_array_module(batch)
    return xp.stack([xp.amin(batch, (1, 2, 3)), xp.amax(batch, (1, 2, 3))], 1).tolist()


def _resolve_white_level(dtype: Any, low: float, high: float, max_value: float | None) -> float:
    white = max_value or _infer_white_level(dtype, high)
    if white is None or low < -RANGE_TOLERANCE * white or high > (1 + RANGE_TOLERANCE) * white:
        raise InputError(
            f"{dtype} values range from {low:g} to {high:g}; expected 0 to {max_value or '1, or 0 to 255'}. "
            "Apply stain transforms before standardizing intensities, or set max_value for another range"
        )
    return white


def _infer_white_level(dtype: Any, high: float) -> float | None:
    if _is_floating(dtype) and high <= 1 + RANGE_TOLERANCE:
        return 1
    if _is_floating(dtype) and high < 10 and not high.is_integer():
        return None  # more likely rescaled or standardized than nearly black
    if _get_dtype_name(dtype) == "uint16" and high > 255:
        return 65535 if high > 4095 else None  # ambiguous: 12-bit data, or a very dark 16-bit image
    return 255


def _composite_on_white(rgba: Array) -> Array:
    return 1 - (1 - rgba[:, :3]) * rgba[:, 3:]


def _restore_dtype(rgb: Array, dtype: Any, white: Any) -> Array:
    xp, is_scalar = get_array_module(rgb), np.isscalar(white)
    if dtype == xp.uint8 and is_scalar and white == 255:
        return convert_to_uint8(rgb)
    values = convert_to_unit_range(rgb) if is_scalar and white == 1 else convert_to_unit_range(rgb) * white
    return cast_array(values if _is_floating(dtype) else values.round().clip(0, xp.iinfo(dtype).max), dtype)


def _get_dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _is_floating(dtype: Any) -> bool:
    return "float" in _get_dtype_name(dtype)
