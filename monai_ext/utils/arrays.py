"""Write one function for both NumPy arrays and tensors, without importing torch for a NumPy array."""

from importlib import import_module
from typing import Any

import numpy as np

Array = Any  # a NumPy array or a tensor


def get_array_module(array: Array) -> Any:
    """Return ``numpy`` or ``torch``. Torch accepts NumPy's ``axis`` and ``keepdims`` arguments."""
    return np if isinstance(array, np.ndarray | np.generic) else import_module("torch")


def cast_array(array: Array, dtype: Any) -> Array:
    """Convert `array` to `dtype`, which is a dtype of its library. It is copied only if its dtype differs."""
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(dtype)


def move_to_host(array: Array) -> np.ndarray:
    """Return the values of `array` in host memory, without a copy if they are there already."""
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)
