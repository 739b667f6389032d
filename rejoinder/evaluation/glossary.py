"""What each figure of an evaluation is called, and the order in which they are shown."""

from typing import NamedTuple


class Figure(NamedTuple):
    key: str
    title: str
    digits: int = 3
    headline: bool = False


def _both(key: str, title: str, digits: int = 3, headline: tuple[str, ...] = ()) -> list[Figure]:
    return [Figure(f"{key}_{way}", f"{title}, {way}", digits, way in headline) for way in ("sampled", "beam")]


SECTIONS: dict[str, list[Figure]] = {
    "Likelihood": [
        Figure("perplexity", "perplexity", 2, True),
        Figure("unknown_rate", "unknown-word rate", 4, True),
    ],
    "Control": [
        *_both("control", "control", headline=("sampled", "beam")),
        Figure("control_any", "control, any label", headline=True),
        *_both("macro_f1", "macro-F1", headline=("sampled",)),
    ],
    "Relevance": [
        *_both("nist", "NIST", 4),
        *_both("bleu", "BLEU", 2),
        *_both("average", "embedding average", 4),
        *_both("greedy", "embedding greedy", 4),
        *_both("extrema", "embedding extrema", 4),
        *_both("context_match", "context match", headline=("sampled",)),
    ],
    "Diversity": [
        *_both("distinct_1", "distinct-1"),
        *_both("distinct_2", "distinct-2", headline=("sampled",)),
        *_both("tokens", "tokens a reply", 1),
    ],
    "Greedy self-play": [
        Figure("turns_strict", "turns, strict rule", 2, True),
        Figure("turns_li", "turns, Li's rule", 2, True),
        Figure("distinct_1", "distinct-1"),
        Figure("distinct_2", "distinct-2", headline=True),
        Figure("reuse", "reuse", headline=True),
        Figure("context_match", "context match", headline=True),
        Figure("dull_rate", "dull replies", headline=True),
        Figure("tokens", "tokens a reply", 1, True),
    ],
}
