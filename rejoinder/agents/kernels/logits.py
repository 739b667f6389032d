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
    """Inverts the cumulative distribution."""
    blocks = -(-logits.shape[1] // BLOCK)
    weights, sums = np.zeros(blocks * BLOCK, float32), np.empty(blocks, float32)
    grid = weights.reshape(blocks, BLOCK)
    start, stop = part_of(len(logits), part, parts)
    for i in range(start, stop):
        _weigh(logits[i], scale, weights)
        out[i] = _drawn(grid, sums, ZERO, noise[i])


@inlined
def _weigh(logits: Array, scale: float32, weights: Array) -> float32:
    """Fills the start of `weights`, and returns their sum."""
    top, total = largest(logits), ZERO
    for j in range(len(logits)):
        weights[j] = exp((to_float32(logits[j]) - top) * scale)
        total += weights[j]
    return total


@inlined
def _drawn(grid: Array, sums: Array, bar: float32, noise: float) -> int:
    """Among the weights above `bar`: first a block, since their sums vectorise, and then an entry of it."""
    total = 0.0
    for block in range(len(grid)):
        mass = ZERO
        for j in range(BLOCK):
            mass += grid[block, j] if grid[block, j] > bar else ZERO
        sums[block] = mass
        total += float(mass)
    block, left = _reach(sums, ZERO, (1.0 - noise) * total)
    return block * BLOCK + _reach(grid[block], bar, left)[0]


@kernel
def redraw(
    part: int,
    parts: int,
    logits: Array,
    edges: Array,
    masses: Array,
    scale: float32,
    top_k: int,
    top_p: float32,
    noise: Array,
    tokens: Array,
) -> None:
    """Replaces each of `tokens` that top-k and top-p cut off. The softmax of the logits between two `edges`
    has the probability in `masses` [rows, clusters]."""
    blocks = -(-logits.shape[1] // BLOCK)
    weights, sums = np.zeros(blocks * BLOCK, float32), np.empty(blocks, float32)
    spare = np.empty_like(weights)
    start, stop = part_of(len(logits), part, parts)
    for i in range(start, stop):
        for cluster in range(masses.shape[1]):
            own = weights[edges[cluster] : edges[cluster + 1]]
            factor = masses[i, cluster] / _weigh(logits[i, edges[cluster] : edges[cluster + 1]], scale, own)
            for j in range(len(own)):
                own[j] *= factor
        bar, most = ZERO, top_p
        if top_k and top_p < 1:
            bar = _bar(weights, spare, ZERO, top_k, float32(np.inf))
            most *= _above(weights, bar)[1]
        drawn, most = weights[tokens[i]], most if top_p < 1 else float32(np.inf)
        count, mass = _above(weights, drawn)
        if count >= (top_k or len(weights)) or mass >= most:
            # Most often all that is kept lies in the first cluster, which is quickly searched.
            low, searched = max(bar, drawn), -(-edges[1] // BLOCK) * BLOCK
            bar = _bar(weights[:searched], spare, low, top_k or len(weights), most)
            if _above(weights[searched:], bar)[0]:
                bar, searched = _bar(weights, spare, bar, top_k or len(weights), most), len(weights)
            grid = weights[:searched].reshape(searched // BLOCK, BLOCK)
            tokens[i] = _drawn(grid, sums[: len(grid)], bar, noise[i])


@inlined
def _above(weights: Array, bar: float32) -> tuple[int, float32]:
    count, mass = ZERO, ZERO
    for j in range(len(weights)):
        over = float32(weights[j] > bar)  # a number, since a branch would not vectorise
        count += over
        mass += over * weights[j]
    return int(count), mass


@inlined
def _bar(weights: Array, spare: Array, low: float32, top_k: int, most: float32) -> float32:
    """A value at or above `low` that just the kept weights exceed: those with fewer than `top_k`, and less
    than `most` in all, above them. It bisects the logarithm, which is quicker than sorting."""
    high, kept, kept_mass, not_cut = float32(1.01), 0, ZERO, len(weights)
    aside, aside_mass = 0, ZERO
    while not_cut - kept > 1:
        middle = float32(np.sqrt(float(max(low, float32(1e-37))) * float(high)))
        if not low < middle < high:
            break
        count, mass = _above(weights, middle)
        if aside + count < top_k and aside_mass + mass < most:
            high, kept, kept_mass = middle, aside + count, aside_mass + mass
        else:
            low, not_cut = middle, aside + count
        if 4 * (not_cut - kept) < len(weights):  # later passes read only the weights still in doubt
            count = 0
            for j in range(len(weights)):
                spare[np.uintp(count)] = value = weights[j]
                count += (value > low) & (value <= high)
            weights, aside, aside_mass = spare[:count], kept, kept_mass
    return low


@inlined
def _reach(weights: Array, bar: float32, target: float) -> tuple[int, float]:
    """The entry at which the running sum reaches `target`, and what is left for it; of those over `bar`."""
    found, left = 0, target
    for j in range(len(weights)):
        if weights[j] > bar:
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
