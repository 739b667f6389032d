"""The SRU's recurrence on a CPU. A few rows run through all their time steps while their memory is in cache.

`product` is [tokens, 3, width]: value, forget gate and reset gate. Row r's token at time t lies at
starts[t] + r, and rows come longest first, so threads take turns at bands of rows to even out their work.
"""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, inlined, kernel
from rejoinder.agents.kernels.scalars import ONE, sigmoid, tanh, to_float32, to_type_of

BAND = 8
"""Rows that go through time together, so that memory is read in long runs."""


@inlined
def _visits(part: int, parts: int, starts: Array, lengths: Array) -> list[tuple[int, int]]:
    """This part's rows and tokens, in order."""
    return [
        (row, starts[time] + row)
        for first in range(part * BAND, len(lengths), parts * BAND)
        for time in range(lengths[first])
        for row in range(first, min(first + BAND, len(lengths)))
        if time < lengths[row]
    ]


@kernel
def forward(
    part: int,
    parts: int,
    product: Array,
    bias: Array,
    skip: Array,
    starts: Array,
    lengths: Array,
    memory: Array,
    earlier: Array,
    out: Array,
) -> None:
    """Advances `memory` [rows, width]. Unless it is empty, `earlier` gets the memory before each token."""
    width = skip.shape[1]
    for row, i in _visits(part, parts, starts, lengths):
        if len(earlier):
            for j in range(width):
                earlier[i, j] = to_type_of(earlier, memory[row, j])
        for j in range(width):
            value, forget = to_float32(product[i, 0, j]), sigmoid(to_float32(product[i, 1, j]) + bias[0, j])
            memory[row, j] = value + forget * (memory[row, j] - value)
        for j in range(width):
            reset = sigmoid(to_float32(product[i, 2, j]) + bias[1, j])
            out[i, j] = skip[i, j] + reset * (tanh(memory[row, j]) - skip[i, j])


@kernel
def backward(
    part: int,
    parts: int,
    grad: Array,
    product: Array,
    bias: Array,
    skip: Array,
    starts: Array,
    lengths: Array,
    earlier: Array,
    grad_product: Array,
    grad_skip: Array,
    grad_memory: Array,
    grad_bias: Array,
) -> None:
    """`grad_memory` [rows, width] and `grad_bias` [parts, 2, width] start at zero."""
    width = skip.shape[1]
    # Several short loops vectorise where one long one, over so many arrays, would not.
    forget, reset, squashed = np.empty(width, float32), np.empty(width, float32), np.empty(width, float32)
    for row, i in _visits(part, parts, starts, lengths)[::-1]:
        for j in range(width):
            forget[j] = sigmoid(to_float32(product[i, 1, j]) + bias[0, j])
            reset[j] = sigmoid(to_float32(product[i, 2, j]) + bias[1, j])
        for j in range(width):
            value = to_float32(product[i, 0, j])
            squashed[j] = tanh(value + forget[j] * (to_float32(earlier[i, j]) - value))
        for j in range(width):
            grad_skip[i, j] = grad[i, j] * (ONE - reset[j])
            grad_memory[row, j] += grad[i, j] * reset[j] * (ONE - squashed[j] * squashed[j])
        for j in range(width):
            gate = grad_skip[i, j] * reset[j] * (squashed[j] - skip[i, j])
            grad_product[i, 2, j] = to_type_of(grad_product, gate)
            grad_bias[part, 1, j] += gate
        for j in range(width):
            through = grad_memory[row, j] * (ONE - forget[j])
            gate = through * forget[j] * (to_float32(earlier[i, j]) - to_float32(product[i, 0, j]))
            grad_product[i, 0, j] = to_type_of(grad_product, through)
            grad_product[i, 1, j] = to_type_of(grad_product, gate)
            grad_bias[part, 0, j] += gate
            grad_memory[row, j] *= forget[j]
