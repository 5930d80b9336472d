"""Start DataLoader workers with forkserver, the default on Linux since Python 3.14."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

import torch.multiprocessing

# Imported once by the fork server. Otherwise, each worker spends seconds importing MONAI.
PRELOADED_MODULES = ["__main__", "numba", "monai"]


@contextmanager
def configure_worker_start(loader: object) -> Iterator[None]:
    """Within the context, the forkserver workers of `loader` start quickly and accept any number of cached tensors."""
    context = getattr(loader, "multiprocessing_context", None) or multiprocessing
    if not getattr(loader, "num_workers", 0) or context.get_start_method() != "forkserver":
        yield
        return
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    previous_strategy = torch.multiprocessing.get_sharing_strategy()
    # The default strategy sends one file descriptor per tensor, and forkserver rejects more than about 250.
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(previous_strategy)
