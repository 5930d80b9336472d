"""Cache Numba kernels, and recompile them when inlined code changes. Import this lazily: Numba is slow to import."""

import inspect
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from numba import njit

OPTIONS: Any = {"nogil": True, "fastmath": True, "error_model": "numpy"}


def create_compiler(*inlined_modules: ModuleType) -> Callable[..., Any]:
    """Return a decorator ``(kernel, variant="")`` for kernels that inline functions of `inlined_modules`.

    Numba's cache watches only a kernel's own file, so those modules' checksum becomes part of the kernel's name.
    """
    checksum = zlib.crc32("".join(map(inspect.getsource, inlined_modules)).encode())

    def compile_kernel(kernel: Callable[..., Any], variant: object = "") -> Any:
        kernel.__qualname__ = f"{kernel.__name__}_{variant}_{checksum:x}"
        return njit(cache=True, **OPTIONS)(kernel)

    return compile_kernel
