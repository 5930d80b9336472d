"""A training DataLoader whose workers outlive an epoch and are still seeded by it."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from monai.data import DataLoader, list_data_collate
from monai.data.utils import set_rnd
from torch.utils.data import BatchSampler, Dataset, Sampler, get_worker_info

__all__ = ["create_training_loader"]

MAX_WORKER_COUNT = 12
SeededBatch = tuple[int, list[int]]


def create_training_loader(
    dataset: Any,
    sampler: Sampler[int],
    batch_size: int,
    device: torch.device | str = "cpu",
    num_workers: int | None = None,
    collate_fn: Callable[[Any], Any] = list_data_collate,
    **kwargs: Any,
) -> DataLoader:
    """A MONAI DataLoader that keeps `device` supplied with batches.

    Workers start once, not every epoch. They are seeded from torch's generator at the start of each epoch, so a
    resumed run draws what an uninterrupted one would.

    Args:
        dataset: a map-style dataset.
        sampler: gives the indices of one epoch.
        batch_size: samples in a batch.
        device: where the network trains. Batches for a GPU are prefetched into pinned memory.
        num_workers: worker processes. None takes the spare CPU cores if `device` is a GPU on Linux, and otherwise 0.
        collate_fn: joins the samples of a batch.
        kwargs: further arguments of the DataLoader.
    """
    is_gpu = torch.device(device).type == "cuda"
    if num_workers is None:
        num_workers = _count_spare_cores() if is_gpu and sys.platform == "linux" else 0
        if num_workers:
            # Other start methods import the caller's script again, which a script without a main guard cannot survive.
            kwargs.setdefault("multiprocessing_context", "fork")
            gc.collect()  # a forked worker must not run the CUDA destructors of a previous trainer
    kwargs.setdefault("pin_memory", is_gpu)
    if num_workers == 0:
        return DataLoader(dataset, sampler=sampler, batch_size=batch_size, collate_fn=collate_fn, **kwargs)
    batch_sampler = _SeededBatchSampler(sampler, batch_size, kwargs.pop("drop_last", False))
    # With its own generator, starting the workers does not shift the first epoch's random numbers.
    defaults = {"persistent_workers": True, "generator": torch.Generator()}
    return DataLoader(
        _SeededDataset(dataset), num_workers, batch_sampler=batch_sampler, collate_fn=collate_fn, **defaults | kwargs
    )


def _count_spare_cores() -> int:
    core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count - 1, 0), MAX_WORKER_COUNT)


class _SeededBatchSampler(BatchSampler):
    """Sends the epoch's seed with each batch, which is the only channel to a persistent worker."""

    def __iter__(self) -> Iterator[Any]:
        seed = int(torch.randint(2**31, ()))
        for indices in super().__iter__():
            yield seed, indices


class _SeededDataset(Dataset):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._seed: int | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, batch: SeededBatch) -> Sequence[Any]:
        seed, indices = batch
        if seed != self._seed:
            worker = get_worker_info()
            # `set_rnd` counts upwards from its seed, so the workers' seeds must lie far apart.
            self._seed, worker_seed = seed, seed + 2**20 * (worker.id if worker else 0)
            torch.default_generator.manual_seed(worker_seed)
            set_rnd(self.dataset, worker_seed)
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]
