"""One time step of a GRU or an LSTM, after its two matrix products.

`given` and `hidden` are the products of the inputs and of the last outputs, [tokens, gates, width]. The
step's tokens are `size` rows from `start`. `state` [rows, width] is a GRU's output or an LSTM's cell, and
`earlier` records its value before each token. In the backward pass, `grad` is the gradient that reaches the
outputs from other operations, and `grad_state` the one that flows back from the next step's state.
"""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, inlined, kernel
from rejoinder.agents.kernels.scalars import ONE, part_of, sigmoid, tanh, to_float32, to_type_of


@inlined
def _activate(given: Array, hidden: Array, i: int, gates: Array) -> None:
    """Fills `gates` [gates, width] for token `i`, in PyTorch's order. The third is the candidate."""
    gru = len(gates) == 3
    for k in range(len(gates)):
        if k != 2:
            for j in range(gates.shape[1]):
                gates[k, j] = sigmoid(to_float32(given[i, k, j]) + to_float32(hidden[i, k, j]))
    for j in range(gates.shape[1]):
        gates[2, j] = tanh(
            to_float32(given[i, 2, j]) + to_float32(hidden[i, 2, j]) * (gates[0, j] if gru else ONE)
        )


@kernel
def forward(
    part: int,
    parts: int,
    start: int,
    size: int,
    given: Array,
    hidden: Array,
    state: Array,
    earlier: Array,
    out: Array,
) -> None:
    gates, width = np.empty(given.shape[1:], float32), given.shape[2]
    first, stop = part_of(size, part, parts)
    for row in range(first, stop):
        i = start + row
        _activate(given, hidden, i, gates)
        for j in range(width):
            earlier[i, j] = state[row, j]
        if len(gates) == 3:
            for j in range(width):
                out[i, j] = state[row, j] = gates[2, j] + gates[1, j] * (state[row, j] - gates[2, j])
        else:
            for j in range(width):
                state[row, j] = gates[1, j] * state[row, j] + gates[0, j] * gates[2, j]
            for j in range(width):
                out[i, j] = gates[3, j] * tanh(state[row, j])


@kernel
def backward(
    part: int,
    parts: int,
    start: int,
    size: int,
    given: Array,
    hidden: Array,
    earlier: Array,
    grad: Array,
    grad_state: Array,
    grad_given: Array,
    grad_hidden: Array,
) -> None:
    gates, found, width = (
        np.empty(given.shape[1:], float32),
        np.empty(given.shape[1:], float32),
        given.shape[2],
    )
    first, stop = part_of(size, part, parts)
    for row in range(first, stop):
        i = start + row
        _activate(given, hidden, i, gates)
        if len(gates) == 3:
            for j in range(width):
                grad_state[row, j] += grad[i, j]
            for j in range(width):
                found[2, j] = grad_state[row, j] * (ONE - gates[1, j]) * (ONE - gates[2, j] * gates[2, j])
            for j in range(width):
                found[0, j] = found[2, j] * to_float32(hidden[i, 2, j])
            for j in range(width):
                found[1, j] = grad_state[row, j] * (earlier[i, j] - gates[2, j])
        else:
            for j in range(width):
                found[3, j] = tanh(gates[1, j] * earlier[i, j] + gates[0, j] * gates[2, j])
            for j in range(width):
                grad_state[row, j] += grad[i, j] * gates[3, j] * (ONE - found[3, j] * found[3, j])
                found[3, j] *= grad[i, j]
            for j in range(width):
                found[0, j] = grad_state[row, j] * gates[2, j]
                found[1, j] = grad_state[row, j] * earlier[i, j]
            for j in range(width):
                found[2, j] = grad_state[row, j] * gates[0, j] * (ONE - gates[2, j] * gates[2, j])
        for j in range(width):
            grad_state[row, j] *= gates[1, j]
        for k in range(len(gates)):
            for j in range(width):
                slope = ONE if k == 2 else gates[k, j] * (ONE - gates[k, j])
                grad_given[i, k, j] = grad_hidden[i, k, j] = to_type_of(grad_given, found[k, j] * slope)
        if len(gates) == 3:
            for j in range(width):
                grad_hidden[i, 2, j] = to_type_of(grad_hidden, found[2, j] * gates[0, j])
