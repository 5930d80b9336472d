"""Estimate how much 3D training fits into a device and a time budget."""

from dataclasses import dataclass

import torch

from monai_ext.utils.distributed import gather_lists
from monai_ext.utils.time_budget import check_minutes

DEFAULT_MINUTES = {"cpu": 20, "gpu": 10}
CPU_VOXELS_PER_SECOND = 250_000  # for each thread, in float32
MAX_EFFECTIVE_THREADS = 8
GPU_VOXELS_PER_SECOND = 10_000_000  # an estimate, limited by the DataLoader's workers
GPU_BYTES_PER_VOXEL = 4000  # of a batch, at twice the width and in float32
CHANNELS = (16, 32, 64, 96, 128, 128)
MIN_STEP_COUNT = 4000  # more steps help more than larger patches do, up to about this many
BATCH_SIZE = 4
PATCH_VOXEL_LIMITS = (32**3, 128**3)
MAX_CPU_CONTEXT_VOXELS = 64**3


@dataclass(frozen=True)
class VolumeBudget:
    """The capacity of a training.

    Attributes:
        patch_voxels: the size of a patch that allows `MIN_STEP_COUNT` steps.
        max_patch_voxels: the size up to which a patch may grow if large organs need the context.
        channels: the network's width at each level.
    """

    patch_voxels: int
    max_patch_voxels: int
    channels: tuple[int, ...]


def estimate_budget(device: torch.device | str, minutes: float | None) -> VolumeBudget:
    """Estimate the capacity from nominal speeds. A measured speed would make the plan irreproducible."""
    check_minutes(minutes)
    smallest, largest = PATCH_VOXEL_LIMITS
    is_gpu = torch.device(device).type == "cuda"
    if is_gpu:
        speed, memory = GPU_VOXELS_PER_SECOND, torch.cuda.get_device_properties(device).total_memory
        memory = min(gather_lists([memory]))  # all processes must make the same plan
        largest = max(smallest, min(largest, memory // (2 * GPU_BYTES_PER_VOXEL * BATCH_SIZE)))
    else:
        speed = CPU_VOXELS_PER_SECOND * min(*gather_lists([torch.get_num_threads()]), MAX_EFFECTIVE_THREADS)
    total_voxels = 60 * speed * (minutes or DEFAULT_MINUTES["gpu" if is_gpu else "cpu"])
    patch_voxels = int(min(max(total_voxels / (MIN_STEP_COUNT * BATCH_SIZE), smallest), largest))
    max_patch_voxels = largest if is_gpu else max(patch_voxels, MAX_CPU_CONTEXT_VOXELS)
    channels = tuple(2 * width if is_gpu else width for width in CHANNELS)
    return VolumeBudget(patch_voxels, max_patch_voxels, channels)
