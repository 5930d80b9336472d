"""Detect the tissue of a slide."""

import math
from dataclasses import dataclass

import numpy as np

from monai_ext.data.readers.slides.slide import Slide
from monai_ext.ops.stain.tissue_mask import tissue_mask

__all__ = ["SlideTissue", "find_tissue"]

MAX_OVERVIEW_SIDE = 4096


@dataclass(frozen=True)
class SlideTissue:
    """A tissue `mask`, and its `downsample` factor relative to level 0."""

    mask: np.ndarray
    downsample: float

    def spread_points(self, count: int) -> np.ndarray:
        """Return up to `count` level-0 (y, x) points, stratified over the tissue with a fixed seed."""
        cells = np.flatnonzero(self.mask)
        strata = np.array_split(cells, count)
        rng = np.random.default_rng(0)
        sampled = np.array([rng.choice(stratum) for stratum in strata if stratum.size], np.intp)
        return ((np.column_stack(np.unravel_index(sampled, self.mask.shape)) + 0.5) * self.downsample).astype(int)


def find_tissue(slide: Slide, max_side: int = 2048) -> SlideTissue:
    """Run `tissue_mask` on a thumbnail of at most `max_side` pixels per side."""
    overview, downsample = slide.overview(max_side)
    return SlideTissue(tissue_mask(overview), downsample)


def compute_tissue_grid(slide: Slide, step: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a Boolean grid of `shape`, true for cells with any tissue. A cell spans `step` level-0 (y, x) pixels."""
    tissue = find_tissue(slide, min(math.ceil(2 * max(slide.shape) / step.min()), MAX_OVERVIEW_SIDE))
    mask = tissue.mask
    for axis, (count, size) in enumerate(zip(shape, step / tissue.downsample, strict=True)):
        starts = np.arange(count) * size + min(size, 1) / 2
        mask = np.logical_or.reduceat(mask, np.minimum(starts.astype(int), mask.shape[axis] - 1), axis)
    return mask
