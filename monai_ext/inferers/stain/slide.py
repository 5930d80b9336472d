"""Stain normalization of a whole slide."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_ext.data import InputError, Slide, find_tissue, open_slide, write_pyramid
from monai_ext.data.writers.slide_pyramid import JPEG_QUALITY
from monai_ext.ops.stain.pixels import convert_to_uint8
from monai_ext.transforms import StainStatistics
from monai_ext.transforms.stain.method import Arrays, StainMethod
from monai_ext.utils.arrays import move_to_host
from monai_ext.utils.files import StrPath

if TYPE_CHECKING:
    import torch

__all__ = ["normalize_slide"]

SAMPLE_TILE_COUNT, SAMPLE_TILE_SIZE = 64, 256


def normalize_slide(
    normalizer: StainMethod,
    path: StrPath,
    output_path: StrPath,
    quality: int | None = JPEG_QUALITY,
    on_progress: Callable[[float], None] | None = None,
    device: "torch.device | str" = "cpu",
    needs_tissue: bool = False,
) -> StainStatistics | None:
    """Estimate a slide's stains once, from tiles across its tissue, and write it normalized as a pyramidal TIFF.

    Args:
        normalizer: the stain normalizer to apply.
        path: path of the input slide.
        output_path: path of the output TIFF, which must not exist.
        quality: JPEG quality of the tiles; None selects lossless compression.
        on_progress: callback that receives the completed fraction.
        device: device for the color computation. Decoding and encoding run on the CPU.
        needs_tissue: raise `InputError` and write nothing if the slide contains no tissue.

    Returns:
        The slide's statistics, or None if it contains no tissue and was written with unchanged colors.
    """
    if Path(output_path).exists():
        raise InputError(f"{output_path}: exists already, and will not be overwritten")
    with open_slide(path) as slide:
        source = _fit_slide(normalizer, slide, device)
        if source is None and needs_tissue:
            raise InputError(f"{path}: no H&E tissue detected, so the slide cannot be normalized")

        def read_block(location: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
            if source is None:
                return slide.read(location, size)
            # The margin gives the block's border pixels their full receptive field, which prevents seams.
            top, left = (max(start - normalizer.margin, 0) for start in location)
            bottom, right = np.minimum(np.add(location, size) + normalizer.margin, slide.shape).tolist()
            region = np.ascontiguousarray(slide.read((top, left), (bottom - top, right - left)))
            block = normalizer.transfer(normalizer.move_to_device(region, device), source)
            block = block[:, location[0] - top :, location[1] - left :]
            return move_to_host(convert_to_uint8(block[:, : size[0], : size[1]]))

        write_pyramid(output_path, slide.shape, read_block, slide.mpp, quality, on_progress, slide.icc_profile)
    return None if source is None else StainStatistics.from_arrays(normalizer.method, source)


def _fit_slide(normalizer: StainMethod, slide: Slide, device: "torch.device | str") -> Arrays | None:
    size = min(slide.shape[0], SAMPLE_TILE_SIZE), min(slide.shape[1], SAMPLE_TILE_SIZE)
    centers = find_tissue(slide).spread_points(SAMPLE_TILE_COUNT)
    corners = np.clip(centers - SAMPLE_TILE_SIZE // 2, 0, np.subtract(slide.shape, size))
    tiles = [normalizer.move_to_device(slide.read((top, left), size), device) for top, left in corners.tolist()]
    return normalizer.fit_tiles(tiles) if tiles else None
