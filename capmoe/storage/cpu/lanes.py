"""Vectors of 16 lanes for Numba, which LLVM maps to whatever SIMD the CPU has.

Numba's own vectorizer gives up on loops as short as a quantized block, at up to ten times the cost.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16


class _Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        super().__init__(f"{LANES} x {element}")
        self.element = element


_INTS, _FLOATS = _Lanes(types.int32), _Lanes(types.float32)


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


def _address(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    pointer = builder.gep(context.make_array(array_type)(context, builder, array).data, [at])
    vector = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(pointer, vector.as_pointer())


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    """The 16 floats from array[at], or the 16 bytes, each widened to an integer."""
    lanes = _FLOATS if array.dtype == types.float32 else _INTS

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_address(context, builder, array, *args), align=1)
        return values if lanes == _FLOATS else builder.zext(values, context.get_value_type(lanes))

    return lanes(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, at: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, *args[:2]), align=4)

    return types.void(array, types.intp, _FLOATS), generate


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Starts loading the cache line of array[at], which need not exist."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 2, 1)]  # to read, into L2, data
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in (pointer, *flags)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, *flags])

    return types.void(array, types.intp), generate


@intrinsic
def lane_numbers(typing: Any) -> Any:
    def generate(context: Any, *_: Any) -> Any:
        return ir.Constant(context.get_value_type(_INTS), list(range(LANES)))

    return _INTS(), generate


@intrinsic
def signed(typing: Any, values: Any) -> Any:
    """Each lane's low byte as a signed number."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low = builder.trunc(args[0], ir.VectorType(ir.IntType(8), LANES))
        return builder.sext(low, args[0].type)

    return _INTS(_INTS), generate


@intrinsic
def lane_sum(typing: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        for distance in (8, 4, 2, 1):
            partners = context.get_value_type(_INTS)([lane ^ distance for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(_FLOATS), generate


@intrinsic
def pick(typing: Any, values: Any, at: Any) -> Any:
    """values[at] in every lane, for one index or one in each lane. Constant ones make a shuffle."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        found, indices = args[0], _as_lanes(context, builder, args[1], at, _INTS)
        for lane in map(ir.IntType(32), range(LANES)):
            value = builder.extract_element(args[0], builder.extract_element(indices, lane))
            found = builder.insert_element(found, value, lane)
        return found

    return values(values, at), generate


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, wanted: _Lanes) -> Any:
    vector = context.get_value_type(wanted)
    if isinstance(given, _Lanes):
        return value if given == wanted else builder.sitofp(value, vector)
    scalar = context.cast(builder, value, given, wanted.element)
    first = builder.insert_element(vector(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, context.get_value_type(_INTS)(None))


def _define(function: Any, on_ints: str, on_floats: str = "") -> None:
    """An operator on vectors, or a vector and a scalar. Integers beside floats become floats."""

    @type_callable(function)
    def result(context: Any) -> Any:
        def typer(left: Any, right: Any) -> _Lanes | None:
            if not any(isinstance(side, _Lanes) for side in (left, right)):
                return None
            floats = any(side in (_FLOATS, types.float32) for side in (left, right))
            return _FLOATS if floats else _INTS

        return typer

    @lower_builtin(function, _Lanes, _Lanes)
    @lower_builtin(function, _Lanes, types.Number)
    @lower_builtin(function, types.Number, _Lanes)
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = signature.return_type
        sides = [
            _as_lanes(context, builder, *pair, lanes)
            for pair in zip(args, signature.args, strict=True)
        ]
        if lanes == _INTS:
            return getattr(builder, on_ints)(*sides)
        return getattr(builder, on_floats)(*sides, flags=("contract",))


_define(operator.and_, "and_")
_define(operator.or_, "or_")
_define(operator.lshift, "shl")
_define(operator.rshift, "lshr")
_define(operator.add, "add", "fadd")
_define(operator.sub, "sub", "fsub")
_define(operator.mul, "mul", "fmul")
