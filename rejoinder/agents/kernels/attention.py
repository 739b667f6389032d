"""Attention for one new token a row, over keys and values that are read where they lie in a shared cache."""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, kernel
from rejoinder.agents.kernels.scalars import ZERO, exp, largest, part_of, to_float32, to_type_of


@kernel
def attend(
    part: int,
    parts: int,
    queries: Array,
    keys: Array,
    values: Array,
    nodes: Array,
    counts: Array,
    scale: float32,
    out: Array,
) -> None:
    """`queries` and `out` are [heads, rows, width], and `keys` and `values` [fewer heads, room, width]. Each
    row sees the first `counts` of its `nodes`."""
    heads, rows, width = queries.shape
    query, scores = np.empty(width, float32), np.empty(nodes.shape[1], float32)
    mixed = np.empty(values.shape[2], float32)
    start, stop = part_of(heads * rows, part, parts)
    for job in range(start, stop):
        head, row = job // rows, job % rows
        shared, count, total = head // (heads // len(keys)), counts[row], ZERO
        for j in range(width):
            query[j] = to_float32(queries[head, row, j]) * scale
        for at in range(count):
            node, score = nodes[row, at], ZERO
            for j in range(width):
                score += query[j] * to_float32(keys[shared, node, j])
            scores[at] = score
        top = largest(scores[:count])
        for at in range(count):
            scores[at] = exp(scores[at] - top)
            total += scores[at]
        mixed[:] = ZERO
        for at in range(count):
            node, weight = nodes[row, at], scores[at]
            for j in range(len(mixed)):
                mixed[j] += weight * to_float32(values[shared, node, j])
        for j in range(len(mixed)):
            out[head, row, j] = to_type_of(out, mixed[j] / total)
