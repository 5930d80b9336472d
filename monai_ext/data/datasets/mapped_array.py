"""A memory-mapped array that worker processes share under any start method."""

import os
import weakref
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike


class MappedArray:
    """Maps an open, possibly unnamed `file` as the read-only 1D array `values`.

    Pickling a plain memory map copies all of it into each forkserver or spawn worker. This sends a file descriptor.
    """

    values: np.ndarray
    _descriptor: int | None

    def __init__(self, file: IO[bytes], dtype: DTypeLike) -> None:
        file.flush()
        self._map_descriptor(os.dup(file.fileno()), dtype)

    def __getstate__(self) -> dict[str, Any]:
        if self._descriptor is None or get_spawning_popen() is None or os.name != "posix":
            return {"values": self.values}
        return {"descriptor": reduction.DupFd(self._descriptor), "dtype": self.values.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "values" in state:
            self.values, self._descriptor = state["values"], None
        else:
            self._map_descriptor(state["descriptor"].detach(), state["dtype"])

    def _map_descriptor(self, descriptor: int, dtype: DTypeLike) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            is_empty = os.fstat(descriptor).st_size == 0  # mmap rejects an empty file
            self.values = np.empty(0, dtype) if is_empty else np.asarray(np.memmap(file, dtype, "r"))
