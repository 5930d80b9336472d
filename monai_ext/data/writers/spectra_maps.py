"""Convert per-pixel values to images on an imzML file's grid, and write them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tifffile
from matplotlib import colormaps
from PIL import Image

from monai_ext.utils.errors import InputError
from monai_ext.utils.files import atomic_write

__all__ = ["to_pixel_map"]

FORMAT_VERSION = 1
MAX_MAP_VALUES = 2**28
MAX_MARGIN_CELLS = 2**22  # exceeded by a region that retains its slide's coordinates
UNMEASURED = 255
SATURATED_QUANTILE = 0.99  # hot spots would otherwise darken the rest of an ion image


def compute_grid(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and size of a map in x, y and z. The origin's x and y are 1, or the minimum if it is lower."""
    origin = coordinates.min(0)
    origin[:2] = origin[:2].clip(max=1)
    return origin, coordinates.max(0) - origin + 1


def choose_map_origin(coordinates: np.ndarray) -> np.ndarray:
    """Return the x, y and z at which written maps start: `compute_grid`'s origin, unless the region is far from it."""
    origin, size = compute_grid(coordinates)
    margin_cells = size.prod(dtype=float) - (np.ptp(coordinates, axis=0) + 1).prod(dtype=float)
    return coordinates.min(0) if margin_cells > MAX_MARGIN_CELLS else origin


def to_pixel_map(values: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Convert `values` (pixels, C) to float32 (C, H, W) or (C, sections, H, W), with NaN at unmeasured pixels.

    Row 0, column 0 is x = y = 1, unless `coordinates` (pixels, 2 or 3) start lower. Values at the same position are
    averaged.

    >>> to_pixel_map(np.array([[1.0], [2.0]]), np.array([[1, 1], [3, 1]]))
    array([[[ 1., nan,  2.]]], dtype=float32)
    """
    origin, size = compute_grid(coordinates)
    if math.prod(size.tolist()) * values.shape[1] > MAX_MAP_VALUES:
        shape_text = " x ".join(map(str, [*size, values.shape[1]]))
        raise InputError(f"a map of {shape_text} values exceeds the limit of 2^28")
    is_valid = ~np.isnan(values).any(1)
    cells = np.ravel_multi_index(tuple((coordinates[is_valid] - origin).T[::-1]), size[::-1])
    measured, inverse, counts = np.unique(cells, return_inverse=True, return_counts=True)
    means = values[is_valid]
    if len(measured) < len(cells):
        means = np.zeros((len(measured), values.shape[1]))
        np.add.at(means, inverse, values[is_valid] / counts[inverse, None])
    result = np.full((values.shape[1], size.prod()), np.nan, np.float32)
    result[:, measured if len(measured) < len(cells) else cells] = means.T
    return result.reshape(-1, *(size[1::-1] if size[2:].prod() == 1 else size[::-1]))


def get_class_colors() -> np.ndarray:
    """Return the uint8 RGB color of each class index, (256, 3)."""
    return (255 * np.resize(colormaps["tab10"](np.arange(10))[:, :3], (256, 3))).round().astype(np.uint8)


def write_class_map(path: Path, probabilities: np.ndarray) -> None:
    """Write the predicted class indices, 255 at unmeasured pixels, as a palette PNG or, in 3D, a TIFF stack."""
    indices = np.where(np.isnan(probabilities[0]), UNMEASURED, probabilities.argmax(0)).astype(np.uint8)
    _write_index_map(path, indices, get_class_colors(), UNMEASURED)


def write_segment_map(path: Path, segments: np.ndarray) -> None:
    """Write uint8 segment numbers, 0 at unmeasured pixels, as a palette PNG or, in 3D, a TIFF stack."""
    _write_index_map(path, segments, np.vstack([np.zeros(3, np.uint8), get_class_colors()[:-1]]), 0)


def _write_index_map(path: Path, indices: np.ndarray, colors: np.ndarray, transparent_index: int) -> None:
    with atomic_write(path) as temporary_path:
        if indices.ndim == 3:
            tifffile.imwrite(
                temporary_path, indices, photometric="minisblack", compression="zlib", metadata={"axes": "ZYX"}
            )
        else:
            image = Image.fromarray(indices)
            image.putpalette(colors.tobytes())
            image.save(temporary_path, transparency=transparent_index)


def write_channel_map(
    path: Path,
    values: np.ndarray,
    description: Mapping[str, list[str]],
    origin: np.ndarray,
    pixel_size: Sequence[float] | None,
) -> None:
    """Write a result of `to_pixel_map` as a TIFF whose metadata has `description` and the x, y and z of `origin`."""
    axes = "CYX" if values.ndim == 3 else "CZYX"
    metadata = {"axes": axes, "format_version": FORMAT_VERSION, **description, "origin": origin.tolist()}
    options = {"resolution": [1e4 / side for side in pixel_size], "resolutionunit": "CENTIMETER"} if pixel_size else {}
    options |= {"compression": "zlib"} if np.isnan(values[0]).mean() > 0.5 else {}
    with atomic_write(path) as temporary_path:
        tifffile.imwrite(temporary_path, values, photometric="minisblack", metadata=metadata, **options)  # type: ignore[arg-type]


def colorize_intensities(image: np.ndarray) -> np.ndarray:
    """Return an ion image (H, W) as uint8 RGBA in the viridis colormap from 0, transparent where it is NaN."""
    positive = image[image > 0]
    return colormaps["viridis"](image / (np.quantile(positive, SATURATED_QUANTILE) if len(positive) else 1), bytes=True)


def write_intensity_image(path: Path, image: np.ndarray) -> None:
    """Write `colorize_intensities` of `image` as a PNG with one pixel per spectrum."""
    with atomic_write(path) as temporary_path:
        Image.fromarray(colorize_intensities(image)).save(temporary_path)
