"""Read the pixel size that an image file states."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

import tifffile
from PIL import ExifTags, Image

from monai_ext.data.readers.images import TIFF_EXTENSIONS
from monai_ext.data.readers.slides.slide import validate_mpp
from monai_ext.utils.errors import reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["read_image_mpp"]

# The length units of OME-XML, ImageJ and TIFF's ResolutionUnit, case-folded, which turns the micro sign into mu.
MICRONS_PER_UNIT = {
    **dict.fromkeys(("\u03bcm", "\\u00b5m", "um", "micron", "microns", "micrometer"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("in", "inch"), 25_400.0),
    **{"pm": 1e-6, "å": 1e-4, "nm": 1e-3, "m": 1e6},
}
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def read_image_mpp(path: StrPath) -> tuple[float, float] | None:
    """Return the (y, x) µm per pixel that an image file states, or None. No pixels are decoded.

    The sources are OME-XML, Aperio's and ImageJ's descriptions, and the resolution of TIFF, PNG, JPEG and BMP files.
    A screen or print resolution, such as 72 or 300 dpi, is no microscope's and gives None.
    """
    with reading(path, "an image"):
        if split_extension(path)[1] in TIFF_EXTENSIONS:
            with tifffile.TiffFile(path) as file:
                mpp, orientation = read_tiff_mpp(file), file.pages.first.tags.valueof("Orientation")
        else:
            with Image.open(path) as image:
                mpp = _convert_resolution(image.info.get("dpi", (0, 0)), "inch")
                orientation = mpp and image.getexif().get(ExifTags.Base.Orientation)
    return mpp[::-1] if mpp and orientation in TRANSPOSING_ORIENTATIONS else mpp


def read_tiff_mpp(file: tifffile.TiffFile) -> tuple[float, float] | None:
    """Return the (y, x) µm per pixel of the first image in `file`, or None."""
    page = file.pages.first
    if file.is_ome:
        pixels = ElementTree.fromstring(page.description).find(".//{*}Pixels")
        if pixels is not None and "PhysicalSizeX" in pixels.attrib:
            return parse_ome_mpp(pixels.attrib)
    if match := re.match(r"(?s)Aperio.*\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        return validate_mpp(*[float(match[1].replace(",", "."))] * 2)
    unit = (file.imagej_metadata or {}).get("unit") or getattr(page.resolutionunit, "name", "")
    return _convert_resolution(page.resolution, str(unit))


def parse_ome_mpp(pixels: Mapping[str, str]) -> tuple[float, float] | None:
    """Return the (y, x) µm per pixel in the attributes of an OME ``Pixels`` element, whose default unit is µm."""
    names = ("PhysicalSizeY" if "PhysicalSizeY" in pixels else "PhysicalSizeX", "PhysicalSizeX")
    factors = (MICRONS_PER_UNIT.get(pixels.get(f"{name}Unit", "um").casefold(), 0) for name in names)
    return validate_mpp(*(float(pixels.get(name, 0)) * factor for name, factor in zip(names, factors, strict=True)))


def _convert_resolution(pixels_per_unit: tuple[float, float], unit: str) -> tuple[float, float] | None:
    """Convert an (x, y) resolution to (y, x) µm per pixel."""
    if not all(pixels_per_unit):
        return None
    return validate_mpp(*(MICRONS_PER_UNIT.get(unit.casefold(), 0) / float(count) for count in pixels_per_unit[::-1]))
