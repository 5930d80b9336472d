"""Sample a slide's tumor annotation on a coarse grid, without rasterizing it at full resolution."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from monai_ext.data.readers.images import TIFF_EXTENSIONS
from monai_ext.data.readers.integrity import has_missing_segments
from monai_ext.data.readers.masks import count_values, format_mask_value, read_mask
from monai_ext.data.readers.scans import decode_scan
from monai_ext.data.readers.slides.lookup import TIFF_SLIDE_EXTENSIONS, check_tiles, is_slide, open_slide
from monai_ext.data.readers.slides.polygons import POLYGON_EXTENSIONS, read_outlines
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension

__all__ = ["read_annotation"]

MAX_OUTSIDE_FRACTION = 0.5
MAX_IN_MEMORY_MASK_PIXELS = 4096**2
CHUNK_ROW_COUNT = 256
MAX_SAMPLED_SIDE = 8192


def read_annotation(
    path: StrPath,
    slide_shape: tuple[int, int],
    step: Sequence[float],
    tumor_groups: Collection[str] | None = None,
    mask_value: int | None = None,
    origin: tuple[int, int] = (0, 0),
    allow_missing_value: bool = False,
) -> np.ndarray:
    """Return a Boolean grid, true where a cell's center is tumor. A polygon that contains no center marks one cell.

    Args:
        path: a polygon file (see `read_outlines`), or a mask of the whole slide at any scale, such as a pyramidal TIFF.
        slide_shape: (height, width) of level 0.
        step: the cell size in level-0 pixels, as (y, x).
        tumor_groups: see `read_outlines`.
        mask_value: the value of tumor in a mask. By default a mask may have one value besides 0.
        origin: see `read_outlines`.
        allow_missing_value: accept a mask that has nonzero values but not `mask_value`, as a normal slide's may.
    """
    path = Path(path)
    y, x = ((np.arange(math.ceil(side / size)) + 0.5) * size for side, size in zip(slide_shape, step, strict=True))
    if path.suffix.lower() in POLYGON_EXTENSIONS:
        return _sample_polygons(path, read_outlines(path, tumor_groups, origin), slide_shape, y, x)
    values = _sample_mask(path, partial(_compute_mask_indices, path, slide_shape, y, x), len(y))
    if mask_value is not None:
        if not (is_tumor := values == mask_value).any() and values.any() and not allow_missing_value:
            raise InputError(f"{path}: no pixel equals mask_value={mask_value!r}; got {_format_values(values)}")
        return is_tumor
    if len(count_values(values)) > 1:
        raise InputError(
            f"{path}: mask has the nonzero values {_format_values(values)}; "
            "select the tumor value with --set mask_value=VALUE"
        )
    return values != 0


def check_single_scene(slide: Path, annotation: Path) -> None:
    """Raise `InputError` if `slide` has several scenes, since `annotation` does not state which one it was drawn on."""
    scene_count = 0
    with suppress(InputError):  # reported when the slide is read
        if split_extension(slide)[1] in TIFF_SLIDE_EXTENSIONS and is_slide(slide):
            with open_slide(slide) as opened:
                scene_count = len(opened.scene_corners)
    if scene_count:
        raise InputError(
            f"{annotation}: may belong to any of the {scene_count} scenes of {slide}; "
            "export each scene as its own file, for example with bfconvert -series"
        )


def check_mask_value(labels: Iterable[object], mask_value: int | None) -> None:
    """Raise `InputError` if the masks among `labels` have nonzero values, but none of them has `mask_value`."""
    if mask_value is None:
        return

    def compute_indices(shape: Sequence[int]) -> list[np.ndarray]:
        return [np.arange(0, side, math.ceil(side / MAX_SAMPLED_SIDE)) for side in shape]

    message = None
    for path in labels:
        if isinstance(path, Path) and path.suffix.lower() not in POLYGON_EXTENSIONS:
            values = _sample_mask(path, compute_indices, MAX_SAMPLED_SIDE)
            if (values == mask_value).any():
                return
            if not message and values.any():
                message = f"{path}: has the values {_format_values(values)}, and no mask has mask_value={mask_value!r}"
    if message:
        raise InputError(f"{message}; correct mask_value, or label the slides 'normal' if they have no tumor")


def _format_values(values: np.ndarray) -> str:
    return ", ".join(map(format_mask_value, list(count_values(values))[:5]))


def _sample_polygons(
    path: Path, geometry: Any, slide_shape: tuple[int, int], y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    import shapely

    clipped = geometry.intersection(shapely.box(0, 0, *slide_shape[::-1]))
    if clipped.area < (1 - MAX_OUTSIDE_FRACTION) * geometry.area:
        raise InputError(
            f"{path}: polygons lie outside the slide of {slide_shape[1]} x {slide_shape[0]} px; "
            "expected annotations of this slide, in level-0 pixels"
        )
    grid = np.zeros((len(y), len(x)), bool)
    for polygon in (polygon for polygon in shapely.get_parts(clipped) if polygon.area):
        shapely.prepare(polygon)
        left, top, right, bottom = polygon.bounds
        (first, last), columns = np.searchsorted(y, [top, bottom]), slice(*np.searchsorted(x, [left, right]))
        is_marked = False
        for start in range(first, last, CHUNK_ROW_COUNT):
            rows = slice(start, min(start + CHUNK_ROW_COUNT, last))
            is_inside = shapely.contains_xy(polygon, x[None, columns], y[rows, None])
            grid[rows, columns] |= is_inside
            is_marked |= bool(is_inside.any())
        if not is_marked:
            point = polygon.representative_point()
            grid[np.abs(y - point.y).argmin(), np.abs(x - point.x).argmin()] = True
    return grid


def _compute_mask_indices(
    path: Path, slide_shape: tuple[int, int], y: np.ndarray, x: np.ndarray, shape: Sequence[int]
) -> list[np.ndarray]:
    """Return the rows and columns of a mask of `shape` at the level-0 coordinates `y` and `x`."""
    expected_width = shape[0] * slide_shape[1] / slide_shape[0]
    if abs(shape[1] - expected_width) > 0.01 * shape[1] + 1 + slide_shape[1] / slide_shape[0]:
        raise InputError(
            f"{path}: mask of {shape[1]} x {shape[0]} px does not match the aspect ratio of the slide "
            f"({slide_shape[1]} x {slide_shape[0]} px)"
        )
    axes = zip((y, x), shape, slide_shape, strict=True)
    return [np.minimum(centers * side / slide_side, side - 1).astype(int) for centers, side, slide_side in axes]


def _sample_mask(
    path: Path, compute_indices: Callable[[Sequence[int]], list[np.ndarray]], min_height: int
) -> np.ndarray:
    """Sample the coarsest level with `min_height` rows, at the indices that `compute_indices` gives for its shape."""
    if split_extension(path)[1] in TIFF_EXTENSIONS:
        with reading(path, "a mask"), tifffile.TiffFile(path) as file:
            check_tiles(path, file)
            pages: list[Any] = [level.keyframe for level in file.series[0].levels]
            if len(pages) > 1 or math.prod(pages[0].shaped[2:4]) > MAX_IN_MEMORY_MASK_PIXELS:
                page = [pages[0], *(page for page in pages if page.imagelength >= min_height)][-1]
                if has_missing_segments(page):
                    raise InputError(f"{path}: file is truncated or corrupt: TIFF strips are missing")
                return _sample_segments(page, *compute_indices(page.shaped[2:4]))
    values = read_mask(path, decode_scan(path))
    if values.ndim != 2:
        raise InputError(f"{path}: expected one 2D mask, got a stack of shape {values.shape}")
    return values[np.ix_(*compute_indices(values.shape))]


def _sample_segments(page: tifffile.TiffPage, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Sample a TIFF page at `rows` and `columns`, decoding one tile or strip at a time."""
    values = np.zeros((len(rows), len(columns)), page.dtype)
    for pixels, (_, _, top, left, _), (_, height, width, _) in page.segments(maxworkers=1, buffersize=2**24):
        window = (
            slice(*np.searchsorted(rows, [top, top + height])),
            slice(*np.searchsorted(columns, [left, left + width])),
        )
        if pixels is not None:
            samples = pixels[0][np.ix_(rows[window[0]] - top, columns[window[1]] - left)]
            values[window] = np.maximum(values[window], samples[..., :3].max(-1))
    return (values >= 128) * np.uint8(255) if page.compression == tifffile.COMPRESSION.JPEG else values
