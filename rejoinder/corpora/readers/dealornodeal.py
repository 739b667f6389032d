"""Deal or No Deal (Lewis et al. 2017). Its files tell most negotiations twice, once from each side."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple
from zlib import crc32

from rejoinder.corpora.bargaining.scenarios import (
    ITEMS,
    SIDES,
    Scenario,
    Share,
    brief_of,
    negotiation,
    rest_of,
    scenario_key,
    scenario_of,
    valuations,
)
from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

OPENING = re.compile(r"<input>(?:\s+\d+){6}\s+</input>\s*<dialogue>")
_LINE = re.compile(
    r"<input>((?:\s+\d\d?){6})\s+</input>\s*<dialogue>(.*)</dialogue>\s*<output>([^/]*)</output>\s*"
    r"<partner_input>((?:\s+\d\d?){6})\s+</partner_input>"
)
_SPEAKERS = {"YOU": "a", "THEM": "b"}
_ITEM = re.compile(r"\b(?:basket ?|base)?(book|hat|ball)(?=s?\b)")


class _Game(NamedTuple):
    counts: Share
    first: Share
    second: Share
    turns: tuple[tuple[str, str], ...]
    deal: Share | None

    @property
    def scenario(self) -> Scenario:
        return scenario_of(self.counts, self.first, self.second)

    def mirrored(self) -> "_Game":
        turns = tuple(("b" if side == "a" else "a", text) for side, text in self.turns)
        return _Game(
            self.counts, self.second, self.first, turns, self.deal and rest_of(self.counts, self.deal)
        )

    def swapped(self, order: Sequence[int]) -> "_Game":
        """With item `order[i]` in the place, and under the name, of item i."""
        names = {ITEMS[old]: new for old, new in zip(order, ITEMS, strict=True)}

        def moved(share: Share) -> Share:
            return tuple(share[old] for old in order)

        turns = tuple((side, _ITEM.sub(lambda found: names[found[1]], text)) for side, text in self.turns)
        return _Game(
            moved(self.counts), moved(self.first), moved(self.second), turns, self.deal and moved(self.deal)
        )

    def dialogue(self, name: str, split: str | None) -> Dialogue:
        return negotiation(
            self.scenario, [Turn(text, side) for side, text in self.turns], self.deal, name, split
        )


def holds_it(file: File) -> bool:
    return file.path.suffix == ".txt" and bool(OPENING.match(file.head().lstrip("\ufeff").lstrip()))


def read(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    files = files if len(files) == 1 else [file for file in files if holds_it(file)]
    games = [
        (f"{file.path.stem}:{number}", SPLIT_SPELLINGS.get(file.path.stem) if len(files) > 1 else None, game)
        for file in files
        for number, game in _games(file, report)
    ]
    held_out = {scenario_key(game.scenario) for _, split, game in games if split != "train"}
    for name, split, game in games:
        if not (settings.augment and split == "train"):
            yield game.dialogue(name, split)
            continue
        copies = [
            copy
            for copy in map(game.swapped, list(permutations(range(len(ITEMS))))[1:])
            if scenario_key(copy.scenario) not in held_out
        ]
        dialogues = [
            each for number, copy in enumerate([game, *copies]) for each in _apart(copy, f"{name}/{number}")
        ]
        report.note(
            "added", "dialogues", "copies with other items or values", f"dialogue {name}", len(dialogues) - 1
        )
        yield from dialogues


def _apart(game: _Game, name: str) -> Iterator[Dialogue]:
    """A copy that teaches the talk, and one that teaches the picks. The second has other values in its
    briefs, or a model would learn to pick what it wanted in place of what was agreed."""
    whole = game.dialogue(name, "train")
    yield replace(whole, game={key: value for key, value in whole.game.items() if key != "chosen"})
    if game.deal and (options := valuations(game.counts)):
        other = scenario_of(
            game.counts, *(options[crc32(f"{name}{side}".encode()) % len(options)] for side in SIDES)
        )
        heard = tuple(replace(turn, trainable=False) for turn in whole.turns)
        yield replace(
            whole, id=f"{name}/picks", turns=heard, briefs={side: brief_of(other, side) for side in SIDES}
        )


def _games(file: File, report: Report) -> Iterator[tuple[int, _Game]]:
    awaited: Counter[_Game] = Counter()
    for number, line in file.lines():
        if not line.strip():
            continue
        if awaited[game := _parsed(line.strip(), file.line(number))]:
            awaited[game] -= 1
            report.note(
                "folded", "lines", "the same negotiation from its other side", f"{file.name}, line {number}"
            )
        else:
            awaited[game.mirrored()] += 1
            yield number, game


def _parsed(line: str, place: str) -> _Game:
    if not (match := _LINE.fullmatch(line)):
        raise RejoinderError(f"{place}: expected <input>, <dialogue>, <output> and <partner_input>.")
    own, other = (tuple(map(int, match[part].split())) for part in (1, 4))
    said = [turn.strip().partition(":") for turn in match[2].split("<eos>")]
    if any(who not in _SPEAKERS for who, _, _ in said):
        raise RejoinderError(f"{place}: every turn must begin with YOU: or THEM:.")
    taken, counts = tuple(map(int, re.findall(r"item\d=(\d{1,2})", match[3]))), own[::2]
    if counts != other[::2] or (taken and (len(taken) != 6 or rest_of(counts, taken[:3]) != taken[3:])):
        raise RejoinderError(f"{place}: the two sides' items do not add up to what is on the table.")
    turns = tuple((_SPEAKERS[who], text.strip()) for who, _, text in said)
    return _Game(counts, own[1::2], other[1::2], turns, taken[:3] or None)
