"""Layer normalisation and dropout, with the change of precision folded in. Arrays are [rows, width]."""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, inlined, kernel
from rejoinder.agents.kernels.scalars import ONE, ZERO, dropout_row, part_of, to_float32, to_type_of

EPSILON = 1e-5
"""PyTorch's default."""


@inlined
def _moments(inputs: Array, row: int) -> tuple[float32, float32]:
    """The mean, and one over the standard deviation."""
    width, total, squares = inputs.shape[1], ZERO, ZERO
    for j in range(width):
        total += inputs[row, j]
    mean = total / float32(width)
    for j in range(width):
        squares += (inputs[row, j] - mean) * (inputs[row, j] - mean)
    return mean, ONE / np.sqrt(squares / float32(width) + float32(EPSILON))


@kernel
def forward(
    part: int, parts: int, inputs: Array, gain: Array, bias: Array, rate: float, seed: int, out: Array
) -> None:
    mask = np.ones(len(gain), float32)
    start, stop = part_of(len(inputs), part, parts)
    for i in range(start, stop):
        mean, scale = _moments(inputs, i)
        if rate:
            dropout_row(mask, rate, seed, i)
        for j in range(len(gain)):
            out[i, j] = to_type_of(out, ((inputs[i, j] - mean) * scale * gain[j] + bias[j]) * mask[j])


@kernel
def backward(
    part: int,
    parts: int,
    grad: Array,
    inputs: Array,
    gain: Array,
    rate: float,
    seed: int,
    grad_inputs: Array,
    grad_affine: Array,
) -> None:
    """Fills `grad_inputs`, and adds to the gradients of gain and bias in `grad_affine` [parts, 2, width]."""
    width = len(gain)
    mask, scaled = np.ones(width, float32), np.empty(width, float32)
    start, stop = part_of(len(inputs), part, parts)
    for i in range(start, stop):
        mean, scale = _moments(inputs, i)
        if rate:
            dropout_row(mask, rate, seed, i)
        total, along = ZERO, ZERO
        for j in range(width):
            given, unit = to_float32(grad[i, j]) * mask[j], (inputs[i, j] - mean) * scale
            grad_affine[part, 0, j] += given * unit
            grad_affine[part, 1, j] += given
            scaled[j] = given * gain[j]
            total += given * gain[j]
            along += given * gain[j] * unit
        total, along = total / float32(width), along * scale / float32(width)
        for j in range(width):
            grad_inputs[i, j] = (scaled[j] - total - (inputs[i, j] - mean) * along) * scale
