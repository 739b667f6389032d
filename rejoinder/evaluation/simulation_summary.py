"""The figures that `simulate` prints."""

from collections import Counter
from collections.abc import Mapping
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
    sums: dict[tuple[str, ...], dict[str, list[float]]] = field(default_factory=dict)
    first: list[list[list[str]]] = field(default_factory=list)

    def _count(self, group: tuple[str, ...], values: Mapping[str, float]) -> None:
        for name, value in values.items():
            pair = self.sums.setdefault(group, {}).setdefault(name, [0.0, 0])
            pair[0] += value
            pair[1] += 1

    def _means(self, *group: str) -> dict[str, float]:
        return {name: total / seen for name, (total, seen) in self.sums.get(group, {}).items()}

    def add(self, dialogue: dict[str, Any]) -> None:
        replies = dialogue["turns"][0 if "scenario" in dialogue else 1 :]
        self.stops[dialogue["stop"]] += 1
        self.replies += len(replies)
        for turn in (turn for turn in replies if "reward" in turn):
            for group in (("all",), ("speaker", turn["speaker"])):
                self._count(group, {"total": turn["reward"]} | turn["terms"])
        self._count(("outcomes",), dialogue.get("rewards", {}))
        self._count(("figures",), dialogue.get("figures", {}))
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
            "rewards": self._means("all"),
            "rewards_by_speaker": {group[1]: self._means(*group) for group in self.sums if group[1:]},
        } | {kind: self._means(kind) for kind in ("outcomes", "figures") if ("outcomes",) in self.sums}
