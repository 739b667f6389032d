"""The words that utterances share."""

import numpy as np

from rejoinder.agents.kernels.launch import Array, threaded
from rejoinder.agents.kernels.scalars import share


@threaded
def overlaps(
    part: int, parts: int, replies: Array, turns: Array, history: Array, ids: int, out: Array
) -> None:
    """Fills `out` where `history` [rows, slots] names one of `turns`. Ids are under `ids`; 0 is no word."""
    in_reply, in_turn = np.full(ids, -1), np.full(ids, -1)
    start, stop = share(len(replies), part, parts)
    for row in range(start, stop):
        own = 0
        for word in replies[row]:
            own += word != 0 and in_reply[word] != row
            in_reply[word] = row
        for slot, turn in enumerate(history[row]):
            if turn < 0:
                continue
            pair, theirs, shared = row * history.shape[1] + slot, 0, 0
            for word in turns[turn]:
                if word != 0 and in_turn[word] != pair:
                    in_turn[word] = pair
                    theirs, shared = theirs + 1, shared + (in_reply[word] == row)
            out[row, slot] = shared / max(own, theirs) if own or theirs else 1
