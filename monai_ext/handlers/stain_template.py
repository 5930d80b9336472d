"""Synchronization of a stain model's default reference with its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from ignite.engine import Events
from monai.utils import ensure_tuple

from monai_ext.data import InputError
from monai_ext.inferers import StainInferer
from monai_ext.ops.stain.samples import sample_tissue
from monai_ext.transforms import LoadRGB
from monai_ext.utils.files import StrPath

__all__ = ["StainTemplateFitter"]


class StainTemplateFitter:
    """Before each validation, fit a reference image with the evaluator's network and store the statistics in it.

    Weights are saved after validation, so a run normalizes to that image without needing its file.

    Args:
        reference: the path of an image, or several paths, of which the first image that contains tissue is used.
    """

    def __init__(self, reference: StrPath | Sequence[StrPath]) -> None:
        paths = ensure_tuple(reference)
        if paths and str(paths[0]).lower().endswith(".json"):
            raise InputError(
                f"{paths[0]}: reference must be an image for training; statistics are specific to trained weights"
            )
        self.image = next((image for image in map(LoadRGB(), paths) if sample_tissue([image]) is not None), None)
        if paths and self.image is None:
            raise InputError(f"{paths[0]}: image contains too little H&E-stained tissue to fit a reference")

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self)

    def __call__(self, engine: Any) -> None:
        statistics = StainInferer(self.image).normalizer(engine.network).target
        for name, buffer in engine.network.template().items():
            buffer.copy_(torch.from_numpy(statistics[name]))
