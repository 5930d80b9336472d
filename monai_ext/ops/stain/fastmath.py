"""Numba overloads of `elementwise`. The C library's log and exp prevent SIMD vectorization; polynomials do not.

The error is about 1e-5. `log` requires a positive, finite argument, and `apply_inverse_gamma` saturates above 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from monai_ext.ops.stain import elementwise

f32, i32 = np.float32, np.int32
INLINED: Any = {"fastmath": True, "forceinline": True, "error_model": "numpy"}
LN2 = f32(np.log(2))
ONE_BITS = f32(1).view(i32)
SQRT_HALF_BITS = f32(0.5**0.5).view(i32)
# x^(1 / 2.4) is this power of the fourth root, over the range in which sRGB uses it.
_ROOTS = np.linspace(0.003**0.25, 1.003, 200)
POWER_FIVE_THIRDS = tuple(np.polynomial.polynomial.polyfit(_ROOTS, _ROOTS ** (5 / 3), 5).astype(f32))


def _define_bitcast(_context: Any, value: Any) -> Any:
    """Return the signature and code generator of a bitcast between float32 and int32."""
    result_type = {types.float32: types.int32, types.int32: types.float32}[value]
    return result_type(value), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result_type)
    )


_bitcast: Any = intrinsic(_define_bitcast)


@overload(elementwise.log, jit_options=INLINED)
def _overload_log(x: Any) -> Callable[..., Any]:
    def log(x: Any) -> Any:
        bits = _bitcast(f32(x))
        exponent = i32(i32(bits - SQRT_HALF_BITS) >> 23)
        mantissa = _bitcast(i32(bits - (exponent << 23)))
        z = (mantissa - f32(1)) / (mantissa + f32(1))  # log(m) = 2 atanh(z)
        return f32(exponent) * LN2 + z * (f32(2) + z * z * (f32(2 / 3) + z * z * f32(2 / 5)))

    return log


@overload(elementwise.exp, jit_options=INLINED)
def _overload_exp(x: Any) -> Callable[..., Any]:
    def exp(x: Any) -> Any:
        x = min(max(f32(x), f32(-80)), f32(80))
        biased_exponent = i32(x / LN2 + f32(127.5))
        r = x - (f32(biased_exponent) - f32(127)) * LN2
        series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * f32(1 / 120)))))
        return series * _bitcast(i32(biased_exponent << 23))

    return exp


@overload(elementwise.compute_cube_root, jit_options=INLINED)
def _overload_cube_root(x: Any) -> Callable[..., Any]:
    def compute_cube_root(x: Any) -> Any:
        # A float's bit pattern approximates its logarithm: an initial estimate of x^(-1/3).
        x = max(f32(x), f32(1e-12))
        inverse = _bitcast(i32(f32(ONE_BITS * (4 / 3) - 2**19 * 1.4) - f32(_bitcast(x)) * f32(1 / 3)))
        estimate = x * inverse * inverse
        e = f32(1) - estimate * inverse  # the root is estimate * (1 - e)^(-2/3), and |e| < 0.11
        return estimate * (f32(1) + e * (f32(2 / 3) + e * (f32(5 / 9) + e * (f32(40 / 81) + e * f32(110 / 243)))))

    return compute_cube_root


@overload(elementwise.apply_inverse_gamma, jit_options=INLINED)
def _overload_inverse_gamma(x: Any) -> Callable[..., Any]:
    def apply_inverse_gamma(x: Any) -> Any:
        c, r = POWER_FIVE_THIRDS, np.sqrt(np.sqrt(min(max(f32(x), f32(0)), f32(1.01))))
        return c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * (c[4] + r * c[5]))))

    return apply_inverse_gamma


@overload(elementwise.clip_to_unit, jit_options=INLINED)
def _overload_clip_to_unit(x: Any) -> Callable[..., Any]:
    def clip_to_unit(x: Any) -> Any:
        return min(max(x, f32(0)), f32(1))

    return clip_to_unit


@overload(elementwise.select, jit_options=INLINED)
def _overload_select(condition: Any, if_true: Any, if_false: Any) -> Callable[..., Any]:
    def select(condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    return select
