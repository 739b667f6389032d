"""Each row's log-probability of one column, a sample, or its likeliest columns, without storing a softmax.

`logits` [rows, entries] are multiplied by `scale` first. `totals` [rows] holds each row's log-sum-exp.
"""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, inlined, kernel
from rejoinder.agents.kernels.scalars import ONE, ZERO, exp, largest, part_of, to_float32, to_type_of

BLOCK = 64


@inlined
def _log_total(row: Array, scale: float32) -> float32:
    top, total = largest(row), ZERO
    for j in range(len(row)):
        total += exp((to_float32(row[j]) - top) * scale)
    return top + np.log(total) / scale


@kernel
def forward(
    part: int, parts: int, logits: Array, scale: float32, columns: Array, totals: Array, out: Array
) -> None:
    start, stop = part_of(len(logits), part, parts)
    for i in range(start, stop):
        totals[i] = _log_total(logits[i], scale)
        out[i] = (to_float32(logits[i, columns[i]]) - totals[i]) * scale


@kernel
def backward(
    part: int,
    parts: int,
    grad: Array,
    logits: Array,
    scale: float32,
    columns: Array,
    totals: Array,
    out: Array,
) -> None:
    start, stop = part_of(len(logits), part, parts)
    for i in range(start, stop):
        weight, total, picked = grad[i] * scale, totals[i], columns[i]
        for j in range(logits.shape[1]):
            out[i, j] = to_type_of(out, -weight * exp((to_float32(logits[i, j]) - total) * scale))
        out[i, picked] = to_type_of(
            out, weight - weight * exp((to_float32(logits[i, picked]) - total) * scale)
        )


@kernel
def draw(part: int, parts: int, logits: Array, scale: float32, noise: Array, out: Array) -> None:
    """Inverts the cumulative distribution: first over blocks, whose sums vectorise, and then inside one."""
    blocks = -(-logits.shape[1] // BLOCK)
    weights, sums = np.zeros(blocks * BLOCK, float32), np.empty(blocks, float32)
    grid = weights.reshape(blocks, BLOCK)
    start, stop = part_of(len(logits), part, parts)
    for i in range(start, stop):
        top, total = largest(logits[i]), 0.0
        for j in range(logits.shape[1]):
            weights[j] = exp((to_float32(logits[i, j]) - top) * scale)
        for block in range(blocks):
            mass = ZERO
            for j in range(BLOCK):
                mass += grid[block, j]
            sums[block] = mass
            total += float(mass)
        block, left = _reach(sums, (1.0 - noise[i]) * total)
        out[i] = block * BLOCK + _reach(grid[block], left)[0]


@inlined
def _reach(weights: Array, target: float) -> tuple[int, float]:
    """The entry at which the running sum reaches `target`, and what is left for it. Never one of weight 0."""
    found, left = 0, target
    for j in range(len(weights)):
        if weights[j] > 0:
            found, left = j, target
            target -= weights[j]
            if target <= 0:
                break
    return found, left


@kernel
def likeliest(part: int, parts: int, logits: Array, totals: Array, values: Array, columns: Array) -> None:
    """Each row's largest logits, descending, into `values` and `columns` [rows, count], and its log total."""
    last = values.shape[1] - 1
    start, stop = part_of(len(logits), part, parts)
    for i in range(start, stop):
        bar = float32(-np.inf)
        for k in range(last + 1):
            values[i, k], columns[i, k] = bar, 0
        for block in range(0, logits.shape[1], BLOCK):
            entries = logits[i, block : block + BLOCK]
            if not _any_above(entries, bar):
                continue
            for j in range(len(entries)):
                value = to_float32(entries[j])
                if value > bar:
                    k = last
                    while k and values[i, k - 1] < value:
                        values[i, k], columns[i, k] = values[i, k - 1], columns[i, k - 1]
                        k -= 1
                    values[i, k], columns[i, k] = value, block + j
                    bar = values[i, last]
        totals[i] = _log_total(logits[i], ONE)


@inlined
def _any_above(entries: Array, bar: float32) -> bool:
    """Without an early exit, so that it vectorises."""
    found = False
    for j in range(len(entries)):
        found |= to_float32(entries[j]) > bar
    return found
