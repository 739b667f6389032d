"""Layer normalisation and dropout, with the change of precision folded in. Arrays are [rows, width]."""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, compiled, threaded
from rejoinder.agents.kernels.scalars import ONE, ZERO, dropout_row, like, share, wide

EPSILON = 1e-5


@compiled
def _moments(inputs: Array, row: int) -> tuple[float32, float32]:
    """The mean, and one over the standard deviation."""
    width, total, squares = inputs.shape[1], ZERO, ZERO
    for j in range(width):
        total += inputs[row, j]
    mean = total / float32(width)
    for j in range(width):
        squares += (inputs[row, j] - mean) * (inputs[row, j] - mean)
    return mean, ONE / np.sqrt(squares / float32(width) + float32(EPSILON))


@threaded
def normalise(
    part: int, parts: int, inputs: Array, gain: Array, bias: Array, rate: float, seed: int, out: Array
) -> None:
    mask = np.ones(len(gain), float32)
    start, stop = share(len(inputs), part, parts)
    for i in range(start, stop):
        mean, scale = _moments(inputs, i)
        if rate:
            dropout_row(mask, rate, seed, i)
        for j in range(len(gain)):
            out[i, j] = like(out, ((inputs[i, j] - mean) * scale * gain[j] + bias[j]) * mask[j])


@threaded
def normalise_backward(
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
    """Adds to `grad_inputs`, and to the gradients of gain and bias in `grad_affine` [parts, 2, width]."""
    width = len(gain)
    mask, scaled = np.ones(width, float32), np.empty(width, float32)
    start, stop = share(len(inputs), part, parts)
    for i in range(start, stop):
        mean, scale = _moments(inputs, i)
        if rate:
            dropout_row(mask, rate, seed, i)
        total, along = ZERO, ZERO
        for j in range(width):
            given, unit = wide(grad[i, j]) * mask[j], (inputs[i, j] - mean) * scale
            grad_affine[part, 0, j] += given * unit
            grad_affine[part, 1, j] += given
            scaled[j] = given * gain[j]
            total += given * gain[j]
            along += given * gain[j] * unit
        total, along = total / float32(width), along * scale / float32(width)
        for j in range(width):
            grad_inputs[i, j] += (scaled[j] - total - (inputs[i, j] - mean) * along) * scale


@threaded
def drop(part: int, parts: int, inputs: Array, rate: float, seed: int, onto: Array, out: Array) -> None:
    """out = dropout(inputs), plus `onto` unless that is empty. It is its own backward pass."""
    mask = np.ones(inputs.shape[1], float32)
    start, stop = share(len(inputs), part, parts)
    for i in range(start, stop):
        if rate:
            dropout_row(mask, rate, seed, i)
        if len(onto):
            for j in range(len(mask)):
                out[i, j] = like(out, onto[i, j] + wide(inputs[i, j]) * mask[j])
        else:
            for j in range(len(mask)):
                out[i, j] = like(out, wide(inputs[i, j]) * mask[j])
