"""Arithmetic on single values, in forms that the compiler can vectorise. bfloat16 arrives as uint16."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload
from numpy import float32, int32, uint16, uint32

from rejoinder.agents.kernels.launch import Array, inlined

ZERO, ONE, TWO = float32(0), float32(1), float32(2)


def _bit_cast(source: Any, target: Any) -> Any:
    def typed(_: Any, value: Any) -> Any:
        return target(source), lambda context, builder, _, given: builder.bitcast(
            given[0], context.get_value_type(target)
        )

    return intrinsic(typed)


_bits, _from_bits = _bit_cast(types.float32, types.int32), _bit_cast(types.int32, types.float32)


# Numba picks the code of these three by their arguments' types, from the overloads below.
def to_float32(stored: Any) -> Any:
    """An array's element as float32."""
    raise NotImplementedError


def to_type_of(array: Array, value: Any) -> Any:
    """A float32 as an element of `array`."""
    raise NotImplementedError


def to_bfloat16(stored: Any) -> Any:
    """An array's element as bfloat16."""
    raise NotImplementedError


@overload(to_float32, strict=False)
def _to_float32(stored: Any) -> Any:
    if stored == types.uint16:
        return lambda stored: _from_bits(int32(int32(stored) << 16))
    return lambda stored: stored


@overload(to_type_of, strict=False)
def _to_type_of(array: Any, value: Any) -> Any:
    return (
        (lambda array, value: _rounded(value)) if array.dtype == types.uint16 else lambda array, value: value
    )


@overload(to_bfloat16, strict=False)
def _to_bfloat16(stored: Any) -> Any:
    return (lambda stored: stored) if stored == types.uint16 else lambda stored: _rounded(stored)


@inlined
def _rounded(value: float32) -> uint16:
    bits = uint32(_bits(value))
    return uint16(uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@inlined
def exp(x: float32) -> float32:
    """Good to 3e-7. Below -60 it is 0, which keeps slow subnormal numbers out of later products."""
    x = float32(60) if x > float32(60) else x
    whole = np.rint(x * float32(1.442695041))
    r = x - whole * float32(0.6931471806)
    series = float32(0.1666711) + r * (float32(0.04189860) + r * float32(0.008312525))
    series = ONE + r * (ONE + r * (float32(0.4999923) + r * series))
    # Adding 1.5 * 2**23 leaves a whole number in the low bits.
    power = _from_bits(int32(_bits(whole + float32(12583039)) << 23))
    return ZERO if x < float32(-60) else series * power


@inlined
def sigmoid(x: float32) -> float32:
    return ONE / (ONE + exp(-x))


@inlined
def tanh(x: float32) -> float32:
    return TWO * sigmoid(TWO * x) - ONE


@inlined
def largest(row: Array) -> float32:
    """Compares the values as integers, whose maximum vectorises."""
    top = int32(-(2**31))
    for column in range(len(row)):
        bits = _bits(to_float32(row[column]))
        top = max(top, int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return _from_bits(int32(top ^ ((top >> 31) & 0x7FFFFFFF)))


@inlined
def part_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one thread's share of `count` items."""
    return count * part // parts, count * (part + 1) // parts
