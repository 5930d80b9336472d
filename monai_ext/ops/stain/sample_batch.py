"""The torch form of `samples`, for a batch of tiles on any device."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from monai_ext.ops.stain.formulas import is_stained
from monai_ext.ops.stain.pixels import UNIT_LEVELS, compute_optical_density, convert_to_uint8
from monai_ext.ops.stain.samples import plan_sampling


class TissueSampleBatch(NamedTuple):
    """`TissueSample` for (B, 3, N) values on any device, of which the (B, 1, N) `mask` marks the sampled ones."""

    values: torch.Tensor
    mask: torch.Tensor

    def apply_lookup_table(self, table: np.ndarray) -> Self:
        return self._replace(values=torch.as_tensor(table, device=self.values.device)[self.values.int()])

    def map_values(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return self._replace(values=function(self.values.movedim(1, 0)).movedim(0, 1))

    def select_above(self, threshold: float, min_fraction: float) -> Self:
        is_above = (self.values.amin(1, keepdim=True) > threshold) & self.mask
        has_enough = is_above.sum(2, keepdim=True) > min_fraction * self.mask.sum(2, keepdim=True)
        return self._replace(mask=torch.where(has_enough, is_above, self.mask))

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        weights = self.mask / self.mask.sum(2, keepdim=True)
        mean = (self.values * weights).sum(2, keepdim=True)
        centered = self.values - mean
        # Sums of products here and in `project_values`: autocast and TF32 would make a matmul less precise.
        covariance = ((centered * weights)[:, None] * centered[:, :, None]).sum(3)
        moments = torch.cat([mean, covariance], 2).cpu().numpy()
        return moments[..., 0], moments[..., 1:]

    def project_values(self, directions: np.ndarray) -> Any:
        weights = torch.as_tensor(directions.astype(np.float32), device=self.values.device)
        return (weights[..., None] * self.values[:, None]).sum(2)

    def compute_percentiles(self, series: Any, percents: Sequence[float]) -> np.ndarray:
        last_ranks = (self.mask.sum(2, keepdim=True) - 1).double()
        ranks = torch.cat([last_ranks * (percent / 100) for percent in percents], 2).round().long()
        ordered = series.where(self.mask, torch.inf).sort().values
        return ordered.take_along_dim(ranks, 2).cpu().numpy().astype(np.float64)

    def iterate_tiles(self) -> Iterator[np.ndarray]:
        for values, mask in zip(self.values.cpu().numpy(), self.mask.cpu().numpy(), strict=True):
            yield values.compress(mask[0], axis=1)


def sample_tissue_batch(tiles: torch.Tensor, count: int) -> tuple[TissueSampleBatch, torch.Tensor]:
    """Apply `sample_tissue` to each of (B, 3, H, W) `tiles`. Return the samples and a (B,) has-tissue mask.

    The sample of a tile with too little tissue contains an arbitrary pixel, so that the whole batch can be fitted.
    """
    levels, device = convert_to_uint8(tiles.detach()).flatten(2), tiles.device
    step, visit_count, min_count = plan_sampling(levels.shape[2], count)
    visited = levels.index_select(2, torch.arange(visit_count, device=device) * step % levels.shape[2])
    red, green, blue = visited.int().unbind(1)
    colors = blue.add(green, alpha=256).add_(red, alpha=65536)
    stained_counts = _get_stained_colors(device)[colors].cumsum(1, dtype=torch.int32)
    ordinals = torch.arange(1, count + 1, dtype=torch.int32, device=device)
    indices = torch.searchsorted(stained_counts, ordinals.repeat(len(tiles), 1)).clamp_max_(visit_count - 1)
    mask = ordinals <= stained_counts[:, -1:].clamp_min(1)
    sample = TissueSampleBatch(visited.take_along_dim(indices[:, None], 2), mask[:, None])
    return sample, stained_counts[:, -1] >= min_count


@cache
def _get_stained_colors(device: torch.device) -> torch.Tensor:
    """Tabulate `is_stained` for all 2^24 colors, indexed by 0xRRGGBB: one gather replaces thirty kernel launches."""
    density = torch.from_numpy(compute_optical_density(UNIT_LEVELS)).to(device)
    return is_stained(density[:, None, None], density[:, None], density).flatten()
