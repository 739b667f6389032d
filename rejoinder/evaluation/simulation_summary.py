"""The figures that `simulate` prints."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rejoinder.corpora.tokeniser import tokenise
from rejoinder.metrics.diversity import distinct, reuse
from rejoinder.metrics.endings import is_dull

SUMMARISED = 1000
"""Diversity depends on the size of the sample, so it is taken over the first this many dialogues."""


@dataclass
class Summary:
    """Totals over a stream of simulated dialogues, in bounded memory."""

    stops: Counter[str] = field(default_factory=Counter)
    replies: int = 0
    sums: dict[str, list[float]] = field(default_factory=dict)
    first: list[list[list[str]]] = field(default_factory=list)

    def add(self, dialogue: dict[str, Any]) -> None:
        replies = dialogue["turns"][1:]
        self.stops[dialogue["stop"]] += 1
        self.replies += len(replies)
        for turn in replies:
            for name, value in ({"total": turn["reward"]} | turn["terms"]).items():
                pair = self.sums.setdefault(name, [0.0, 0])
                pair[0] += value
                pair[1] += 1
        if len(self.first) < SUMMARISED:
            self.first.append([tokenise(turn["text"]) for turn in replies])

    def figures(self) -> dict[str, Any]:
        count, replies = self.stops.total(), [reply for dialogue in self.first for reply in dialogue]
        return {
            "dialogues": count,
            "replies_per_dialogue": self.replies / count,
            "stops": dict(self.stops),
            "distinct_1": distinct(replies, 1),
            "distinct_2": distinct(replies, 2),
            "dull_rate": sum(map(is_dull, replies)) / len(replies),
            "reuse": reuse(self.first).value,
            "rewards": {name: total / seen for name, (total, seen) in self.sums.items()},
        }
