"""The backend for TIFF slides that OpenSlide rejects or misreads: OME-TIFF, QPTIFF, SubIFDs, planes and 16 bits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from monai_ext.data.readers.color_images import create_uint8_table, infer_white_level, read_tiff_white_level
from monai_ext.data.readers.integrity import has_missing_segments
from monai_ext.data.readers.slides.backends import remove_alpha
from monai_ext.data.readers.slides.jpeg_tiles import parse_frame_size
from monai_ext.data.readers.slides.scenes import SceneMosaic
from monai_ext.data.readers.slides.segment_grid import MAX_TILE_SIDE, SegmentGrid
from monai_ext.data.readers.slides.slide import ArraySlide, Slide, build_levels
from monai_ext.data.readers.slides.tiff_series import TiffSlideLayout, read_scene_layouts
from monai_ext.utils.errors import InputError

WHITE_LEVEL_SAMPLE_SIDE = 2048


def open_tiff_pyramid(path: Path) -> Slide:
    """Open a TIFF slide with tifffile. Several scenes are arranged in one `SceneMosaic`."""
    with tifffile.TiffFile(path) as file:
        declared_white = read_tiff_white_level(file)
        scenes = [TiffPyramidFile(path, layout, declared_white) for layout in read_scene_layouts(path, file)]
    return SceneMosaic(scenes) if scenes[1:] else scenes[0]


class TiffPyramidFile(ArraySlide):
    """One scene of a TIFF, whose tiles or strips are decoded by tifffile, with any codec of imagecodecs."""

    def __init__(self, path: Path, layout: TiffSlideLayout, declared_white: int | None) -> None:
        self._planes = [[_Plane(path, page) for page in pages] for pages in layout.levels]
        first_page, shapes = layout.levels[0][0].keyframe, [planes[0].shape for planes in self._planes]
        super().__init__(path, build_levels(shapes), layout.mpp)
        self.icc_profile = first_page.iccprofile
        self._has_alpha = any(sample != tifffile.EXTRASAMPLE.UNSPECIFIED for sample in first_page.extrasamples)
        self._lookup_table = None
        if first_page.dtype == np.uint16:
            margins = (max(side - WHITE_LEVEL_SAMPLE_SIDE, 0) // 2 for side in shapes[-1])
            rows, columns = (slice(margin, side - margin) for margin, side in zip(margins, shapes[-1], strict=True))
            maximum = max(int(plane.read(rows, columns, 0)[..., :3].max()) for plane in self._planes[-1])
            self._lookup_table = create_uint8_table(infer_white_level(maximum, declared_white))

    def read_pixels(self, rows: slice, columns: slice, level: int) -> np.ndarray:
        parts = [plane.read(rows, columns, np.iinfo(plane.dtype).max) for plane in self._planes[level]]
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts, -1)
        if self._lookup_table is not None:
            pixels = self._lookup_table[pixels]
        return remove_alpha(pixels) if self._has_alpha else pixels[..., :3]


class _Plane(SegmentGrid):
    """The segments of one TIFF page."""

    def __init__(self, path: Path, page: Any) -> None:
        keyframe = page.keyframe
        check_segments(path, page)
        self.is_jpeg = keyframe.compression == tifffile.COMPRESSION.JPEG
        is_supported_color = keyframe.photometric.name in ("RGB", "MINISBLACK", *(["YCBCR"] if self.is_jpeg else ()))
        if keyframe.dtype not in (np.uint8, np.uint16) or not is_supported_color:
            raise InputError(
                f"{path}: expected 8- to 16-bit RGB pixels, got {keyframe.dtype} {keyframe.photometric.name}"
            )
        self.path, shape = Path(page.parent.filehandle.path), (keyframe.imagelength, keyframe.imagewidth)
        segment_shape = keyframe.tile[-2:] if keyframe.is_tiled else (keyframe.rowsperstrip, keyframe.imagewidth)
        super().__init__(shape, segment_shape, keyframe.samplesperpixel, keyframe.dtype, keyframe.shaped[0])
        self.byte_ranges = np.column_stack([page.dataoffsets, page.databytecounts])
        self._decode: Callable = partial(keyframe.decode, jpegtables=page.jpegtables)

    def decode_segment(self, index: int) -> np.ndarray | None:
        offset, length = self.byte_ranges[index].tolist()
        if not length:
            return None
        with self.path.open("rb", buffering=0) as file:
            file.seek(offset)
            data = file.read(length)
        if self.is_jpeg and np.greater(parse_frame_size(data) or (0, 0), np.add(self.segment_shape, 16)).any():
            raise ValueError(f"tile {index} is corrupt: its JPEG header declares a larger size than the TIFF")
        return self._decode(data, index)[0][0]


def check_segments(path: Path, page: Any) -> None:
    """Reject oversized, missing and truncated tiles before a decoder allocates the size that the header declares."""
    keyframe, file_size = page.keyframe, page.parent.filehandle.size
    if keyframe.is_tiled and max(keyframe.tile) > MAX_TILE_SIDE:
        raise InputError(f"{path}: tile size is {max(keyframe.tile)} px; the limit is {MAX_TILE_SIDE} px")
    if not keyframe.is_tiled and keyframe.rowsperstrip * keyframe.imagewidth > MAX_TILE_SIDE**2:
        raise InputError(f"{path}: a strip exceeds the limit of {MAX_TILE_SIDE}² px; save the slide with tiles")
    if has_missing_segments(keyframe):
        size = f"{keyframe.imagewidth} x {keyframe.imagelength}"
        raise InputError(f"{path}: file is corrupt: too few tiles for {size} px")
    if np.add(page.dataoffsets, page.databytecounts).max() > file_size:
        raise InputError(f"{path}: file is truncated or corrupt: a tile exceeds its {file_size} bytes")
