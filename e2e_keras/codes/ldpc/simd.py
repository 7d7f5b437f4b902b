"""A Numba type for one SIMD vector of int16, with the operators that the decoder needs.

Numba widens integer arithmetic to 64 bits and keeps loops' state in memory. An explicit LLVM
vector stays narrow and in registers, and LLVM splits it to fit any processor.

Numba's cache watches only decoder.py: after a change here, delete the `__pycache__` directory.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 32
_VECTOR = ir.VectorType(ir.IntType(16), LANE_COUNT)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Int16Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector_type = VectorType()


def _get_row_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(builder.bitcast(array.data, _VECTOR.as_pointer()), [values[1]])


def _make_intrinsic(function: Callable) -> Any:
    """Compiled code calls the result without the first argument, which type checkers cannot see."""
    return intrinsic(function)


@_make_intrinsic
def load_row(_: Any, array: Any, row: Any) -> Any:
    """One row of a contiguous int16 array [rows, LANE_COUNT]."""
    return _vector_type(array, types.intp), lambda *args: args[1].load(
        _get_row_pointer(*args), align=2
    )


@_make_intrinsic
def store_row(_: Any, array: Any, row: Any, value: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_row_pointer(context, builder, signature, values), align=2)

    return types.void(array, types.intp, _vector_type), emit_code


@_make_intrinsic
def broadcast_scalar(_: Any, number: Any) -> Any:
    """The same number in every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))

    return _vector_type(types.int16), emit_code


@_make_intrinsic
def select_negative(_: Any, condition: Any, if_negative: Any, otherwise: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.icmp_signed("<", values[0], _VECTOR(None)), *values[1:])

    return _vector_type(_vector_type, _vector_type, _vector_type), emit_code


def _make_binary_operation(emit_code: Callable) -> Any:
    @_make_intrinsic
    def resolve_types(_: Any, a: Any, b: Any) -> Any:
        return _vector_type(_vector_type, _vector_type), lambda _, builder, __, values: emit_code(
            builder, *values
        )

    return resolve_types


def _wrap_llvm_intrinsic(name: str) -> Any:
    def emit_code(builder: Any, a: Any, b: Any) -> Any:
        function_type = ir.FunctionType(_VECTOR, [_VECTOR, _VECTOR])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}i16"
        )
        return builder.call(function, [a, b])

    return _make_binary_operation(emit_code)


def _bind_operator(symbol: Callable, operation: Any) -> None:
    overload(symbol)(
        lambda a, b: (lambda a, b: operation(a, b)) if a == b == _vector_type else None
    )


minimum, maximum = _wrap_llvm_intrinsic("smin"), _wrap_llvm_intrinsic("smax")
add_saturating = _wrap_llvm_intrinsic("uadd.sat")  # as uint16
subtract_saturating = _wrap_llvm_intrinsic(
    "usub.sat"
)  # max(a − b, 0), for a and b that are not negative


@numba.njit
def absolute(value: Any) -> Any:
    return maximum(value, broadcast_scalar(0) - value)


_bind_operator(operator.add, _make_binary_operation(ir.IRBuilder.add))
_bind_operator(operator.sub, _make_binary_operation(ir.IRBuilder.sub))
_bind_operator(operator.mul, _make_binary_operation(ir.IRBuilder.mul))
_bind_operator(operator.and_, _make_binary_operation(ir.IRBuilder.and_))
_bind_operator(operator.or_, _make_binary_operation(ir.IRBuilder.or_))
_bind_operator(operator.xor, _make_binary_operation(ir.IRBuilder.xor))
_bind_operator(operator.rshift, _make_binary_operation(ir.IRBuilder.ashr))
