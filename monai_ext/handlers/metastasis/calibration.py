"""Calibrate a patch classifier when training ends."""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from monai_ext.bundle import load_weights
from monai_ext.inferers import PatchCalibration, PatchProbabilityInferer
from monai_ext.inferers.metastasis.calibration import compute_tissue_features, get_crop_size
from monai_ext.networks import PatchClassifier
from monai_ext.transforms import RandOrientedCrop, RandScannerJitter, RandStainNormalize
from monai_ext.utils.builtin_bundles import CALIBRATION
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath

__all__ = ["PatchCalibrator", "fit_patch_calibration"]

logger = logging.getLogger(__name__)


class PatchCalibrator:
    """Run `fit_patch_calibration` with a run's selected weights, and write ``models/calibration.pt``.

    Args:
        calibration: receives the result, so that later handlers use it.
        network: the network that is being trained, as its weights file stores it.
        classifier: `network` as a `PatchClassifier`.
        output_dir: the run directory.
        resolved: the config values that the run stores; this handler sets ``temperature`` in it.
        arguments: the other arguments of `fit_patch_calibration`.
    """

    def __init__(
        self,
        calibration: PatchCalibration,
        network: torch.nn.Module,
        classifier: PatchClassifier,
        output_dir: StrPath,
        resolved: dict[str, Any],
        **arguments: Any,
    ) -> None:
        self.calibration, self.modules = calibration, (network, classifier)
        self.output_dir, self.resolved, self.arguments = output_dir, resolved, arguments

    def attach(self, engine: Any) -> None:
        if get_process_rank() == 0:
            engine.add_event_handler(Events.COMPLETED, self._calibrate_network)

    def _calibrate_network(self) -> None:
        network, classifier = deepcopy(self.modules)
        load_weights(network, self.output_dir)
        vars(self.calibration).update(vars(fit_patch_calibration(classifier.eval(), **self.arguments)))
        self.calibration.save_tissue(Path(self.output_dir, CALIBRATION))
        self.resolved["temperature"] = self.calibration.temperature
        logger.info("Calibrated the probabilities with a temperature of %.2f.", self.calibration.temperature)


@torch.no_grad()
def fit_patch_calibration(
    network: PatchClassifier,
    training: Sequence[dict],
    validation: Sequence[dict],
    load: Callable,
    max_patches: int = 1000,
) -> PatchCalibration:
    """Fit the temperature on the `validation` patches, and the tissue distribution on the `training` patches.

    Args:
        network: the trained classifier, in evaluation mode.
        training: patches from `sample_patches`.
        validation: patches of other patients.
        load: the dictionary transform that loads a patch's ``image``.
        max_patches: the maximum number of patches to use from each split.
    """
    generator, device = np.random.default_rng(0), next(network.parameters()).device
    # Other colors must not make a tissue novel.
    steps: Any = RandStainNormalize(), RandScannerJitter(0.8, 0.6), RandOrientedCrop(get_crop_size(network))
    normalize, jitter, crop = (step.set_random_state(seed) for seed, step in enumerate(steps))
    calibration, inferer, features = PatchCalibration(), PatchProbabilityInferer(), []
    logits, labels = [], []
    for is_validation, patches in enumerate((training, validation)):
        crops = []
        for index in generator.permutation(len(patches))[:max_patches]:
            image = torch.as_tensor(load(patches[index])["image"])
            crops.append(np.asarray(jitter(normalize(crop(image)))))
            if is_validation:
                logits.append(inferer(image[None].to(device), network)[0].cpu().clamp(min=1e-7).log())
                labels.append(patches[index]["label"])
        features.append(compute_tissue_features(network, crops))
    calibration.fit_temperature(torch.stack(logits), torch.tensor(labels))
    calibration.fit_tissue(features[0], features[1], min(len({patch["patient"] for patch in validation}), max_patches))
    return calibration
