"""The one loop of turn-taking, for a batch of dialogues."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.metrics.endings import Endings, Stop

REMEMBERED_TURNS = 64
"""Rewards and stop rules look this far back, so that a turn costs the same however long the dialogue."""


class Spoken(NamedTuple):
    """One turn of the dialogues in `rows`."""

    rows: Tensor
    context: Context
    replies: Utterances


class Conversation:
    def __init__(self, opening: Context, vocabulary: Vocabulary, rule: str = "none") -> None:
        """Dialogues that go on from `opening` until the stop `rule`, or the caller, ends them."""
        self.opening, self.vocabulary, self.rule = opening, vocabulary, rule
        self.endings = Endings(vocabulary)
        self.rows = torch.arange(len(opening), device=opening.device)
        """The dialogues that are still going."""
        self.context = opening
        """What their next turns answer."""
        self.stops = torch.full_like(self.rows, Stop.GOING)
        self.spoken: list[Spoken] = []

    def say(self, replies: Utterances) -> Spoken:
        """Adds a turn to each dialogue that is still going."""
        self.spoken.append(Spoken(self.rows, self.context, replies))
        stops = self.endings(self.context, replies, self.rule)
        self.context = self.context.then(replies)
        self.end(stops)
        return self.spoken[-1]

    def end(self, stops: Tensor) -> None:
        """`stops` has a `Stop` for each dialogue that is still going."""
        self.stops[self.rows], going = stops, stops == Stop.GOING
        self.rows, self.context = self.rows[going], self.context[going].recent(REMEMBERED_TURNS)

    def end_all(self) -> None:
        self.end(torch.full_like(self.rows, Stop.CAP))

    def take_turn(self, partner: Partner, random: np.random.Generator) -> Spoken:
        self.context = partner.choose_labels(self.context, self.vocabulary, random)
        return self.say(partner.reply(self.context, self.vocabulary, random))

    def play(self, partners: Sequence[Partner], turns: int, random: np.random.Generator) -> Iterator[Spoken]:
        """The partners speak in rotation, at most `turns` times in all."""
        for partner in islice(cycle(partners), turns):
            if not len(self.rows):
                return
            yield self.take_turn(partner, random)
        self.end_all()

    def texts(self) -> list[list[str]]:
        """Each dialogue's turns so far."""
        dialogues = self.opening.texts(self.vocabulary)
        for turn in self.spoken:
            for row, text in zip(turn.rows.tolist(), self.vocabulary.texts(turn.replies), strict=True):
                dialogues[row].append(text)
        return dialogues


def transcript(turns: Sequence[str]) -> str:
    return "\n".join(f"{'AB'[index % 2]}: {text}" for index, text in enumerate(turns))
