"""`chat --task`: a person plays games against a model."""

import inspect
import sys
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rejoinder.agents.decoding import precision_for
from rejoinder.agents.partners import FunctionPartner
from rejoinder.cli.output import note, read_line, say
from rejoinder.envs.games import Games, outcome_text
from rejoinder.envs.task import Task
from rejoinder.jobs.games import decoding_for, open_task, seated
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.play import PlaySettings
from rejoinder.storage.model import load_model
from rejoinder.storage.provenance import ModelCorpus


class _Left(BaseException):
    """The person has gone. It is no `Exception`, which would be blamed on the partner."""


class _Person:
    def __init__(self, games: Games, own: Sequence[str]) -> None:
        self.turns, self.own, self.shown = games.turns[0], own, 0

    def catch_up(self) -> None:
        for speaker, text in self.turns[self.shown :]:
            if speaker not in self.own:
                say(f"{speaker}: {text}")
        self.shown = len(self.turns)
        sys.stdout.flush()

    def __call__(self, history: list[str], choices: Sequence[str] = ()) -> str:
        self.catch_up()
        if choices:
            say(
                "Pick in private, by number or in full:",
                *(f"  {n}. {text}" for n, text in enumerate(choices, 1)),
            )
        spelled = {str(number): text for number, text in enumerate(choices, 1)} | {
            _bare(text): text for text in choices
        }
        while (line := read_line()) not in (None, "/quit", "/exit"):
            if line and (not choices or _bare(line) in spelled):
                return spelled.get(_bare(line), line)
            if line:
                note(f"Type a number from 1 to {len(choices)}, or one of those texts.")
        raise _Left


def _bare(text: str) -> str:
    return "".join(text.casefold().split())


def play_with_person(
    path: Path,
    settings: PlaySettings,
    decoding: Mapping[str, Any],
    seed: int | None,
    corpus: str | None,
    reading: Mapping[str, Any],
    device: str,
) -> None:
    """One test scenario after another, until the input ends."""
    model, random = load_model(path, device), np.random.default_rng(seed)
    task = open_task(str(settings.task), ModelCorpus(model, corpus, reading))
    role, scenarios = task.role(settings.role), task.scenarios("test")
    agent = seated(task, model, None, settings, how := decoding_for(task, decoding))[role]
    own = [other for other in task.roles if other != role]
    if (rules := inspect.getdoc(task.task)) != inspect.getdoc(Task):
        note(textwrap.fill(" ".join(str(rules).split()), 100))
    note("/quit leaves.")
    precision = precision_for(model.policy, how, settings.look_ahead * settings.playouts)
    with suppress(_Left), mixed_precision(model.policy.device, precision):
        while True:
            games = Games(
                task, [scenarios[random.integers(len(scenarios))]], model.vocabulary, model.policy.device
            )
            person = _Person(games, own)
            say("", *(f"You are {each}. {games.told[0][each]}" for each in own))
            [game] = games.played(dict.fromkeys(own, FunctionPartner(person)) | {role: agent}, random)
            person.catch_up()
            picked = [f"({role} picked: {game['chosen'][role]})"] if role in game["chosen"] else []
            say(f"({role} was told: {game['briefs'][role]})", *picked, f"[{outcome_text(game)}]")
            note("Press Enter for another game.")
            if read_line() != "":
                return
