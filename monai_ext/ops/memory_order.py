"""Change the memory order of a volume. NumPy's own copy has poor cache locality and is several times as slow."""

import numpy as np


def convert_to_c_order(values: np.ndarray, dtype: type | np.dtype) -> np.ndarray:
    """Convert channel-first `values` to a C-contiguous `dtype` array. Volumes are transposed per plane."""
    if values.ndim < 4 or values.flags.c_contiguous:
        return np.ascontiguousarray(values, dtype)
    result: np.ndarray = np.empty(values.shape, dtype)
    for index in range(values.shape[2]):
        result[:, :, index] = values[:, :, index].copy("K")
    return result
