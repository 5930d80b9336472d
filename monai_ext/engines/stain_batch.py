"""Batches for the stain models, whose target is the image itself."""

from typing import Any

import torch
from monai.engines import PrepareBatch
from monai.utils import convert_to_tensor

from monai_ext.networks import StainModel
from monai_ext.ops.stain.pixels import convert_to_unit_range

__all__ = ["StainPrepareBatch"]


class StainPrepareBatch(PrepareBatch):
    """Prepare a batch for a `SupervisedTrainer`: the input is the centered gray channel, and the target is RGB."""

    def __init__(self, network: StainModel) -> None:
        self.network = network

    def __call__(
        self, batchdata: dict, device: str | torch.device | None = None, non_blocking: bool = False, **_: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rgb = convert_to_unit_range(
            convert_to_tensor(batchdata["image"], track_meta=False).to(device, non_blocking=non_blocking)
        )
        return self.network.centred(rgb), rgb
