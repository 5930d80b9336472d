"""Sampling of tissue pixels and reductions over them: with NumPy for one tile, or by `sample_batch` for a batch.

Only these passes over the pixels have two implementations. They return small NumPy arrays, with a leading batch axis
for a batch, from which shared code derives the stains.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from monai_ext.ops.stain.pixels import convert_to_unit_range
from monai_ext.utils.arrays import Array, move_to_host

if TYPE_CHECKING:
    from monai_ext.ops.stain.sample_batch import TissueSampleBatch

MIN_TISSUE_PIXELS = 32
MIN_TISSUE_FRACTION = 0.005
MAX_VISITS = 2**17


class TissueSample(NamedTuple):
    """The (3, N) values of one tile's pixels."""

    values: np.ndarray

    def apply_lookup_table(self, table: np.ndarray) -> Self:
        """Replace each uint8 level by its entry in `table`."""
        return self._replace(values=table.take(self.values))

    def map_values(self, function: Callable[[Array], Array]) -> Self:
        """Apply a function of (3, ...) arrays."""
        return self._replace(values=function(self.values))

    def select_above(self, threshold: float, min_fraction: float) -> Self:
        """Select the pixels whose channels all exceed `threshold`, or all pixels if at most `min_fraction` do."""
        is_above = self.values.min(axis=0) > threshold
        if np.count_nonzero(is_above) <= min_fraction * len(is_above):
            return self
        return self._replace(values=self.values.compress(is_above, axis=1))

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (3,) mean and the (3, 3) covariance."""
        mean = self.values.mean(axis=1)
        centered = self.values - mean[:, None]
        return mean, centered @ centered.T / centered.shape[1]

    def project_values(self, directions: np.ndarray) -> Any:
        """Return the (K, N) components along (K, 3) `directions`."""
        return directions.astype(np.float32) @ self.values

    def compute_percentiles(self, series: Any, percents: Sequence[float]) -> np.ndarray:
        """Return the (K, len(percents)) nearest-rank percentiles of (K, N) per-pixel `series`."""
        ranks = [round(percent / 100 * (series.shape[-1] - 1)) for percent in percents]
        # One partition per rank is several times faster than `np.percentile`.
        return np.array([np.partition(series, rank)[:, rank] for rank in ranks], np.float64).T

    def iterate_tiles(self) -> Iterator[np.ndarray]:
        """Yield the (3, N) values of each tile as a NumPy array."""
        yield self.values


type Sample = TissueSample | TissueSampleBatch
type TissuePixels = np.ndarray | TissueSampleBatch


def wrap_sample(pixels: TissuePixels) -> Sample:
    """Wrap the (3, N) pixels of one tile in a `TissueSample`. A batch is returned unchanged."""
    return TissueSample(pixels) if isinstance(pixels, np.ndarray) else pixels


def sample_tissue(tiles: Sequence[Array], count: int = 8192) -> np.ndarray | None:
    """Sample up to `count` stained pixels evenly and deterministically from `tiles`, as (3, N) uint8.

    Returns None if the tiles contain too little tissue for stain estimation.
    """
    from monai_ext.ops.stain.kernels import collect_stained_pixels

    flat = [move_to_host(tile).reshape(3, -1) for tile in tiles]
    if len({tile.dtype for tile in flat}) > 1:
        return sample_tissue([convert_to_unit_range(tile) for tile in tiles], count)
    pixels = np.ascontiguousarray(flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1))
    step, visit_count, min_count = plan_sampling(pixels.shape[1], count)
    sample = collect_stained_pixels(pixels, 1 if pixels.dtype == np.uint8 else 255, step, visit_count, count)
    return sample if sample.shape[1] >= min_count else None


def plan_sampling(pixel_count: int, count: int) -> tuple[int, int, float]:
    """Return the stride, the number of pixels to visit and the minimum sample size for a sample of `count` pixels."""
    # A golden-ratio stride covers the image evenly at any sample size, and never aligns with the image rows.
    step = int(pixel_count * 0.6180339887)
    while math.gcd(step, pixel_count) != 1:
        step += 1
    visit_count = min(pixel_count, max(MAX_VISITS, 4 * count))
    return step, visit_count, min(count, max(MIN_TISSUE_PIXELS, MIN_TISSUE_FRACTION * visit_count))
