"""Distribute work over the processes that ``torchrun`` starts. With a single process, no function blocks."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any

__all__ = ["single_process"]

_is_single_process = ContextVar("is_single_process", default=False)


@contextmanager
def single_process() -> Iterator[None]:
    """Within the context, run jobs entirely in this process, without sharding or synchronization under ``torchrun``."""
    token = _is_single_process.set(True)
    try:
        yield
    finally:
        _is_single_process.reset(token)


def get_process_count() -> int:
    """Return the number of processes that share the job."""
    # This is the test of ``torch.distributed.is_torchelastic_launched``, without the import of torch.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ and not _is_single_process.get() else 1


def get_process_rank() -> int:
    """Return the rank of this process. Rank 0 writes the files that exist once per job."""
    return int(os.environ["RANK"]) if get_process_count() > 1 else 0


def is_local_index(index: int) -> bool:
    """Return whether item `index` of a list that all processes hold is assigned to this process."""
    return index % get_process_count() == get_process_rank()


def initialize_process_group() -> None:
    """Initialize the process group if necessary, with NCCL for CUDA tensors and gloo for everything else."""
    import torch

    if get_process_count() > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_destroy_process_group)


def gather_lists[Item](local_items: Sequence[Item]) -> list[Item]:
    """Concatenate the `local_items` of all processes in rank order. Every process must call it, and gets the result."""
    parts: list[Any] = [local_items] * get_process_count()
    if len(parts) > 1:
        from torch import distributed

        distributed.all_gather_object(parts, local_items, _get_gather_group())
    return [item for part in parts for item in part]


def gather_by_index[Item](local_items: dict[int, Item]) -> dict[int, Item]:
    """Merge the `local_items` of all processes, sorted by case index, which is the order of a single process."""
    return dict(sorted(gather_lists(list(local_items.items())), key=lambda pair: pair[0]))


def barrier() -> None:
    """Block until every process has called this function."""
    gather_lists(())


@cache
def _get_gather_group() -> Any:
    """Return a group with a long timeout, since one rank may process slides for hours while the others wait."""
    from torch import distributed

    initialize_process_group()
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def _destroy_process_group() -> None:
    from torch import distributed

    if distributed.is_initialized():
        distributed.destroy_process_group()
