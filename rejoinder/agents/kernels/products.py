"""A matrix product for the last few rows of a batch, which cost oneDNN more to set up than to multiply."""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, compiled
from rejoinder.agents.kernels.scalars import ZERO, like, share, wide


@compiled
def multiply(part: int, parts: int, inputs: Array, weight: Array, bias: Array, out: Array) -> None:
    """out = inputs @ weight.T, plus `bias` unless that is empty."""
    rows, width = np.empty(inputs.shape, float32), inputs.shape[1]
    for i in range(len(rows)):
        for k in range(width):
            rows[i, k] = wide(inputs[i, k])
    start, stop = share(len(weight), part, parts)
    for j in range(start, stop):
        for i in range(len(rows)):
            total = ZERO
            for k in range(width):
                total += rows[i, k] * wide(weight[j, k])
            out[i, j] = like(out, total + wide(bias[j]) if len(bias) else total)
