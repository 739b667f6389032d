"""The corpus "bargains": two scripted sides, who haggle in a few model-written sentences.

It lets negotiation run without a download, and no headline figure comes from it.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import TypeVar

from rejoinder.corpora.bargaining.scenarios import (
    ITEMS,
    SELECTION,
    SIDES,
    Scenario,
    Share,
    counted,
    negotiation,
    points,
    rest_of,
    scenario_of,
    shares,
    valuations,
)
from rejoinder.corpora.dialogue import Dialogue, Turn

T = TypeVar("T")

SCENARIOS = {"train": 1500, "validation": 50, "test": 50}
OFFERS = ("I want {}.", "Can I have {}?", "Give me {} and you get the rest.", "I need {}, the rest is yours.")
REFUSALS = ("", "", "No. ", "Sorry. ")
ACCEPTANCES = ("Deal.", "Okay.", "That works.", "Sure, deal.")
MOST_OFFERS = 6


def scenarios() -> Iterator[Scenario]:
    """All that the rules allow: 5 to 7 items, each of use to somebody, and one of use to both."""
    for counts in (counts for counts in product(range(1, 5), repeat=3) if 5 <= sum(counts) <= 7):
        for first, second in combinations(valuations(counts), 2):
            if all(map(max, first, second)) and any(map(min, first, second)):
                yield scenario_of(counts, first, second)


def spelled(share: Share) -> str:
    return " and ".join(counted(count, item) for count, item in zip(share, ITEMS, strict=True) if count)


def dialogues() -> Iterator[Dialogue]:
    """It draws only with `Random.random`, the one method whose sequence Python keeps across versions."""
    draw = random.Random(0).random

    def one_of(options: Sequence[T]) -> T:
        return options[int(draw() * len(options))]

    waiting = sorted(scenarios(), key=lambda _: draw())
    for split, count in SCENARIOS.items():
        for number, opener in product(range(count), (0, 1)):
            scenario, turns, deal = waiting[number], list[Turn](), None
            counts, aims, asked = tuple(scenario["counts"]), [one_of(range(6, 11)) for _ in SIDES], None
            for time in range(opener, opener + MOST_OFFERS):
                side, aim = SIDES[time % 2], aims[time % 2] - (time - opener)
                values = scenario["values"][side]
                if asked and points(values, rest_of(counts, asked)) >= aim - 1:
                    turns.append(Turn(one_of(ACCEPTANCES), side))
                    deal = asked if side == "b" else rest_of(counts, asked)
                    break
                enough = [share for share in shares(counts).values() if points(values, share) >= max(aim, 1)]
                asked = one_of([share for share in enough if sum(share) == min(map(sum, enough))])
                turns.append(
                    Turn(one_of(REFUSALS) * bool(turns) + one_of(OFFERS).format(spelled(asked)), side)
                )
            turns.append(Turn(SELECTION, SIDES[(opener + len(turns)) % 2]))
            yield negotiation(scenario, turns, deal, f"{split}-{number + 1}{SIDES[opener]}", split)
        del waiting[:count]
