"""Select the slide among the images of a TIFF, and the pages that hold its color planes."""

import re
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile

from monai_ext.data.readers.slides.resolution import parse_ome_mpp, read_tiff_mpp
from monai_ext.utils.errors import InputError

ASSOCIATED_IMAGE_NAME = re.compile(r"(?i)(.* )?(label|macro|overview|thumbnail|preview|mask)( image)?")
FLUOROPHORE_NAME = re.compile(r"(?i)dapi|hoechst|fitc|tritc|\bcy[2-7]|alexa|\baf ?\d{3}|opal|gfp|texas")
FLUORESCENCE_ATTRIBUTES = {"Fluor", "ExcitationWavelength"}
# OME stores a channel's display color as RGBA in a signed 32-bit integer.
PRIMARY_COLORS = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}
PRIMARY_NAMES = {"red": 0, "green": 1, "blue": 2, "r": 0, "g": 1, "b": 2}
SCALE_TOLERANCE = 0.05


class TiffSlideLayout(NamedTuple):
    """For each level, one RGB page or three pages in the order R, G, B; and the µm per pixel of level 0."""

    levels: list[list[Any]]
    mpp: tuple[float, float] | None


class _Image(NamedTuple):
    series: tifffile.TiffPageSeries
    shape: tuple[int, int]
    mpp: tuple[float, float] | None
    channels: list[dict[str, str]]


def read_scene_layouts(path: Path, file: tifffile.TiffFile) -> list[TiffSlideLayout]:
    """Return the layout of each scanned region of `file`, in stored order. Label and macro images are skipped."""
    images = _list_images(file)
    images = [image for image in images if not ASSOCIATED_IMAGE_NAME.fullmatch(image.series.name)] or images
    largest = max(images, key=lambda image: image.shape[0] * image.shape[1])
    scenes: list[tuple[_Image, list[tifffile.TiffPageSeries]]] = []
    for image in images:
        # Bio-Formats may flatten a pyramid into one image per level.
        owners = [levels for scene, levels in scenes if _is_reduced_copy(image, scene)]
        if owners:
            owners[-1] += [image.series] if image.shape[1] < owners[-1][-1].keyframe.imagewidth else []
        elif image is largest or (_is_scene(image, largest) and not _is_reduced_copy(image, largest)):
            scenes.append((image, list(image.series.levels)))
    for scene, _ in scenes:
        if any(map(_is_fluorescence, scene.channels)) or (file.is_qpi and "C" in scene.series.axes):
            raise InputError(f"{path}: expected an RGB image of H&E, got fluorescence channels")
    return [
        TiffSlideLayout([_select_pages(path, level, scene.channels) for level in levels], scene.mpp)
        for scene, levels in scenes
    ]


def _list_images(file: tifffile.TiffFile) -> list[_Image]:
    elements = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels") if file.ome_metadata else []
    images = []
    for index, series in enumerate(file.series):
        shape = series.keyframe.imagelength, series.keyframe.imagewidth
        mpp, channels = read_tiff_mpp(file) if index == 0 else None, []
        if len(elements) == len(file.series):
            mpp = parse_ome_mpp(elements[index].attrib) or mpp
            channels = [channel.attrib for channel in elements[index].iterfind("{*}Channel")]
        images.append(_Image(series, shape, mpp, channels))
    return images


def _is_reduced_copy(image: _Image, main: _Image) -> bool:
    factor = main.shape[1] / image.shape[1]
    has_same_aspect = abs(main.shape[0] / factor - image.shape[0]) <= 1 + image.shape[0] / image.shape[1]
    has_same_extent = not (image.mpp and main.mpp) or abs(main.mpp[1] * factor / image.mpp[1] - 1) < SCALE_TOLERANCE
    return factor > 1.5 and has_same_aspect and has_same_extent and not image.series.is_pyramidal


def _is_scene(image: _Image, main: _Image) -> bool:
    if image.mpp and main.mpp:
        return image.mpp[1] < 4.5 * main.mpp[1]  # a macro image is far coarser than any objective
    return image.series.is_pyramidal or 2 * image.shape[0] * image.shape[1] > main.shape[0] * main.shape[1]


def _is_fluorescence(channel: dict[str, str]) -> bool:
    if channel.get("SamplesPerPixel", "1") != "1":
        return False
    has_attribute = any(channel.get(name) for name in FLUORESCENCE_ATTRIBUTES)
    is_named = FLUOROPHORE_NAME.search(channel.get("Name", "")) is not None
    return has_attribute or is_named or channel.get("ContrastMethod") == "Fluorescence"


def _select_pages(path: Path, level: tifffile.TiffPageSeries, channels: list[dict[str, str]]) -> list[Any]:
    """Return the color pages of `level`; of a focal stack, those of its middle plane."""
    sizes = {axis: size for axis, size in zip(level.axes, level.shape, strict=True) if axis not in "YXS"}
    sample_count, channel_count = level.keyframe.samplesperpixel, sizes.get("C", 1)
    if sample_count * channel_count < 3:
        raise InputError(f"{path}: expected an RGB image of H&E, got a grayscale image")
    if set(sizes) - {"C", "Z"} or (sample_count, channel_count) not in ((3, 1), (4, 1), (1, 3)):
        raise InputError(f"{path}: expected one RGB image of H&E, got the axes {level.axes} of shape {level.shape}")
    indices = np.arange(len(level)).reshape(tuple(sizes.values()))
    indices = indices[tuple(size // 2 if axis == "Z" else slice(None) for axis, size in sizes.items())].ravel()
    pages = [level[index] for index in indices.tolist()]
    if any(page is None for page in pages):
        raise InputError(f"{path}: file is incomplete: a color plane that its metadata lists is missing")
    for primaries in (
        [PRIMARY_NAMES.get(channel.get("Name", "").lower()) for channel in channels],
        [PRIMARY_COLORS.get(int(channel.get("Color", -1)) >> 8 & 0xFFFFFF) for channel in channels],
    ):
        if channel_count == 3 and set(primaries) == {0, 1, 2}:
            return [pages[primaries.index(primary)] for primary in range(3)]
    return pages
