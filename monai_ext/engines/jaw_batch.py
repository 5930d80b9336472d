"""Batching of variable-size jaw crops."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from monai.engines import PrepareBatch

from monai_ext.utils.torch_geometric_import import import_torch_geometric

__all__ = ["JawPrepareBatch", "collate_jaws"]


def collate_jaws(items: Sequence[Mapping[str, torch.Tensor]]) -> Any:
    """Collate `RandJawCropd` `items` into one torch-geometric batch, with ``image`` stored as ``surface`` (N, 7)."""
    geometric_data, crops = import_torch_geometric().data, []
    for item in map(dict, items):
        surface = item.pop("image").T
        crops.append(geometric_data.Data(surface=surface, num_nodes=len(surface), **item))
    return geometric_data.Batch.from_data_list(crops, follow_batch=["surface", "queries", "boxes"])


class JawPrepareBatch(PrepareBatch):
    """Pass the batch's points and the batch to the network, and the batch to the loss as its target."""

    def __init__(self) -> None:
        import_torch_geometric()  # before unpickling a worker's batch imports it with a warning

    def __call__(
        self, batchdata: Any, device: str | torch.device | None = None, non_blocking: bool = False, **_: Any
    ) -> tuple[torch.Tensor, Any, tuple, dict]:
        jaws = batchdata.to(device, non_blocking=non_blocking)
        return jaws.surface.T[None], jaws, (jaws,), {}
