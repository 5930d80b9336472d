"""Set up a bundle's network for one or several processes."""

import torch
from torch.nn.parallel import DistributedDataParallel

from monai_ext.data import InputError
from monai_ext.utils.distributed import get_process_count, initialize_process_group

__all__ = ["for_all_processes"]


def for_all_processes(network: torch.nn.Module, device: torch.device | str) -> torch.nn.Module:
    """Move `network` to `device`. Under ``torchrun``, also wrap it in `DistributedDataParallel`."""
    network = network.to(device)
    if get_process_count() == 1:
        return network
    initialize_process_group()
    return DistributedDataParallel(network)


def check_single_process(job: str) -> None:
    """Reject a `job` that cannot be distributed, since every ``torchrun`` process would repeat it."""
    if get_process_count() > 1:
        raise InputError(f"{job} requires 1 process, got {get_process_count()}; run it without torchrun")
