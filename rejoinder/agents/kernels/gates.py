"""One time step of a GRU or an LSTM, after its two matrix products.

`given` and `hidden` are the products of the inputs and of the last outputs, [tokens, gates, width], and the
step's tokens are `size` rows from `start`. `kept` [rows, width] is what the gates carry over: a GRU's output
or an LSTM's cell. `earlier` records it before each token. Going back, `grad` holds all of the output's
gradient but the part in `grad_kept`.
"""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, compiled, threaded
from rejoinder.agents.kernels.scalars import ONE, like, share, sigmoid, tanh, wide


@compiled
def _open(given: Array, hidden: Array, i: int, gates: Array) -> None:
    """Fills `gates` [gates, width] for token `i`, in PyTorch's order. The third is the candidate."""
    gru = len(gates) == 3
    for k in range(len(gates)):
        if k != 2:
            for j in range(gates.shape[1]):
                gates[k, j] = sigmoid(wide(given[i, k, j]) + wide(hidden[i, k, j]))
    for j in range(gates.shape[1]):
        gates[2, j] = tanh(wide(given[i, 2, j]) + wide(hidden[i, 2, j]) * (gates[0, j] if gru else ONE))


@threaded
def advance(
    part: int,
    parts: int,
    start: int,
    size: int,
    given: Array,
    hidden: Array,
    kept: Array,
    earlier: Array,
    out: Array,
) -> None:
    gates, width = np.empty(given.shape[1:], float32), given.shape[2]
    first, stop = share(size, part, parts)
    for row in range(first, stop):
        i = start + row
        _open(given, hidden, i, gates)
        for j in range(width):
            earlier[i, j] = kept[row, j]
        if len(gates) == 3:
            for j in range(width):
                out[i, j] = kept[row, j] = gates[2, j] + gates[1, j] * (kept[row, j] - gates[2, j])
        else:
            for j in range(width):
                kept[row, j] = gates[1, j] * kept[row, j] + gates[0, j] * gates[2, j]
            for j in range(width):
                out[i, j] = gates[3, j] * tanh(kept[row, j])


@threaded
def retreat(
    part: int,
    parts: int,
    start: int,
    size: int,
    given: Array,
    hidden: Array,
    earlier: Array,
    grad: Array,
    grad_kept: Array,
    grad_given: Array,
    grad_hidden: Array,
) -> None:
    gates, found, width = (
        np.empty(given.shape[1:], float32),
        np.empty(given.shape[1:], float32),
        given.shape[2],
    )
    first, stop = share(size, part, parts)
    for row in range(first, stop):
        i = start + row
        _open(given, hidden, i, gates)
        if len(gates) == 3:
            for j in range(width):
                grad_kept[row, j] += grad[i, j]
            for j in range(width):
                found[2, j] = grad_kept[row, j] * (ONE - gates[1, j]) * (ONE - gates[2, j] * gates[2, j])
            for j in range(width):
                found[0, j] = found[2, j] * wide(hidden[i, 2, j])
            for j in range(width):
                found[1, j] = grad_kept[row, j] * (earlier[i, j] - gates[2, j])
        else:
            for j in range(width):
                found[3, j] = tanh(gates[1, j] * earlier[i, j] + gates[0, j] * gates[2, j])
            for j in range(width):
                grad_kept[row, j] += grad[i, j] * gates[3, j] * (ONE - found[3, j] * found[3, j])
                found[3, j] *= grad[i, j]
            for j in range(width):
                found[0, j] = grad_kept[row, j] * gates[2, j]
                found[1, j] = grad_kept[row, j] * earlier[i, j]
            for j in range(width):
                found[2, j] = grad_kept[row, j] * gates[0, j] * (ONE - gates[2, j] * gates[2, j])
        for j in range(width):
            grad_kept[row, j] *= gates[1, j]
        for k in range(len(gates)):
            for j in range(width):
                slope = ONE if k == 2 else gates[k, j] * (ONE - gates[k, j])
                grad_given[i, k, j] = grad_hidden[i, k, j] = like(grad_given, found[k, j] * slope)
        if len(gates) == 3:
            for j in range(width):
                grad_hidden[i, 2, j] = like(grad_hidden, found[2, j] * gates[0, j])
