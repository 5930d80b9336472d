"""Calibration of the needle confidence on the false candidates in the validation volumes."""

import logging
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from scipy import special

from monai_ext.bundle.weights import load_weights
from monai_ext.data.views.needle import get_affine_in_mm
from monai_ext.ops.needle.shape import Needle, measure_separation
from monai_ext.transforms import FitNeedle
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath

__all__ = ["NeedleCalibrator"]

logger = logging.getLogger(__name__)
FALSE_POSITIVE_RATE = 0.02
MARGIN = 0.5  # log odds; the validation volumes are few, so other volumes may have stronger false candidates
MAX_OFFSET = 4.0  # log odds; it limits the damage of an unlabeled needle in a validation volume
MIN_CONFIDENCE, MIN_SEPARATION_MM = 0.01, 1.0


def fit_confidence_offset(false_confidences: Sequence[float], true_confidences: Sequence[float] = ()) -> float:
    """Return the log-odds offset, from -4 to 4, that puts 98% of the `false_confidences`, one per volume, below 0.5.

    It is positive only if the labeled needles, whose candidates have `true_confidences`, are weak. The threshold is
    then midway between the weakest of those and the false candidates, because other needles may be weaker still.

    >>> fit_confidence_offset([0.1, 0.5]), fit_confidence_offset([0.1]), fit_confidence_offset([1.0])
    (-0.5, 0.0, -4.0)
    >>> fit_confidence_offset([0.1], [0.5, 0.9]), fit_confidence_offset([0.5], [0.1])
    (1.099, -0.5)
    """
    if not false_confidences:
        return 0.0
    false_confidence = np.quantile(false_confidences, 1 - FALSE_POSITIVE_RATE, method="inverted_cdf")
    false_logit, true_logit = special.logit([max(false_confidence, MIN_CONFIDENCE), min(true_confidences, default=1.0)])
    max_offset, required_offset = -false_logit - MARGIN, max(0.0, -(true_logit + false_logit) / 2)
    return round(float(np.clip(min(required_offset, max_offset), -MAX_OFFSET, MAX_OFFSET)), 3)


class NeedleCalibrator:
    """After training, set the run's ``confidence_offset`` so that the validation volumes have no false positives.

    A false candidate is any in a needle-free volume, or one away from the labeled needles. Nothing is simulated.
    If labeled needles are short or faint and the false candidates are weaker still, the offset raises the confidence.

    Args:
        cases: the validation cases.
        load: a `LoadNeedleCase`.
        network: the network in training. A copy is evaluated with the run's selected weights.
        inferer: a `NeedleInferer`.
        output_dir: the run directory.
        resolved: the config values that the run stores; this handler sets ``confidence_offset`` in it.
        max_voxels: cases are evaluated until their total voxel count on the working grid exceeds this.
    """

    def __init__(
        self,
        cases: Sequence[dict],
        load: Callable[[dict], dict],
        network: torch.nn.Module,
        inferer: Any,
        output_dir: StrPath,
        resolved: dict[str, Any],
        max_voxels: int = 2**26,
    ) -> None:
        self.cases, self.load, self.network, self.inferer = cases, load, network, inferer
        self.output_dir, self.resolved, self.max_voxels = output_dir, resolved, max_voxels

    def attach(self, engine: Any) -> None:
        if get_process_rank() == 0:
            engine.add_event_handler(Events.COMPLETED, self._calibrate_confidence)

    def _calibrate_confidence(self) -> None:
        network = deepcopy(self.network)
        load_weights(network, self.output_dir)
        false_confidences, true_confidences = self.measure_confidences(network)
        offset = self.resolved["confidence_offset"] = fit_confidence_offset(false_confidences, true_confidences)
        logger.info("Calibrated confidence_offset to %.2f on %d validation volumes.", offset, len(false_confidences))

    def measure_confidences(self, network: torch.nn.Module) -> tuple[list[float], list[float]]:
        """Return the confidence of each volume's best false candidate, and of each labeled needle's best candidate."""
        false_confidences, true_confidences = [], []
        inferer, device, voxel_count = self.inferer, next(network.parameters()).device, 0.0
        for case in self.cases:
            if voxel_count > self.max_voxels:
                break
            item = self.load(case)
            image, targets = item["image"], item.get("targets", [])
            fit = FitNeedle(inferer.axis, MIN_CONFIDENCE, check_echo=inferer.check_echo, max_needles=len(targets) + 1)
            fit(inferer(image[None].to(device), network)[0], image)
            needles = fit.all_measured[0]
            false_confidences.append(max((n.confidence for n in needles if _is_false(n, targets)), default=0.0))
            for target in targets:
                true_confidences += [n.confidence for n in needles if not _is_false(n, [target])][:1]
            voxel_mm3 = abs(np.linalg.det(get_affine_in_mm(image)))
            voxel_count += math.prod(image.shape) * voxel_mm3 / inferer.spacing**3
        return false_confidences, true_confidences


def _is_false(needle: Needle, targets: Sequence[Needle]) -> bool:
    return all(measure_separation(needle, target) > MIN_SEPARATION_MM for target in targets)
