"""Matrix products in bfloat16, from operands and into results of either precision.

PyTorch's oneDNN repacks the weights in every call, compiles code for each new number of rows, and needs
bfloat16 copies of its operands. At our sizes that costs as much as the arithmetic. Here the weights are
packed once, as `panels` [outputs / PANEL, inputs / 2, PANEL], and the inputs are rounded while in cache.
"""

import numpy as np
from numpy import uint16, uint32

from rejoinder.agents.kernels.launch import Array, inlined, kernel
from rejoinder.agents.kernels.scalars import part_of, to_bfloat16, to_float32
from rejoinder.agents.kernels.tiles import PANEL, tile

ROWS, TOKENS, OUTPUTS = 192, 512, 192
"""Block sizes that fit the cache: input rows in `multiply`, and tokens and outputs in `weight_gradient`."""

_six, _two, _one = tile(6), tile(2), tile(1)


@inlined
def _tiles(
    rows: Array, count: int, panels: Array, first: int, last: int, onto: Array, out: Array, top: int
) -> None:
    for panel in range(first, last):
        for i in range(0, count - 5, 6):
            _six(rows, panels, onto, out, i, panel, top + i)
        for i in range(count - count % 6, count - 1, 2):
            _two(rows, panels, onto, out, i, panel, top + i)
        if count % 2:
            _one(rows, panels, onto, out, count - 1, panel, top + count - 1)


@inlined
def _round(values: Array, rows: Array) -> None:
    for i in range(len(values)):
        for k in range(values.shape[1]):
            rows[i, k] = to_bfloat16(values[i, k])


@inlined
def _interleave(values: Array, left: int, count: int, pairs: Array) -> None:
    """Pairs each two rows of `values`, in `count` of its columns from `left` on."""
    start = np.uintp(left)  # an index that cannot be negative vectorises
    for k in range(len(values) // 2):
        for j in range(np.uintp(count)):
            low, high = values[2 * k, start + np.uintp(j)], values[2 * k + 1, start + np.uintp(j)]
            pairs[k, j] = uint32(to_bfloat16(low)) | uint32(to_bfloat16(high)) << 16
    if len(values) % 2:
        for j in range(count):
            pairs[len(values) // 2, j] = to_bfloat16(values[-1, left + j])


@kernel
def pack(part: int, parts: int, weight: Array, panels: Array) -> None:
    """From `weight` [outputs, inputs]."""
    rows = np.zeros((PANEL, 2 * panels.shape[1]), uint16)
    pairs = rows.view(uint32)
    first, last = part_of(len(panels), part, parts)
    for panel in range(first, last):
        _round(weight[panel * PANEL : (panel + 1) * PANEL], rows)
        for k in range(panels.shape[1]):
            for j in range(PANEL):
                panels[panel, k, j] = pairs[j, k]


@inlined
def _pack_transposed(weight: Array, panels: Array, first: int, last: int) -> None:
    for panel in range(first, last):
        _interleave(weight, panel * PANEL, min(PANEL, weight.shape[1] - panel * PANEL), panels[panel])


@kernel
def pack_transposed(part: int, parts: int, weight: Array, panels: Array) -> None:
    """From `weight` [inputs, outputs]."""
    _pack_transposed(weight, panels, *part_of(len(panels), part, parts))


@kernel
def multiply(part: int, parts: int, inputs: Array, panels: Array, bias: Array, out: Array) -> None:
    """out = inputs @ weight.T + bias"""
    # Threads divide the output columns between them or, if there are many, the rows.
    (start, stop), (first, last) = (0, len(inputs)), part_of(len(panels), part, parts)
    if len(inputs) > min(ROWS * parts, out.shape[1] // 2):
        (start, stop), (first, last) = part_of(len(inputs), part, parts), (0, len(panels))
    rows = np.zeros((min(ROWS, stop - start), 2 * panels.shape[1]), uint16)
    for top in range(start, stop, ROWS):
        count = min(ROWS, stop - top)
        _round(inputs[top : top + count], rows)
        _tiles(rows.view(uint32), count, panels, first, last, bias, out, top)


@kernel
def weight_gradient(part: int, parts: int, grad: Array, inputs: Array, out: Array, sums: Array) -> None:
    """out = grad.T @ inputs and, unless it is empty, sums += grad.sum(0)"""
    start, stop = part_of(len(out), part, parts)
    out[start:stop] = 0
    panels = np.empty((-(-out.shape[1] // PANEL), TOKENS // 2, PANEL), uint32)
    pairs = np.empty((TOKENS // 2, OUTPUTS), uint32)
    for first in range(0, len(grad), TOKENS):
        block = grad[first : first + TOKENS]
        _pack_transposed(inputs[first : first + TOKENS], panels, 0, len(panels))
        for top in range(start, stop, OUTPUTS):
            count = min(OUTPUTS, stop - top)
            _interleave(block, top, count, pairs)
            _tiles(pairs[: (len(block) + 1) // 2].T, count, panels, 0, len(panels), out, out, top)
        for i in range(len(block) if len(sums) else 0):
            own, totals = block[i, start:stop], sums[start:stop]
            for j in range(stop - start):
                totals[j] += to_float32(own[j])
