"""Deal or No Deal (Lewis et al. 2017), and a scripted partner to check its players against."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from zlib import crc32

from rejoinder.corpora.bargaining.scenarios import (
    FULL_MARKS,
    SELECTION,
    SIDES,
    Scenario,
    Share,
    brief_of,
    choice_of,
    points,
    rest_of,
    scenario_key,
    scenario_of,
    shares,
)
from rejoinder.corpora.bargaining.synthetic import spelled
from rejoinder.corpora.corpus import Corpus
from rejoinder.envs.task import Outcome, Task, Turn
from rejoinder.envs.tasks.offers import assents, deal_in, is_selection, offer_in, qualifies, refuses


class Negotiation(Task):
    """Divide the books, hats and balls. Your brief says how many there are, and what each is worth to you;
    they are worth something else to the other side. Say <selection> to end the talk. Each side then picks its
    share in private. If the picks add up, each scores its own; otherwise both score 0."""

    roles = SIDES
    max_turns = 20
    temperature = 0.5

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    @staticmethod
    def is_in(corpus: Corpus) -> bool:
        scenarios = [game.get("scenario") for split in corpus.splits.values() for game in split.games]
        return bool(scenarios) and all(
            isinstance(each, dict) and each.keys() == {"counts", "values"} for each in scenarios
        )

    def scenarios(self, split: str) -> list[Scenario]:
        """Those of the corpus's dialogues, each from both sides."""
        keys = dict.fromkeys(scenario_key(game["scenario"]) for game in self.corpus.splits[split].games)
        return [scenario_of(counts, *values[::way]) for counts, *values in keys for way in (1, -1)]

    def brief(self, scenario: Scenario, role: str) -> str:
        return brief_of(scenario, role)

    def opener(self, scenario: Scenario) -> str:
        """As good as random, and the same values open from either side of the table."""
        counts, *values = scenario_key(scenario)
        coin = crc32(str([counts, values]).encode()) % 2
        return SIDES[coin if tuple(scenario["values"]["a"]) == values[0] else 1 - coin]

    def finished(self, scenario: Scenario, turns: Sequence[Turn]) -> bool:
        return is_selection(turns[-1].text)

    def choices(self, scenario: Scenario, role: str) -> list[str]:
        return list(shares(tuple(scenario["counts"])))

    def outcome(self, scenario: Scenario, turns: Sequence[Turn], chosen: Mapping[str, str]) -> Outcome:
        counts, (first, second) = (
            tuple(scenario["counts"]),
            (tuple(scenario["values"][side]) for side in SIDES),
        )
        taken, ended = {side: shares(counts)[chosen[side]] for side in SIDES}, self.finished(scenario, turns)
        agreed = ended and taken["b"] == rest_of(counts, taken["a"])
        rewards = {side: points(scenario["values"][side], taken[side]) * agreed for side in SIDES}
        texts = [turn.text for turn in turns]
        figures = {
            "agreed": int(agreed),
            "yes_but": int(any(qualifies(text, before, counts) for before, text in pairwise(texts))),
        }
        if agreed:
            figures["pareto"] = int((rewards["a"], rewards["b"]) in _pareto_front(counts, first, second))
        # The picks alone decide, so they can add up although the last word was "no deal".
        figures["despite_refusal"] = int(agreed and any(map(refuses, texts[-2:-1])))
        if ended and (said := deal_in(texts, counts)) is not None:
            figures["as_said"] = int(agreed and taken[turns[0].speaker] == said)
        return Outcome(rewards, figures)


@cache
def _pareto_front(counts: Share, first: Share, second: Share) -> set[tuple[int, int]]:
    scores = {
        (points(first, share), points(second, rest_of(counts, share))) for share in shares(counts).values()
    }
    return {(a, b) for a, b in scores if not any(c >= a and d >= b and c + d > a + b for c, d in scores)}


def firm(
    history: list[str], brief: str, mine: Sequence[bool] = (), choices: Sequence[str] | None = None
) -> str:
    """A partner that accepts any plain offer of half the points, and never less. Its own demand falls from 8
    points to 5, and it picks what was agreed or else that demand."""
    numbers = tuple(map(int, re.findall(r"\d+", brief)))
    counts, values, half = numbers[::2], numbers[1::2], FULL_MARKS // 2

    def demand(turn: int) -> Share:
        enough = [
            share for share in shares(counts).values() if points(values, share) >= max(half, 8 - turn // 2)
        ]
        return min(enough, key=lambda share: (points(values, share), sum(share)))

    def answer(heard: list[str]) -> tuple[str, Share | None]:
        """What it says, and the share that it then counts on, if that is a new one."""
        if len(heard) > 1 and assents(heard[-1]):
            return SELECTION, None
        offer = offer_in(heard[-1], counts) if heard else None
        if offer and points(values, rest_of(counts, offer)) >= half:
            return "Okay, that is a deal.", rest_of(counts, offer)
        return f"I need {spelled(demand(len(heard)))}, you can have the rest.", demand(len(heard))

    if not choices:
        return answer(history)[0]
    counted_on = (answer(history[:turn])[1] for turn, own in enumerate(mine) if own)
    return choice_of([demand(0), *filter(None, counted_on)][-1])
