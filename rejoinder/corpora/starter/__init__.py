"""The embedded corpus: synthetic everyday dialogues, expanded from a model-written grammar.

It lets the whole pipeline run without a download, and no headline figure comes from it. The two TOML
files beside this one explain their own notation.
"""

import random
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from rejoinder.corpora.dialogue import Dialogue, Turn

_PHRASES = Path(__file__).with_name("phrases.toml")
_SITUATIONS = Path(__file__).with_name("situations.toml")
GRAMMAR_FILES: tuple[Path, ...] = (Path(__file__), _PHRASES, _SITUATIONS)
"""Every file that determines the content, for cache keys."""

_SEED = 0
_SIZES = {"train": 3000, "validation": 300, "test": 300}
_FEWEST_TURNS, _MOST_TURNS = 4, 10

_INNERMOST_CHOICE = re.compile(r"\(([^()]*)\)")
_NAME = re.compile(r"([<{])(\w+)[>}]")
_ARTICLE_BEFORE_VOWEL = re.compile(r"\ba(?= [aeiouAEIOU])")
_SENTENCE_START = re.compile(r"(?:^|[.?!] )[a-z]")


@dataclass(frozen=True, slots=True)
class _Move:
    act: str
    template: str
    answers: list["_Move"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Situation:
    openings: list[_Move]
    threads: tuple[list[_Move], list[_Move]]
    """What each speaker may bring up once nothing awaits an answer."""


def _outline(text: str) -> list[_Move]:
    """Parse `act: template` lines, where an indented line answers the one that it stands under."""
    levels: list[list[_Move]] = [[]]
    for line in text.splitlines():
        depth = (len(line) - len(line.lstrip())) // 2
        act, template = line.strip().split(": ", 1)
        move = _Move(act, template)
        levels[depth].append(move)
        levels[depth + 1 :] = [move.answers]
    return levels[0]


class _Writer:
    """Draws only with `Random.random`, the one method whose sequence Python keeps across versions."""

    def __init__(self) -> None:
        grammar = tomllib.loads(_PHRASES.read_text(encoding="utf-8"))
        self._phrases: dict[str, str] = grammar["phrases"]
        self._act_weights: dict[str, float] = grammar["act_weights"]
        self._dull_chance: dict[str, float] = grammar["dull_chance"]
        self._dull = {act: _outline(text) for act, text in grammar["dull_after"].items()}
        self._situations = [
            _Situation(_outline(parts["opening"]), (_outline(parts["first"]), _outline(parts["second"])))
            for parts in tomllib.loads(_SITUATIONS.read_text(encoding="utf-8")).values()
        ]
        self._draw = random.Random(_SEED).random

    def turns(self) -> tuple[Turn, ...]:
        situation = self._situations[self._below(len(self._situations))]
        length = _FEWEST_TURNS + self._below(_MOST_TURNS - _FEWEST_TURNS + 1)
        unused = [list(threads) for threads in situation.threads]
        details: dict[str, str] = {}
        turns: list[Turn] = []
        awaited = situation.openings
        # Run past the drawn length rather than stop on an unanswered turn.
        while len(turns) < (_MOST_TURNS if awaited else length):
            speaker = len(turns) % 2
            if awaited:
                move = self._pick(awaited)
            elif unused[speaker]:
                move = self._pick(unused[speaker])
                unused[speaker].remove(move)
            else:
                break
            turns.append(Turn(_tidy(self._expand(move.template, details)), labels={"act": move.act}))
            awaited = move.answers
            may_be_dull = len(turns) > 1 and all(move not in dull for dull in self._dull.values())
            if may_be_dull and self._draw() < self._dull_chance.get(move.act, 0):
                awaited = self._dull[move.act]
        return tuple(turns)

    def _below(self, count: int) -> int:
        return int(self._draw() * count)

    def _pick(self, moves: Sequence[_Move]) -> _Move:
        bounds = list(accumulate(self._act_weights[move.act] for move in moves))
        point = self._draw() * bounds[-1]
        return next(move for move, bound in zip(moves, bounds, strict=True) if point < bound)

    def _expand(self, template: str, details: dict[str, str]) -> str:
        def choose(match: re.Match[str]) -> str:
            options = match[1].split("|")
            return options[self._below(len(options))]

        def look_up(match: re.Match[str]) -> str:
            bracket, name = match.groups()
            if bracket == "{" and name in details:
                return details[name]
            text = self._expand(f"({self._phrases[name]})", details)
            if bracket == "{":
                details[name] = text
            return text

        while "(" in template:
            template = _INNERMOST_CHOICE.sub(choose, template)
        return _NAME.sub(look_up, template)


def _tidy(text: str) -> str:
    text = _ARTICLE_BEFORE_VOWEL.sub("an", " ".join(text.split()))
    return _SENTENCE_START.sub(lambda match: match[0].upper(), text)


def dialogues() -> Iterator[Dialogue]:
    """The same dialogues on every call. No two are alike, so the held-out ones are not in train."""
    writer = _Writer()
    seen: set[tuple[str, ...]] = set()
    for split, size in _SIZES.items():
        made = 0
        while made < size:
            turns = writer.turns()
            texts = tuple(turn.text for turn in turns)
            if len(turns) >= _FEWEST_TURNS and texts not in seen:
                seen.add(texts)
                made += 1
                yield Dialogue(turns, id=f"{split}-{made}", split=split)
