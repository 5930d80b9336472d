"""Decode PNG, JPEG, BMP and TIFF files to channel-first arrays in display orientation."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageOps

from monai_ext.data.readers.integrity import check_size, check_tiff
from monai_ext.data.readers.tiff_series import decode_tiff_series, find_tiff_series
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["read_picture"]

TIFF_EXTENSIONS = (".tif", ".tiff")
IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".gif", ".webp", *TIFF_EXTENSIONS)
# The steps of the rows and columns that undo each TIFF Orientation, after a transpose for the values 5 to 8.
ORIENTATION_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}


def read_picture(path: StrPath, palette_indices: bool = False, scene: str | int | None = None) -> np.ndarray:
    """Read an image as (C, H, W) in its stored dtype, or a TIFF stack as (C, H, W, pages).

    An alpha channel is kept, as the last channel, only if some pixel is not opaque.

    Args:
        path: the image file.
        palette_indices: return the stored values, as masks require: the indices of a palette image instead of its
            colors, and a MinIsWhite TIFF without inversion.
        scene: the one-based number or the name of the image, for a TIFF that has several.
    """
    with reading(path, "an image"):
        if split_extension(path)[1] in TIFF_EXTENSIONS:
            pixels, has_alpha = _read_tiff(Path(path), palette_indices, scene)
        else:
            pixels, has_alpha = _read_with_pillow(Path(path), palette_indices)
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * 255
    if has_alpha and (pixels[-1] == (np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1)).all():
        pixels = pixels[:-1]
    return np.require(pixels, pixels.dtype.newbyteorder("="), ["C", "W"])


def _read_with_pillow(path: Path, palette_indices: bool) -> tuple[np.ndarray, bool]:
    # Given a path, Pillow memory-maps an uncompressed TIFF with an orientation tag with width and height swapped.
    with path.open("rb") as stream, Image.open(stream) as file:
        has_alpha = file.mode in ("RGBA", "LA")
        if file.format == "PNG":
            with Image.open(path) as second_handle:
                second_handle.verify()  # decoding alone stops before the checksums
        if file.format == "PNG" and file.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B"):
            import imagecodecs  # Pillow would keep only the high byte

            return np.moveaxis(imagecodecs.png_decode(path.read_bytes()), -1, 0), has_alpha
        image = ImageOps.exif_transpose(file)
    if image.mode == "P" and not palette_indices:
        image, has_alpha = image.convert("RGBA"), True
    elif image.mode == "CMYK":
        image = image.convert("RGB")
    return np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0), has_alpha


def is_tiff_stack(path: Path, scene: str | int | None = None) -> bool:
    """Return whether `read_picture` returns a stack for `path`, without decoding it. It is False for a corrupt file."""
    if split_extension(path)[1] not in TIFF_EXTENSIONS:
        return False
    with suppress(InputError), reading(path, "an image"), tifffile.TiffFile(path) as file:
        series = find_tiff_series(path, file, scene)
        return len(series) > 1 or bool(set(series[0].axes) - set("SCYX"))
    return False


def _read_tiff(path: Path, palette_indices: bool, scene: str | int | None) -> tuple[np.ndarray, bool]:
    with tifffile.TiffFile(path) as file:
        series = find_tiff_series(path, file, scene)
        page = series[0].keyframe
        check_size(path, (len(series), *series[0].shape)[len(series) == 1 :])
        check_tiff(path, file, series)
        is_palette = page.photometric == tifffile.PHOTOMETRIC.PALETTE
        is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        is_gray_or_rgb = is_inverted or page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if len(file.pages) == 1 and not (is_gray_or_rgb or (is_palette and palette_indices)):
            return _read_with_pillow(path, palette_indices)
        pixels, axes = decode_tiff_series(path, series)
        orientation = page.tags.valueof("Orientation", 1) if len(file.pages) == 1 else 1
        has_alpha = any(sample != tifffile.EXTRASAMPLE.UNSPECIFIED for sample in page.extrasamples)
    if is_inverted and not palette_indices and pixels.dtype.kind in "bu":
        pixels = pixels ^ pixels.dtype.type(2**page.bitspersample - 1)
    channel_axes = [index for index, axis in enumerate(axes) if axis in "SC"]
    page_axes = [index for index, axis in enumerate(axes) if axis not in "SCYX"]
    if len(channel_axes) > 1 or len(page_axes) > 1:
        raise InputError(f"{path}: expected one image or one stack of pages, got the TIFF axes {axes}")
    pixels = pixels.transpose(*channel_axes, axes.index("Y"), axes.index("X"), *page_axes)
    pixels = pixels if channel_axes else pixels[None]
    row_step, column_step = ORIENTATION_STEPS.get(orientation, (1, 1))
    return (pixels.swapaxes(1, 2) if 5 <= orientation <= 8 else pixels)[:, ::row_step, ::column_step], has_alpha
