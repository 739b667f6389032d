"""The innermost loop of a bfloat16 product with AVX-512 BF16, as LLVM code: Numba has no vector type.

    tile(rows, panels, onto, out, row, panel, place)

multiplies a few of `rows` [count, depth], from `row` on, by one of `panels` [count, depth, PANEL]. Each of
their elements is a pair of bfloat16 values. The sums stay in registers, and go to that panel's columns of
`out`, from row `place` on, after `onto` is added: either a bias or a matrix like `out`.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, PANEL = 16, 64


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_NUMBER, _WORD, _HALF = cgutils.intp_t, ir.IntType(32), _BFloat()
_FLOATS, _WORDS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), _WORD, _HALF))
_PAIRS = ir.VectorType(_HALF, 2 * LANES)


def _generate(height: int, context: Any, builder: Any, signature: Any, values: Any) -> None:
    rows, panels, onto, out = zip(signature.args[:4], values, strict=False)
    row, panel, place = values[4:]

    def size(array: Any) -> Any:
        return builder.extract_value(context.make_array(array[0])(context, builder, array[1]).shape, 1)

    def at(kind: Any, array: Any, *index: Any) -> Any:
        fields = context.make_array(array[0])(context, builder, array[1])
        address = cgutils.get_item_pointer(context, builder, array[0], fields, index[-array[0].ndim :])
        return builder.bitcast(address, kind.as_pointer())

    def broadcast(word: Any) -> Any:
        lone = builder.insert_element(_WORDS(None), word, _WORD(0))
        return builder.shuffle_vector(lone, lone, _WORDS(None))

    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)

    def cell(i: int, j: int) -> tuple[Any, Any]:
        return builder.add(place, _NUMBER(i)), builder.add(first, _NUMBER(j))

    first, columns = builder.mul(panel, _NUMBER(PANEL)), range(0, PANEL, LANES)
    # Prefetch the output, so that it is in cache by the time the sums are ready.
    for i, j in product(range(height), columns[:: 32 // out[0].dtype.bitwidth]):
        call("prefetch.p0", ir.VoidType(), at(_WORD, out, *cell(i, j)), _WORD(1), _WORD(3), _WORD(1))
    sums = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in columns] for _ in range(height)]
    with cgutils.for_range(builder, size(rows)) as loop:
        weights = [builder.load(at(_PAIRS, panels, panel, loop.index, _NUMBER(j)), align=4) for j in columns]
        for i, totals in enumerate(sums):
            pair = broadcast(builder.load(at(_WORD, rows, builder.add(row, _NUMBER(i)), loop.index)))
            for total, weight in zip(totals, weights, strict=True):
                operands = builder.load(total), weight, builder.bitcast(pair, _PAIRS)
                builder.store(call("x86.avx512bf16.dpbf16ps.512", _FLOATS, *operands), total)

    left = broadcast(builder.trunc(builder.sub(size(out), first), _WORD))
    for i, totals in enumerate(sums):
        for j, total in zip(columns, totals, strict=True):
            index = cell(i, j)
            inside = _WORD(1), builder.icmp_signed("<", _WORDS(list(range(j, j + LANES))), left)
            more = call("masked.load.v16f32.p0", _FLOATS, at(_FLOATS, onto, *index), *inside, _FLOATS(None))
            value, store = builder.fadd(builder.load(total), more), "masked.store.v16f32.p0"
            if out[0].dtype == types.uint16:
                value = call("x86.avx512bf16.cvtneps2bf16.512", _HALVES, value)
                store = "masked.store.v16bf16.p0"
            call(store, ir.VoidType(), value, at(value.type, out, *index), *inside)


def tile(height: int) -> Any:
    """The intrinsic for `height` rows at a time."""

    def typed(_: Any, rows: Any, panels: Any, onto: Any, out: Any, row: Any, panel: Any, place: Any) -> Any:
        signature = types.none(rows, panels, onto, out, types.intp, types.intp, types.intp)
        return signature, lambda *given: _generate(height, *given)

    return intrinsic(typed)
