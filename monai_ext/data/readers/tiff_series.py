"""Find the image or stack among the series that tifffile reports for a file."""

import math
import re
from pathlib import Path

import numpy as np
import tifffile

from monai_ext.utils.errors import InputError

# tifffile's other kinds are vendor formats, whose first series is the image.
MULTI_IMAGE_KINDS = ("ome", "shaped", "generic")
ACCESSORY_NAME = re.compile(r"(?i)(label|macro|thumbnail|overview|preview)( image)?")
MAX_THUMBNAIL_SCALE = 0.6  # includes a pyramid level of half an odd width


def find_tiff_series(
    path: Path, file: tifffile.TiffFile, scene: str | int | None = None
) -> list[tifffile.TiffPageSeries]:
    """Return the series of one image: several if a stack was appended page by page.

    `scene` is the one-based number or the name of an image, for a file that has several.
    """
    series = list(file.series) if file.series[0].kind in MULTI_IMAGE_KINDS else [file.series[0]]
    series = [
        item for item in series if not (item.keyframe.is_reduced or ACCESSORY_NAME.fullmatch(item.name))
    ] or series[:1]
    if series[0].kind != "ome":
        first_width = series[0].keyframe.imagewidth
        series = [item for item in series if item.keyframe.imagewidth > MAX_THUMBNAIL_SCALE * first_width]
        if all(item.shape == series[0].shape and len(item.pages) == 1 for item in series):
            return series
    if len(series) == 1:
        return series
    matches = [item for number, item in enumerate(series, 1) if str(scene) in (str(number), item.name)]
    if len(matches) != 1:
        descriptions = (f"{number}: {item.name!r} {item.shape}" for number, item in enumerate(series[:10], 1))
        raise InputError(
            f"{path}: contains {len(series)} images ({', '.join(descriptions)}); "
            "set series to the number or name of one, or save each in its own file"
        )
    return matches


def decode_tiff_series(path: Path, series: list[tifffile.TiffPageSeries]) -> tuple[np.ndarray, str]:
    """Decode the result of `find_tiff_series`, and return the pixels with their axis codes."""
    first = series[0]
    if len(series) == 1:
        return first.asarray(), first.axes
    plane_shape, plane_axes = first.keyframe.shape, first.keyframe.axes
    if math.prod(plane_shape) != first.size:
        raise InputError(f"{path}: expected one image or one stack of pages, got {len(series)} of shape {first.shape}")
    pixels = np.empty((len(series), *plane_shape), np.result_type(*{item.dtype for item in series}))
    for index, item in enumerate(series):
        pixels[index] = item.asarray().reshape(plane_shape)
    return pixels, "I" + plane_axes
