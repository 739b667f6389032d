"""A few dialogues from the same openers, before and after tuning, with each turn's reward terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isnan
from typing import Any, NoReturn

import torch

from rejoinder.errors import RejoinderError
from rejoinder.experiments.data import Data
from rejoinder.experiments.model import SUPERVISED, Model
from rejoinder.experiments.shelf import N, Shelf
from rejoinder.experiments.showcase import shown_turns
from rejoinder.experiments.workshop import Workshop
from rejoinder.rewards.catalogue import is_built_in
from rejoinder.rewards.mixture import Mixture
from rejoinder.settings.decoding import GREEDY, SAMPLE

DIALOGUES, TURNS = 3, 4


@dataclass
class Turn:
    text: str
    label: str | None = None
    terms: dict[str, float] = field(default_factory=dict)


@dataclass
class Transcripts:
    decode: str
    weights: dict[str, float]
    unscored: list[str]
    """Terms that would need a plug-in, a missing corpus or a helper's training."""
    columns: dict[str, list[list[Turn]]]


def _refuse(*_: object) -> NoReturn:
    raise RejoinderError("A report trains and downloads nothing.")


class _StockedShelf(Shelf):
    def get(self, name: str, source: Mapping[str, Any], plan: Any, build: Callable[[], N], lesson: Any) -> N:
        return super().get(name, source, plan, build, _refuse)


class _IdleWorkshop(Workshop):
    """Offers only what is on this machine already."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.shelf = _StockedShelf([model.directory])

    @cached_property
    def data(self) -> Data:
        return super().data if self.has_corpus else _refuse()


def transcripts(model: Model) -> Transcripts:
    workshop, job = _IdleWorkshop(model), model.card.job
    weights = {name: term["weight"] for name, term in job.get("terms", {}).items()}
    scorers = {}
    for name, spec in zip(weights, job["settings"].get("reward", ()), strict=False):
        try:
            if is_built_in(spec):
                scorers[name] = workshop.mixture([spec])
        except RejoinderError:
            continue
    speakers = {"": model}
    if SUPERVISED in model.card.files:
        speakers = {"Before tuning": replace(model, policy=model.supervised()), "After": model}
    # Self-play is tuned to stop greedy decoding from looping; single replies are tuned as they are sampled.
    greedy, openers = job["settings"].get("env") == "dialogue", _openers(workshop)
    columns = {title: _talk(speaker, openers, greedy, scorers) for title, speaker in speakers.items()}
    unscored = [name for name in weights if name not in scorers]
    return Transcripts("greedy" if greedy else "sampled", weights, unscored, columns)


def _openers(workshop: Workshop) -> list[str]:
    try:
        examples = workshop.data.split("validation")
    except RejoinderError:
        return [text for text, _ in workshop.model.replies([[]] * DIALOGUES, seed=0)]
    answers = examples.replies[examples.position[examples.replies] == 1]
    chosen = shown_turns(examples, answers, DIALOGUES) - 1
    return workshop.vocabulary.texts(examples.utterances(chosen))


@torch.no_grad()
def _talk(model: Model, openers: list[str], greedy: bool, scorers: Mapping[str, Mixture]) -> list[list[Turn]]:
    dialogues, labels = [[Turn(opener)] for opener in openers], model.labels or (None,)
    for time in range(TURNS):
        histories = [[turn.text for turn in dialogue] for dialogue in dialogues]
        acts = [labels[(row + time) % len(labels)] for row in range(len(dialogues))]
        texts = [text for text, _ in model.replies(histories, acts, GREEDY if greedy else SAMPLE, time)]
        asked = model.context(histories, acts), model.vocabulary.encode(texts, model.policy.device)
        scores = {
            name: next(iter(scorer(*asked).terms.values())).tolist() for name, scorer in scorers.items()
        }
        for row, dialogue in enumerate(dialogues):
            terms = {name: values[row] for name, values in scores.items() if not isnan(values[row])}
            dialogue.append(Turn(texts[row], acts[row], terms))
    return dialogues
