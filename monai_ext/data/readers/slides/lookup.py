"""Detect slide files and open them with the matching backend."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import tifffile

from monai_ext.data.readers.images import IMAGE_EXTENSIONS, TIFF_EXTENSIONS
from monai_ext.data.readers.slides.backends import InMemorySlide, JPEG2000File, OpenSlideFile
from monai_ext.data.readers.slides.dicom import find_dicom_slide_file, group_dicom_slides
from monai_ext.data.readers.slides.dicom_tiles import DicomTilesFile
from monai_ext.data.readers.slides.jpeg_tiles import CuCIMFile, JPEGTilesFile, can_import_cucim, list_tiled_pages
from monai_ext.data.readers.slides.slide import Slide
from monai_ext.data.readers.slides.tiff_pyramid import check_segments, open_tiff_pyramid
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension, visible_files

__all__ = ["is_slide", "open_slide"]

BIGTIFF_EXTENSIONS = (".btf", ".tf2", ".tf8")
TIFF_SLIDE_EXTENSIONS = (".svs", ".qptiff", *BIGTIFF_EXTENSIONS, *TIFF_EXTENSIONS)
SLIDE_EXTENSIONS = (
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi", ".jp2", ".qptiff"),
    *BIGTIFF_EXTENSIONS,
)
OPENSLIDE_COMPRESSIONS = tuple(
    tifffile.COMPRESSION[name] for name in ("NONE", "LZW", "JPEG", "ADOBE_DEFLATE", "DEFLATE")
)
MAX_IMAGE_PIXELS = 4096**2
BACKENDS: dict[str, Callable[[Path], Slide]] = {
    "openslide": OpenSlideFile,
    "tiles": JPEGTilesFile,
    "tifffile": open_tiff_pyramid,
    "pydicom": DicomTilesFile,
    "cucim": CuCIMFile,
    "glymur": JPEG2000File,
    "picture": InMemorySlide,
}


def open_slide(path: StrPath, backend: str | None = None) -> Slide:
    """Open a slide. Use the result as a context manager.

    Args:
        path: any format that OpenSlide reads, OME-TIFF, QPTIFF, JPEG 2000, or an ordinary image. A DICOM slide is any
            of its files, or its directory.
        backend: ``openslide``, ``tiles``, ``tifffile``, ``pydicom``, ``cucim``, ``glymur`` or ``picture``. By default
            it is selected from the file type. TIFF and SVS files of JPEG ``tiles`` are decoded directly, or by cuCIM
            if it is installed.
    """
    if backend is not None and backend not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    with reading(path, "a slide"):
        file = find_dicom_slide_file(Path(path)) if Path(path).is_dir() else Path(path)
        file.open("rb").close()  # OpenSlide reports a missing file and a corrupt one identically
        if split_extension(file)[1] in TIFF_SLIDE_EXTENSIONS:
            _check_tiff(file)
        slide = BACKENDS[backend or _select_backend(file)](file)
    slide.path = Path(path)
    return slide


def is_slide(path: StrPath) -> bool:
    """Return whether `path` has a scanner format, is a DICOM slide, or is a TIFF pyramid or tiled over 4096² px."""
    extension = split_extension(path)[1]
    if extension in SLIDE_EXTENSIONS:
        return True
    if extension not in IMAGE_EXTENSIONS:
        return bool(group_dicom_slides(visible_files(path, deep=False) if Path(path).is_dir() else [Path(path)]))
    if extension not in TIFF_EXTENSIONS:
        return False
    with reading(path, "an image"), tifffile.TiffFile(path) as file:
        # An OME-TIFF may start with a label image, and has a page per channel even if it is a small tile.
        pages = [series.keyframe for series in file.series] if file.is_ome else [file.pages.first]
        has_levels = len(file.series) > 1 if file.is_ome else len(file.pages) > 1
        return any(
            (page.bitspersample == 8 or (page.dtype == np.uint16 and (page.samplesperpixel >= 3 or file.is_ome)))
            and (
                page.subifds
                or (page.is_tiled and (has_levels or page.imagelength * page.imagewidth > MAX_IMAGE_PIXELS))
            )
            for page in pages
        )


def accepts_slides(extensions: Collection[str]) -> bool:
    """Return whether a job with the input `extensions` reads slides, so that DICOM files are slides and not scans."""
    return set(SLIDE_EXTENSIONS) <= set(extensions)


def _check_tiff(path: Path) -> None:
    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise InputError(f"{path}: file is truncated or corrupt: the TIFF has no pages")
        check_tiles(path, file)
        page = file.pages.first
        if page.is_tiled and page.samplesperpixel < 3 and not _requires_tifffile(path, file):
            # OpenSlide would return a slide without tissue.
            raise InputError(f"{path}: expected an RGB image of H&E, got a grayscale image")


def check_tiles(path: Path, file: tifffile.TiffFile) -> None:
    """Call `check_segments` on each tiled page of `file`."""
    for page in list_tiled_pages(file):
        check_segments(path, page)


def _select_backend(path: Path) -> str:
    extension = split_extension(path)[1]
    if extension == ".jp2":
        return "glymur"
    if extension in IMAGE_EXTENSIONS and not is_slide(path):
        return "picture"
    if extension not in TIFF_SLIDE_EXTENSIONS:
        return "pydicom" if DicomTilesFile.supports_file(path) else "openslide"
    with tifffile.TiffFile(path) as file:
        if _requires_tifffile(path, file):
            return "tifffile"
    if not JPEGTilesFile.supports_file(path):
        return "openslide"
    is_cucim_suffix = path.suffix in (".svs", *TIFF_EXTENSIONS)  # it rejects uppercase suffixes
    return "cucim" if can_import_cucim() and is_cucim_suffix else "tiles"


def _requires_tifffile(path: Path, file: tifffile.TiffFile) -> bool:
    """Return whether OpenSlide would reject a TIFF, or miss its levels, color planes, bit depth or scale."""
    from openslide import OpenSlide

    if (vendor := OpenSlide.detect_format(path)) != "generic-tiff":
        return vendor is None
    page = file.pages.first
    is_plain = page.bitspersample == 8 and page.planarconfig == 1 and page.compression in OPENSLIDE_COMPRESSIONS
    return bool(file.is_ome or file.is_qpi or file.is_imagej or page.subifds or not is_plain)
