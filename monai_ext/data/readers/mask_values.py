"""Decode the pixels of a mask file to integer values: gray levels, colors, and soft edges."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

from monai_ext.data.readers.images import TIFF_EXTENSIONS
from monai_ext.data.readers.scans import Scan, decode_scan, is_volume_file
from monai_ext.data.readers.segments import Color
from monai_ext.utils.errors import InputError, reading

RGB_OFFSET = 1 << 24  # added to a packed RGB color to distinguish it from gray values
JPEG_NOISE = 32  # gray levels
MAX_UNCHECKED_VALUES = 32
CHUNK_PIXELS = 2**20


def decode_mask_file(path: Path) -> Scan:
    """Decode the colors of a 2D palette image, and the stored values of any other mask, which viewers may invert."""
    reads_stored_values = is_volume_file(path)
    if path.suffix.lower() in TIFF_EXTENSIONS:
        with reading(path, "an image"), tifffile.TiffFile(path) as file:
            reads_stored_values = file.pages.first.photometric != tifffile.PHOTOMETRIC.PALETTE
    return decode_scan(path, palette_indices=reads_stored_values)


def decode_mask_values(mask: Scan) -> np.ndarray:
    """Convert the channels of a gray or RGB `mask` to one integer per pixel."""
    values = mask.values
    if not mask.grid and len(values) in (2, 4):
        colors, opaque = values[:-1], values[-1] > values[-1].max() / 2
        # Black strokes on a transparent layer encode the foreground in the alpha channel only.
        values = colors * opaque if (colors * opaque).any() else opaque[None].astype(np.uint8)
    if len(values) == 3 and values.dtype == np.uint8 and mask.grid.get("components", True):
        if Scan(mask.path, values).channels == 1:
            return values[0]
        red, green, blue = values.astype(np.int32)
        return np.where((red == green) & (green == blue), red, RGB_OFFSET + (red << 16) + (green << 8) + blue)
    if Scan(mask.path, values, grid=mask.grid).channels != 1:
        raise InputError(
            f"{mask.path}: expected 1 channel of class values or a binary channel per class, "
            f"got {len(values)} channels with other values"
        )
    return convert_to_integers(values[0], mask.path)


def convert_to_integers(values: np.ndarray, path: Path) -> np.ndarray:
    """Return `values` as integers, and reject fractional and negative ones."""
    if values.dtype.kind == "f":
        is_foreground = values != 0  # usually sparse, so the copies are small
        foreground = np.nan_to_num(values[is_foreground])
        if np.abs(foreground - foreground.round()).max(initial=0) > 0.01:  # tolerates NIfTI scaling error
            raise InputError(f"{path}: expected integer mask values, got fractional values")
        values = np.zeros_like(values, np.int32)
        values[is_foreground] = foreground.round()
    if values.min() < 0:
        raise InputError(f"{path}: expected non-negative mask values, got {values.min()}")
    return values


def count_values(mask: np.ndarray) -> dict[int, int]:
    """Count the pixels of each nonzero value in `mask`."""
    flat = mask.ravel("K")  # memory order avoids a copy, since volume files are not in C order
    values, counts = np.unique(flat[flat != 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def replace_values(mask: np.ndarray, replacements: Mapping[int, int], dtype: np.dtype | type) -> np.ndarray:
    """Replace each nonzero value of `mask`, all of which `replacements` must contain, in one pass."""
    keys = np.array(sorted(replacements), mask.dtype)
    targets = np.array([replacements[key] for key in keys.tolist()], dtype)
    result: np.ndarray = np.zeros_like(mask, dtype)
    axes = np.argsort(result.strides)[::-1]  # memory order
    source, target = mask.transpose(axes), result.transpose(axes)
    step = 1 + CHUNK_PIXELS // source[0].size
    for rows in (slice(start, start + step) for start in range(0, len(source), step)):
        is_foreground = source[rows] != 0
        target[rows][is_foreground] = targets[keys.searchsorted(source[rows][is_foreground])]
    return result


def is_color_value(value: int) -> bool:
    """Return whether a mask value is a packed RGB color."""
    return RGB_OFFSET <= value < 2 * RGB_OFFSET


def pack_color(color: Color) -> int:
    """Return the mask value of the pixels that have `color`."""
    red, green, blue = color
    return red if red == green == blue else RGB_OFFSET + (red << 16) + (green << 8) + blue


def unpack_color(value: int) -> Color:
    """Return the color of a packed RGB value or of a gray level."""
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if is_color_value(value) else (value, value, value)


def format_mask_value(value: int) -> str:
    """Format a mask value as a number, or as a hexadecimal color if it is a packed RGB value."""
    return f"rgb_{value - RGB_OFFSET:06x}" if is_color_value(value) else str(value)


def is_soft_binary_mask(values: np.ndarray, path: Path) -> bool:
    """Return whether the gray levels of an 8-bit image come from JPEG compression or antialiasing, not from classes."""
    counts, is_jpeg = count_values(values), path.suffix.lower() in (".jpg", ".jpeg", ".jfif")
    if len(counts) <= (1 if is_jpeg else 4) or not 128 <= (maximum := max(counts)) <= 255:
        return False
    is_mid_gray = (values > JPEG_NOISE) & (values < maximum - JPEG_NOISE)
    if ndimage.binary_erosion(is_mid_gray, np.ones((5, 5, 1)[: values.ndim])).any():
        if is_jpeg and len(counts) > 4:
            raise InputError(f"{path}: JPEG mask has gray regions, whose class values are ambiguous; save masks as PNG")
        return False
    if is_jpeg:
        return True
    # A class, however thin, consists of pixels with equal neighbors. An edge is a ramp between its two sides.
    flat_fraction, ramp_fraction = _classify_pixels(values, (values > 0) & (values < maximum))
    return flat_fraction < 0.5 and (ramp_fraction > 0.25 or len(counts) > MAX_UNCHECKED_VALUES)


def _classify_pixels(values: np.ndarray, is_selected: np.ndarray) -> tuple[float, float]:
    """Return the fractions of the selected pixels that lie in a constant line or area, and on a monotonic ramp."""
    rows, columns, *pages = (indices[:: 1 + len(indices) // CHUNK_PIXELS] for indices in np.nonzero(is_selected))
    center = values[rows, columns, *pages].astype(np.int16)
    differences = {
        (down, right): values[
            (rows + down).clip(0, values.shape[0] - 1), (columns + right).clip(0, values.shape[1] - 1), *pages
        ]
        - center
        for down in (-1, 0, 1)
        for right in (-1, 0, 1)
        if down or right
    }
    signs = {step: np.sign(difference) for step, difference in differences.items()}
    is_ramp = (signs[-1, 0] * signs[1, 0] < 0) | (signs[0, -1] * signs[0, 1] < 0)
    is_flat = (np.sum([sign == 0 for sign in signs.values()], axis=0) >= 2) & ~is_ramp
    return float(is_flat.mean()), float(is_ramp.mean())


def check_class_regions(values: np.ndarray, counts: Mapping[int, int], path: Path) -> None:
    """Reject an intensity image, in which many values occur and most of them form no regions."""
    if len(counts) <= MAX_UNCHECKED_VALUES or sum(counts.values()) <= 4 * len(counts):
        return
    for axis in np.argsort(np.abs(values.strides)):
        lines = np.moveaxis(values, axis, 0)
        repeats = count_values(lines[1:] * (lines[1:] == lines[:-1]))
        if np.median([repeats.get(value, 0) / count for value, count in counts.items()]) >= 0.4:
            return
    raise InputError(
        f"{path}: expected a class mask, got {len(counts)} distinct values that form no regions, "
        "as in an intensity image or an interpolated mask"
    )
