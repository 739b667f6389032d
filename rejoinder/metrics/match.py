"""Context match: whether a reply says enough to tell which context it answers."""

import numpy as np

from rejoinder.runtime.seeds import random_for

DISTRACTORS = 9


def context_match(contexts: np.ndarray, replies: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """[rows]: 1 where a reply's vector is nearer to its own context's than to nine others, shared on ties.

    `contexts` and `replies` are [rows, width]. The nine are drawn from other `sources` [rows], that is other
    dialogues, and are the same for every model. A reply that ignores its context scores 0.1.
    """
    order = np.argsort(sources, kind="stable")
    first, last = (np.searchsorted(sources[order], sources, side) for side in ("left", "right"))
    others = np.maximum(len(sources) - (last - first), 1)[:, None]
    distractors = order[
        (last[:, None] + random_for("rivals").integers(others, size=(len(sources), DISTRACTORS)))
        % len(sources)
    ]
    own = (contexts * replies).sum(1)
    gaps = np.stack([(contexts[other] * replies).sum(1) - own for other in distractors.T], 1)
    return (gaps.max(1) < 1e-5) / (1 + (np.abs(gaps) < 1e-5).sum(1))
