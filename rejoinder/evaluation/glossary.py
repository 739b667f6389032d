"""What each figure of an evaluation is called, and the order in which they are shown."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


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
        *_both("phrase_share", "worst label's commonest three words", headline=("sampled",)),
        *_both("label_distinct_2", "worst label's distinct-2, of real", headline=("sampled",)),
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


def caveats(results: Mapping[str, Any]) -> list[str]:
    """What an evaluation left out or could not compare, in sentences."""
    lines = []
    if count := results.get("trained_dialogues_left_out"):
        lines.append(f"Left out, because one of these models was trained on them: {count:,} dialogues.")
    if labels := results.get("labels_not_in_train"):
        named = ", ".join(list(labels)[:10]) + ", ..." * (len(labels) > 10)
        lines.append(
            f"Control leaves out {sum(labels.values()):,} replies whose label never occurs in train: {named}."
        )
    if others := [Path(m["model"]).name for m in results["models"] if not m.get("same_vocabulary", True)]:
        lines.append(
            f"Perplexity is not tested for {', '.join(others)}, whose vocabulary is not the first model's."
        )
    if not all(model.get("word_level", True) for model in results["models"]):
        lines.append(
            "Perplexity is per word of our tokeniser. A word-level model ignores case and spacing, and pays "
            "for one unknown token in place of each word that it lacks; the others must spell the text as "
            "it is written."
        )
    return lines
