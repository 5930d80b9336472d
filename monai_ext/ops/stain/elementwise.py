"""Elementwise array functions for `formulas`. `log` and `exp` keep the names that they have in torch.

`fastmath` registers a scalar Numba overload of each, so that one formula runs in both torch and Numba.
"""

from typing import Any

from monai_ext.utils.arrays import get_array_module


def log(x: Any) -> Any:
    return get_array_module(x).log(x)


def exp(x: Any) -> Any:
    return get_array_module(x).exp(x)


def compute_cube_root(x: Any) -> Any:
    return x.clip(min=1e-12) ** (1 / 3)


def apply_inverse_gamma(x: Any) -> Any:
    return x.clip(min=1e-12) ** (1 / 2.4)


def clip_to_unit(x: Any) -> Any:
    return x.clip(0, 1)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    return get_array_module(condition).where(condition, if_true, if_false)
