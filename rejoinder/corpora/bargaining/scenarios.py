"""What lies on the table and what it is worth to each side, and how a brief and a choice spell that."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

from rejoinder.corpora.dialogue import Dialogue, Turn

ITEMS = ("book", "hat", "ball")
SIDES = ("a", "b")
SELECTION = "<selection>"
"""Said in place of a turn, it ends the talk."""
FULL_MARKS = 10

Scenario = Mapping[str, Any]
"""Such as {"counts": [1, 4, 1], "values": {"a": [0, 2, 2], "b": [4, 1, 2]}}."""
Share = tuple[int, ...]
"""How many of each item."""


def scenario_of(counts: Sequence[int], first: Sequence[int], second: Sequence[int]) -> Scenario:
    return {"counts": list(counts), "values": {"a": list(first), "b": list(second)}}


def scenario_key(scenario: Scenario) -> tuple[Share, ...]:
    """The same from either side of the table."""
    return tuple(scenario["counts"]), *sorted(tuple(scenario["values"][side]) for side in SIDES)


def counted(count: int, item: str) -> str:
    return f"{count} {item}{'s' * (count != 1)}"


def brief_of(scenario: Scenario, side: str) -> str:
    rows = zip(scenario["counts"], ITEMS, scenario["values"][side], strict=True)
    return ", ".join(f"{counted(count, item)} worth {value}" for count, item, value in rows)


@cache
def shares(counts: Share) -> dict[str, Share]:
    """Every way to take some of the items, by its text as a choice."""
    return {choice_of(share): share for share in product(*(range(count + 1) for count in counts))}


def choice_of(share: Sequence[int]) -> str:
    return " ".join(f"{item}={count}" for item, count in zip(ITEMS, share, strict=True))


def rest_of(counts: Sequence[int], share: Sequence[int]) -> Share:
    return tuple(count - taken for count, taken in zip(counts, share, strict=True))


def points(values: Sequence[int], share: Sequence[int]) -> int:
    return sum(value * count for value, count in zip(values, share, strict=True))


@cache
def valuations(counts: Share) -> list[Share]:
    """Every way to value the items that gives full marks for all of them."""
    return [
        each
        for each in product(range(FULL_MARKS + 1), repeat=len(ITEMS))
        if points(each, counts) == FULL_MARKS
    ]


def negotiation(
    scenario: Scenario, turns: Sequence[Turn], deal: Share | None, name: str, split: str | None
) -> Dialogue:
    """`deal` is the share of side a, if the two agreed."""
    game: dict[str, Any] = {"scenario": scenario, "rewards": dict.fromkeys(SIDES, 0)}
    if deal is not None:
        taken = dict(zip(SIDES, (deal, rest_of(scenario["counts"], deal)), strict=True))
        game["chosen"] = {side: choice_of(share) for side, share in taken.items()}
        game["rewards"] = {side: points(scenario["values"][side], share) for side, share in taken.items()}
    briefs = {side: brief_of(scenario, side) for side in SIDES}
    return Dialogue(tuple(turns), name, split, str(scenario_key(scenario)), briefs=briefs, game=game)
