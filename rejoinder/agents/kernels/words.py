"""From tokens to vectors, and from a turn's token states to its own."""

import numpy as np
from numpy import float32

from rejoinder.agents.kernels.launch import Array, threaded
from rejoinder.agents.kernels.scalars import share


@threaded
def look_up(
    part: int,
    parts: int,
    tokens: Array,
    tables: tuple[Array, ...],
    projections: tuple[Array, ...],
    out: Array,
) -> None:
    """Adds each token's vector to `out`. `tables` are the clusters', and all but the first are projected."""
    scale = float32(np.sqrt(out.shape[1]))
    start, stop = share(len(tokens), part, parts)
    for i in range(start, stop):
        cluster, word = 0, tokens[i]
        while word >= len(tables[cluster]):
            cluster, word = cluster + 1, word - len(tables[cluster])
        vector = tables[cluster][word]
        if not cluster:
            for j in range(out.shape[1]):
                out[i, j] += scale * vector[j]
            continue
        projection = projections[cluster - 1]
        for k in range(len(vector)):
            weight = scale * vector[k]
            for j in range(out.shape[1]):
                out[i, j] += weight * projection[k, j]


@threaded
def highest(
    part: int, parts: int, packed: Array, starts: Array, lengths: Array, order: Array, out: Array
) -> None:
    """For each row and column, the packed position of its highest value, or of a NaN."""
    top, at = np.empty(packed.shape[1], float32), np.empty(packed.shape[1], np.int32)
    for row in range(part, len(lengths), parts):
        top[:], at[:] = -np.inf, row
        for time in range(lengths[row]):
            i = starts[time] + row
            for j in range(len(top)):
                value, best, place = packed[i, j], top[j], at[j]
                higher = (value > best) | (value != value)
                top[j], at[j] = (value if higher else best), (np.int32(i) if higher else place)
        for j in range(len(top)):
            out[order[row], j] = at[j]
