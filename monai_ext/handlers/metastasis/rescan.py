"""Bootstrap a patch classifier on its false positives in the training slides."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from scipy import ndimage

from monai_ext.data import LazyPatchDataset, read_slide_truth
from monai_ext.data.datasets.slide_labels import ANNOTATION_CELL_UM
from monai_ext.engines.training_state import get_training_state, keep_across_restarts
from monai_ext.handlers.mining import HardExampleMining
from monai_ext.inferers import SlideHeatmapInferer

__all__ = ["FalsePositiveRescan"]

logger = logging.getLogger(__name__)

MARGIN_UM = 75  # annotations are imprecise, so a detection this close to one is not a false positive
MAX_REPLACED_FRACTION = 0.25  # of a slide's normal patches, in one scan


class FalsePositiveRescan:
    """Scan the training slides during training, and replace their easiest normal patches with false positives.

    This is the bootstrapping of section 3.3 of the thesis. It also attaches `mining`, which oversamples the patches.

    Args:
        cases: the training cases. Slides that are annotated or normal are scanned.
        dataset: the training patches from `cases`.
        network: the network that is being trained.
        inferer: computes the heatmaps.
        mining: provides the difficulty of each patch.
        scans: the progress of the run, from 0 to 1, at which each scan takes place.
        pixel_ratio: the number of pixels to scan per pixel trained on since the last scan, in random blocks of random
            slides. None scans every slide completely.
    """

    def __init__(
        self,
        cases: Sequence[dict],
        dataset: LazyPatchDataset,
        network: torch.nn.Module,
        inferer: SlideHeatmapInferer,
        mining: HardExampleMining,
        scans: Sequence[float] = (0.4, 0.7),
        pixel_ratio: float | None = 0.5,
    ) -> None:
        self.dataset, self.network, self.inferer, self.mining = dataset, network, inferer, mining
        self.scans, self.pixel_ratio = scans, pixel_ratio
        self._normal_indices: dict[Path, list[int]] = defaultdict(list)
        for index, patch in enumerate(dataset.data):
            if "centre" in patch and patch["label"] == 0:
                self._normal_indices[patch["image"]].append(index)
        self.cases = [case for case in cases if case["image"] in self._normal_indices]
        self._scan_count = self._pixel_count = 0

    def attach(self, engine: Any) -> None:
        if self.cases:
            keep_across_restarts(engine, "rescan", self)
            engine.add_event_handler(Events.ITERATION_COMPLETED, self._count_pixels)
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._scan_if_due)
        self.mining.attach(engine)  # after the scan, so that it reweights the new patches

    def state_dict(self) -> dict[str, Any]:
        return {"centers": self.dataset.moved_centers, "counts": [self._scan_count, self._pixel_count]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.moved_centers.copy_(state["centers"])
        self._scan_count, self._pixel_count = state["counts"]

    def _count_pixels(self, engine: Any) -> None:
        self._pixel_count += engine.state.batch["image"][:, 0].numel()

    def _scan_if_due(self, engine: Any) -> None:
        progress = get_training_state(engine).get_progress()
        scan_count = sum(progress >= start - 0.01 for start in self.scans)  # an epoch ends half a step early
        if scan_count == self._scan_count or progress > 0.95 or engine.state.epoch == engine.state.max_epochs:
            return
        remaining = math.inf if self.pixel_ratio is None else self.pixel_ratio * self._pixel_count
        self._scan_count, self._pixel_count = scan_count, 0
        generator, patch_count = np.random.default_rng(scan_count), 0
        for position, index in enumerate(generator.permutation(len(self.cases))):
            if remaining <= 0:
                break
            case, max_pixels = self.cases[index], remaining / (len(self.cases) - position)
            heatmap = self.inferer(case["image"], self.network, case["mpp"], max_pixels, scan_count)
            remaining -= heatmap.tissue.sum() * heatmap.cell_um.prod() / self.inferer.mpp**2
            patch_count += self._replace_patches(case, heatmap)
        logger.info("Bootstrapping added %d false positives to the training patches.", patch_count)

    def _replace_patches(self, case: dict, heatmap: Any) -> int:
        """Move the easiest normal patches of `case` to the false positives of `heatmap`, and return their number."""
        annotation: Any = read_slide_truth(case, heatmap)
        is_excluded = ndimage.maximum_filter(annotation.labels != 0, 2 * round(MARGIN_UM / ANNOTATION_CELL_UM) + 1)
        errors = 1 - next(iter(heatmap.classes.values())).astype(np.float32) if heatmap.classes else heatmap.tumor
        errors = errors * (heatmap.tissue & ~heatmap.sample(is_excluded, annotation.step))
        # Local maxima only, so that one large false positive does not fill the quota.
        cells = np.argwhere((errors > 0.5) & (errors == ndimage.maximum_filter(errors, 3)))
        indices = torch.tensor(self._normal_indices[case["image"]])
        cells = cells[np.argsort(-errors[tuple(cells.T)])[: math.ceil(MAX_REPLACED_FRACTION * len(indices))]]
        is_moved = self.dataset.moved_centers[indices, 0].isfinite()
        indices = indices[(self.mining.scores[indices].nan_to_num() + is_moved).argsort(stable=True)[: len(cells)]]
        self.dataset.moved_centers[indices] = torch.from_numpy((cells + 0.5) * heatmap.step)
        self.mining.scores[indices] = torch.from_numpy(errors[tuple(cells.T)] - 0.5).to(self.mining.scores)
        return len(cells)
