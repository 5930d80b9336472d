"""Bootstrapping of a needle network on its false positives in the training volumes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from scipy import ndimage

from monai_ext.data import InputError, NeedleSiteDataset
from monai_ext.engines.training_state import get_training_state, keep_across_restarts
from monai_ext.inferers.needle.search import Dense
from monai_ext.transforms.needle.intensity import compress_echoes

__all__ = ["FalsePositiveHarvester"]

MIN_BOX_SIDE = 32
CELL_SIZE = 6  # one false positive per cube of this side, so that a single structure does not take all patch centers
VOXELS_PER_STEP = 4096  # keeps the harvests a small part of a short run


class FalsePositiveHarvester:
    """Classify the training volumes, and move the dataset's ``harvested`` patch centers to the worst false positives.

    This is the bootstrapping of the thesis, 4.2.2. `HardExampleMining` only reweights fixed patch centers, whereas this
    handler searches the volumes themselves. List it after `RunHandlers`, whose learning rate it may override.

    Args:
        dataset: the training dataset. Without a ``harvested_fraction``, nothing is harvested.
        network: the network in training.
        inferer: a `TriplanarInferer` or `MultiSliceInferer`.
        schedule: the fractions of the run at which to harvest.
        learning_rate: a constant learning rate for the update phase, which starts at the first harvest.
        max_voxels: the number of voxels that a harvest classifies, divided equally between the volumes. Of a volume
            that exceeds its part, each harvest classifies a different random box. A short run classifies fewer.
        margin: voxels within this many voxels of a labeled needle are not harvested, since its boundary is uncertain.
    """

    def __init__(
        self,
        dataset: NeedleSiteDataset,
        network: torch.nn.Module,
        inferer: Dense,
        schedule: Sequence[float] = (0.3, 0.5, 0.7),
        learning_rate: float | None = None,
        max_voxels: int = 2**23,
        margin: int = 3,
    ) -> None:
        if np.ndim(schedule) != 1 or not all(0 < progress < 1 for progress in schedule):
            raise InputError(f"the harvest schedule must be a list of fractions between 0 and 1, got {schedule!r}")
        self.dataset, self.network, self.inferer = dataset, network, inferer
        self.schedule, self.learning_rate, self.max_voxels = schedule, learning_rate, max_voxels
        self.margin, self.harvest_count = margin, 0

    def attach(self, engine: Any) -> None:
        if len(self.dataset.harvested):
            keep_across_restarts(engine, "harvest", self)
            engine.add_event_handler(Events.ITERATION_STARTED, self)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.harvest_count, "centers": self.dataset.harvested.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.harvest_count = state["count"]
        self.dataset.harvested.copy_(state["centers"])

    def __call__(self, engine: Any) -> None:
        progress = get_training_state(engine).get_progress()
        if (due_count := sum(progress >= start for start in self.schedule)) > self.harvest_count:
            self.harvest_count = due_count
            self.harvest_false_positives(min(self.max_voxels, VOXELS_PER_STEP * engine.state.iteration))
        if self.harvest_count and self.learning_rate is not None:
            for group in engine.optimizer.param_groups:
                group["lr"] = self.learning_rate

    def harvest_false_positives(self, voxel_count: int) -> None:
        """Replace the harvested patch centers by the background voxels with the highest needle probability."""
        rng, scans, harvested = np.random.default_rng(self.harvest_count), self.dataset.scans, self.dataset.harvested
        was_training, rows, scores = self.network.training, [], []
        self.network.eval()
        indices = rng.permutation(len(scans))[: max(1, voxel_count // MIN_BOX_SIDE**3)]
        for index in indices:
            voxels, log_odds = self._find_false_positives(scans[index], voxel_count / len(indices), rng)
            rows.append(np.insert(voxels, 0, index, axis=1))
            scores.append(log_odds)
        self.network.train(was_training)
        worst = np.concatenate(rows)[np.argsort(-np.concatenate(scores), stable=True)[: len(harvested)]]
        if len(worst):
            harvested.copy_(torch.from_numpy(np.resize(worst, harvested.shape)))

    def _find_false_positives(
        self, scan: dict[str, Any], max_voxels: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the background voxel with the highest log odds in each cell of a random box, and those log odds."""
        shape = np.array(scan["volume"].shape)
        size = np.minimum(shape, np.maximum(shape * (max_voxels / shape.prod()) ** (1 / 3), MIN_BOX_SIDE)).astype(int)
        corner = rng.integers(shape - size + 1)
        volume = scan["volume"][*map(slice, corner, corner + size)].astype(np.float32)
        is_background = volume > 0
        if scan["marked"]:
            points, is_needle = np.rint(scan["marked"].points).astype(int) - corner, np.zeros(size, bool)
            is_near = ((points >= -self.margin) & (points < size + self.margin)).all(1)
            is_needle[*points[is_near].clip(0, size - 1).T] = True
            is_background &= ~ndimage.maximum_filter(is_needle, 2 * self.margin + 1)
        batch = torch.from_numpy(compress_echoes(volume)).to(next(self.network.parameters()).device)[None, None]
        logits = self.inferer(batch, self.network, torch.from_numpy(is_background))[0].cpu()
        log_odds = (logits[1] - logits[0]).where(torch.from_numpy(is_background), -torch.inf)
        peaks, indices = torch.nn.functional.max_pool3d(log_odds[None], CELL_SIZE, ceil_mode=True, return_indices=True)
        is_valid = peaks.isfinite()
        return np.column_stack(np.unravel_index(indices[is_valid].numpy(), size)) + corner, peaks[is_valid].numpy()
