"""Select the compute device."""

import os

import torch

from monai_ext.utils.distributed import get_process_count
from monai_ext.utils.errors import InputError

__all__ = ["choose_device"]


def choose_device(name: str = "auto") -> torch.device:
    """Return the device for `name`: ``cpu``, ``cuda``, ``cuda:N``, or ``auto`` for a GPU if one is available.

    Under ``torchrun``, ``cuda`` is the GPU of the local rank.
    """
    device_type, _, index = (("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name).partition(
        ":"
    )
    if device_type == "cpu" and not index:
        return torch.device("cpu")
    if device_type != "cuda" or (index and not index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if (
        index
        and get_process_count() > 1
        and os.environ["LOCAL_WORLD_SIZE"] != "1"
        and index != os.environ["LOCAL_RANK"]
    ):
        raise InputError(f"{name}: each process requires a separate GPU; select them with CUDA_VISIBLE_DEVICES")
    device = torch.device("cuda", int(index or (os.environ["LOCAL_RANK"] if get_process_count() > 1 else 0)))
    if device.index >= torch.cuda.device_count():
        raise InputError(
            f"there is no device {device}: PyTorch detects {torch.cuda.device_count()} GPUs; use --device cpu"
        )
    torch.cuda.set_device(device)
    return device
