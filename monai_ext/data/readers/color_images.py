"""Reading of single-page color images and their metadata, and writing of a modified copy in the same format."""

import re
import struct
import zlib
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from monai_ext.data.readers.images import TIFF_EXTENSIONS, read_picture
from monai_ext.data.readers.slides.resolution import read_image_mpp
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath, atomic_write
from monai_ext.utils.paths import split_extension

CAMERA_WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1)
PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_JPEG = {"quality": 95, "subsampling": "4:4:4"}
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".jfif": _JPEG,
    ".avif": _JPEG,
    ".webp": {"lossless": True},
}


def read_single_image(path: StrPath) -> np.ndarray:
    """Read an image as (C, H, W). A multi-page stack is rejected, because it would be interpreted as a batch."""
    pixels = read_picture(path)
    if pixels.ndim != 3:
        raise InputError(f"{path}: expected one image, got a stack of {pixels.shape[-1]} pages")
    return pixels


def read_white_level(path: StrPath, pixels: np.ndarray) -> int | None:
    """Return the white level of uint16 `pixels` from `path` if they use fewer than 16 bits, and otherwise None."""
    if pixels.dtype != np.uint16:
        return None
    declared = None
    if split_extension(path)[1] in TIFF_EXTENSIONS:
        with reading(path, "an image"), tifffile.TiffFile(path) as file:
            declared = read_tiff_white_level(file)
    return infer_white_level(int(pixels[:3].max()), declared)


def read_tiff_white_level(file: tifffile.TiffFile) -> int | None:
    """Return the white level in a TIFF's MaxSampleValue, BitsPerSample or OME SignificantBits, if below 65535."""
    page = file.pages.first
    bit_counts = [page.bitspersample, *re.findall(r'SignificantBits="(\d\d?)"', file.ome_metadata or "")[:1]]
    levels = [*(2 ** int(count) - 1 for count in bit_counts), int(np.max(page.tags.valueof("MaxSampleValue", 0)))]
    # Some writers store the brightest pixel as MaxSampleValue, so only a full range counts.
    return min((level for level in levels if 255 <= level < 65535 and level & (level + 1) == 0), default=None)


def infer_white_level(maximum: int, declared: int | None) -> int | None:
    """Return the white level of a uint16 brightfield image whose brightest value is `maximum`, if below 65535.

    Cameras store 10, 12 or 14 bits in 16, often without declaring it. The brightest pixel of a brightfield image is in
    the upper half of the range. A `declared` level below `maximum` means that the values were scaled to 16 bits.
    """
    if declared:
        return declared if maximum <= declared else None
    return next((level for level in CAMERA_WHITE_LEVELS if level / 2 < maximum <= level), None)


def create_uint8_table(white_level: int | None) -> np.ndarray:
    """Return the lookup table that converts uint16 values with `white_level`, by default 65535, to uint8."""
    return np.minimum(np.arange(2**16) * (255 / (white_level or 65535)), 255).round().astype(np.uint8)


def read_icc_profile(path: StrPath) -> bytes | None:
    """Return the RGB ICC profile of an image file, or None. A CMYK profile does not describe the decoded pixels."""
    with reading(path, "an image"):
        if split_extension(path)[1] in TIFF_EXTENSIONS:
            with tifffile.TiffFile(path) as file:
                profile = file.pages.first.iccprofile
        else:
            with Image.open(path) as image:
                profile = image.info.get("icc_profile")
    return profile if profile and profile[16:20] == b"RGB " else None


def write_image_like(path: StrPath, pixels: np.ndarray, original: StrPath) -> None:
    """Write (3 or 4, H, W) `pixels` atomically, in the format of `path`.

    The file gets the ICC profile, the resolution and the white level of `original`, and none of its other metadata.
    """
    extension, profile, mpp = split_extension(path)[1], read_icc_profile(original), read_image_mpp(original)
    interleaved = np.stack(list(pixels), axis=-1)
    with atomic_write(path) as temporary_path:
        if extension in TIFF_EXTENSIONS:
            tags = _create_tiff_tags(original, mpp, pixels)
            tifffile.imwrite(
                temporary_path,
                interleaved,
                photometric="rgb",
                compression="zlib",
                metadata=None,
                iccprofile=profile,
                **tags,
            )
        elif extension == ".png":
            temporary_path.write_bytes(_encode_png(interleaved, profile, mpp))
        else:
            options: dict = _PILLOW_OPTIONS.get(extension, {}) | ({"icc_profile": profile} if profile else {})
            if mpp and 25_400 / min(mpp) < 2**16:  # JFIF stores the resolution in 16 bits
                options["dpi"] = (25_400 / mpp[1], 25_400 / mpp[0])
            Image.fromarray(interleaved).save(temporary_path, **options)


def _create_tiff_tags(original: StrPath, mpp: tuple[float, float] | None, pixels: np.ndarray) -> dict[str, Any]:
    with tifffile.TiffFile(original) as file:
        page, white = file.pages.first, read_tiff_white_level(file)
        tags: dict[str, Any] = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        if mpp and (file.is_ome or file.is_imagej or file.is_svs):  # their descriptions hold the scale
            tags = {"resolution": (1e4 / mpp[1], 1e4 / mpp[0]), "resolutionunit": "CENTIMETER"}
    if white and pixels.dtype == np.uint16 and pixels[:3].max() <= white:
        tags["extratags"] = [("MaxSampleValue", "H", len(pixels), (white,) * len(pixels), False)]
    return tags


def _encode_png(pixels: np.ndarray, profile: bytes | None, mpp: tuple[float, float] | None) -> bytes:
    """Encode with imagecodecs, as Pillow cannot write 16-bit color, and insert the chunks that it cannot write."""
    import imagecodecs

    # Tissue has few repeated sequences, so run-length matching is faster and gives the same size.
    options: dict[str, Any] = {"filter": imagecodecs.PNG.FILTER.PAETH, "strategy": imagecodecs.PNG.STRATEGY.RLE}
    encoded = bytes(imagecodecs.png_encode(pixels, level=1, **options))
    chunks = [b"iCCP" + b"ICC profile\0\0" + zlib.compress(profile)] if profile else []
    if mpp:
        chunks.append(b"pHYs" + struct.pack(">IIB", round(1e6 / mpp[1]), round(1e6 / mpp[0]), 1))
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([encoded[:PNG_HEADER_BYTES], *framed, encoded[PNG_HEADER_BYTES:]])
