"""The non-overlapping tissue patches of a slide."""

import math
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from monai_ext.data.readers.slides.scaled import ScaledSlide, resize_rgb
from monai_ext.data.readers.slides.tissue import MAX_OVERVIEW_SIDE
from monai_ext.ops.stain.tissue_mask import tissue_mask
from monai_ext.utils.errors import InputError
from monai_ext.utils.prefetch import prefetch_results

MAX_CELL_COUNT = 4_000_000
MASK_PIXELS_PER_PATCH = 8
BLOCK_PIXELS = 2048
THUMBNAIL_SIDE = 1024


class PatchGrid:
    """The patches of a regular grid that lie inside the slide and contain tissue, ordered in blocks for reading.

    Args:
        scaled: the slide at the resolution of the patches.
        patch_size: the side of a patch in pixels of `scaled`.
        min_tissue: the minimum tissue fraction of a patch. With 0, every patch is kept.

    Attributes:
        coords: (N, 2) int64, the level-0 (x, y) of each patch's top left corner.
        footprint: the width of a patch in level-0 pixels.
        thumbnail: (3, H, W) uint8 of the whole slide.
    """

    def __init__(self, scaled: ScaledSlide, patch_size: int, min_tissue: float) -> None:
        self.scaled, self.patch_size = scaled, patch_size
        slide, step = scaled.slide, scaled.scale * patch_size
        shape = np.maximum(np.divide(slide.shape, step) + 0.5 / patch_size, 1).astype(int)
        if shape.prod() > MAX_CELL_COUNT:
            raise InputError(f"{slide.path}: has over {MAX_CELL_COUNT:,} patches; check mpp and patch_size")
        overview_side = np.clip(MASK_PIXELS_PER_PATCH * shape.max(), THUMBNAIL_SIDE, MAX_OVERVIEW_SIDE)
        overview, downsample = slide.overview(int(overview_side))
        is_selected = _compute_cell_means(tissue_mask(overview), step / downsample, shape) >= min_tissue
        if not is_selected.any():
            raise InputError(f"{slide.path}: no H&E tissue detected. For another stain, min_tissue=0 keeps all patches")
        cells = np.argwhere(is_selected)
        block_indices = cells // max(BLOCK_PIXELS // patch_size, 1) @ [shape[1], 1]
        order = np.argsort(block_indices, kind="stable")
        self._blocks = np.split(cells[order], np.flatnonzero(np.diff(block_indices[order])) + 1)
        self.coords, self.footprint = np.round(cells[order] * step).astype(np.int64)[:, ::-1], float(step[1])
        zoom = min(THUMBNAIL_SIDE / max(overview.shape[1:]), 1)
        height, width = (math.ceil(side * zoom) for side in overview.shape[1:])
        self.thumbnail = resize_rgb(overview, (height, width))

    def read_patches(self, thread_count: int = 1) -> Generator[np.ndarray]:
        """Yield each (3, patch_size, patch_size) uint8 patch, while `thread_count` threads decode the next blocks."""
        with ThreadPoolExecutor(thread_count) as pool:
            for patches in prefetch_results(pool, self._read_block, self._blocks, thread_count + 1):
                yield from patches

    def _read_block(self, cells: np.ndarray) -> list[np.ndarray]:
        """One region decodes each tile of the file once, where separate patches would decode it up to four times."""
        size, corners = self.patch_size, cells * self.patch_size
        first = corners.min(0)
        region = self.scaled.read(tuple(first.tolist()), tuple((corners.max(0) + size - first).tolist()))
        return [region[:, top : top + size, left : left + size] for top, left in corners - first]


def _compute_cell_means(mask: np.ndarray, step: np.ndarray, shape: np.ndarray) -> np.ndarray:
    height, width = np.minimum(shape * step, mask.shape)
    image = Image.fromarray(mask.astype(np.float32))
    return np.asarray(image.resize((int(shape[1]), int(shape[0])), Image.Resampling.BOX, (0, 0, width, height)))
