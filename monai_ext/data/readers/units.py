"""Read the length unit of NRRD and MetaImage files and the voxel size of TIFF stacks, which ITK ignores."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from monai_ext.data.readers.integrity import read_header_fields
from monai_ext.data.readers.slides.resolution import MICRONS_PER_UNIT
from monai_ext.data.readers.tiff_series import find_tiff_series
from monai_ext.utils.errors import InputError, reading

MM_PER_NIFTI_UNIT = {"mm": 1.0, "micron": 0.001, "meter": 1000.0, "unknown": 1.0}
SPACING_FIELDS = {b"spacedirections", b"spacings", b"axismaxs", b"elementspacing", b"elementsize"}
UNCALIBRATED_UNITS = ("", "?", "???", "pixel", "pixels", "px", "voxel", "voxels", "none", "unknown")


def get_mm_per_unit(name: str) -> float:
    """Return the length in mm of the unit `name`, or 0 if it is not a known length unit."""
    name = re.sub(r"met(er|re)s?$", "meter", name.strip().casefold())
    return MICRONS_PER_UNIT.get({"meter": "m", "nanometer": "nm"}.get(name, name), 0) / 1000


def read_header_unit(path: Path, affine: np.ndarray) -> tuple[np.ndarray, str]:
    """Return the `affine` of an NRRD or MetaImage file with the NIfTI name of its unit. The default is mm.

    An affine in a unit that NIfTI lacks is converted to mm.
    """
    fields = read_header_fields(path)[0]
    if SPACING_FIELDS.isdisjoint(fields):
        return affine, "unknown"
    value = fields.get(b"spaceunits") or fields.get(b"units") or b'"%s"' % fields.get(b"distanceunits", b"")
    text = re.sub("\ufffd", "\u03bc", value.decode(errors="replace"))  # the micro sign in Latin-1
    names = [name for name in re.findall(r'"([^"]*)"', text) if name.casefold() not in UNCALIBRATED_UNITS]
    scales = [scale for scale in map(get_mm_per_unit, names) if scale][:3]  # another axis may be time
    if len(names) > 1 and not scales:
        raise InputError(f"{path}: unknown length unit {names[0]!r}; expected mm, um, nm, cm or m")
    for unit, mm_per_unit in MM_PER_NIFTI_UNIT.items():
        if np.allclose(scales, mm_per_unit, atol=0):
            return affine, unit
    return np.diag([*(scales + scales[-1:] * 2)[:3], 1]) @ affine, "mm"


def read_tiff_voxel_size(path: Path, scene: str | int | None = None) -> list[float] | None:
    """Return the (x, y, z) voxel size in mm of an OME or ImageJ z-stack, or None if a part of it is missing."""
    with reading(path, "an image"), tifffile.TiffFile(path) as file:
        series = find_tiff_series(path, file, scene)[0]
        if "Z" not in series.axes:
            return None
        if series.kind == "ome":
            images = ElementTree.fromstring(file.pages.first.description).findall(".//{*}Pixels")
            pixels = images[file.series.index(series)].attrib
            names = [f"PhysicalSize{axis}" for axis in "XYZ"]
            sizes = [float(pixels.get(name, 0)) * get_mm_per_unit(pixels.get(f"{name}Unit", "um")) for name in names]
        else:
            metadata = file.imagej_metadata or {}
            units = [str(metadata.get(key, metadata.get("unit", ""))) for key in ("unit", "yunit", "zunit")]
            # ImageJ omits a spacing of 1.
            lengths = [
                *(1 / (count or np.inf) for count in series.keyframe.resolution),
                abs(metadata.get("spacing", 1)),
            ]
            sizes = [length * get_mm_per_unit(unit) for length, unit in zip(lengths, units, strict=True)]
    return sizes if all(0 < size < np.inf for size in sizes) else None
