"""Convert the input tensor of a tooth network to point clouds."""

from typing import Any

import torch
from torch import Tensor

from monai_ext.ops.points.sampling import Cloud


def unpack_clouds(points: Tensor, jaws: Any = None) -> tuple[Cloud, Cloud]:
    """Return the surface and query clouds: `points` (B, 7, N) for both, or those of the training batch `jaws`."""
    if points.ndim != 3 or points.shape[1] != 7:
        raise ValueError(f"points must have shape (B, 7, N) for position, normal and area, got {tuple(points.shape)}")
    rows = points.mT.flatten(0, 1)
    if jaws is not None:
        return Cloud.from_rows(rows, jaws.surface_batch), Cloud.from_rows(jaws.queries, jaws.queries_batch)
    cloud = Cloud.from_rows(rows, torch.arange(len(points), device=rows.device).repeat_interleave(points.shape[2]))
    return cloud, cloud
