"""Fixed-width float32 SIMD vectors for Numba. They stay in registers, and avoid the startup cost of short loops.

They support arithmetic, `min` and `max`, also with a scalar. LLVM maps them to the processor's SIMD instructions.
`load` and `store` require a contiguous last axis and, like Numba's indexing, do not check bounds.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from monai_ext.utils.numba_cache import OPTIONS, create_compiler

inline_kernel = njit(forceinline=True, **OPTIONS)
compile_kernel = create_compiler(sys.modules[__name__])


class SIMDVector(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"SIMDVector({count})")
        self.count, self.llvm_type = count, ir.VectorType(ir.FloatType(), count)


@register_model(SIMDVector)
class _SIMDVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SIMDVector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> Any:
    array_type, index_type = signature.args[:2]
    parts = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    index = [context.cast(builder, part, value_type, types.intp) for part, value_type in parts]
    array = context.make_array(array_type)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, ir.VectorType(context.get_data_type(array_type.dtype), count).as_pointer())


def _broadcast_scalar(context: Any, builder: Any, value: Any, value_type: Any, vector_type: SIMDVector) -> Any:
    if isinstance(value_type, SIMDVector):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    zeros = ir.VectorType(ir.IntType(32), vector_type.count)(None)
    first = builder.insert_element(vector_type.llvm_type(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, zeros)


def _type_full(_context: Any, count: Any, value: Any) -> Any:
    """Type ``full(count, value)``: a vector of `count` copies of `value`. `count` must be a compile-time constant."""
    vector_type = SIMDVector(count.literal_value)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _broadcast_scalar(context, builder, arguments[1], value, vector_type)

    return vector_type(count, value), generate_code


def _type_load(_context: Any, array: Any, index: Any, count: Any) -> Any:
    """Type ``load(array, index, count)``: `count` float32 or uint16 values that start at the tuple `index`."""
    vector_type = SIMDVector(count.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _get_vector_pointer(context, builder, signature, arguments, vector_type.count)
        values = builder.load(address, align=array.dtype.bitwidth // 8)
        return values if array.dtype == types.float32 else builder.uitofp(values, vector_type.llvm_type)

    return vector_type(array, index, count), generate_code


def _type_store(_context: Any, array: Any, index: Any, vector_type: Any) -> Any:
    """Type ``store(array, index, vector)``, the inverse of `load`. A uint16 `array` gets truncated values."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, values = _get_vector_pointer(context, builder, signature, arguments, vector_type.count), arguments[2]
        if array.dtype != types.float32:
            values = builder.fptoui(values, ir.VectorType(ir.IntType(16), vector_type.count))
        builder.store(values, address, align=array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(array, index, vector_type), generate_code


def _type_sqrt(_context: Any, vector_type: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(vector_type.llvm_type, [vector_type.llvm_type])
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.sqrt.v{vector_type.count}f32")
        return builder.call(function, arguments)

    return vector_type(vector_type), generate_code


def _overload_operator(function: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    """Overload the binary `function` for vectors with the elementwise LLVM `instruction`."""

    def type_apply(_context: Any, left: Any, right: Any) -> Any:
        vector_type = left if isinstance(left, SIMDVector) else right

        def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            operands = zip(arguments, (left, right), strict=True)
            vectors = (_broadcast_scalar(context, builder, *operand, vector_type) for operand in operands)
            return instruction(builder, *vectors)

        return vector_type(left, right), generate_code

    apply: Any = intrinsic(type_apply)

    def call_intrinsic(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(function, jit_options={"forceinline": True, **OPTIONS})
    def select_implementation(left: Any, right: Any) -> Any:
        return call_intrinsic if SIMDVector in (type(left), type(right)) else None


full: Any = intrinsic(prefer_literal=True)(_type_full)
load: Any = intrinsic(prefer_literal=True)(_type_load)
store: Any = intrinsic(_type_store)
sqrt: Any = intrinsic(_type_sqrt)
_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)
_overload_operator(max, lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
_overload_operator(min, lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
