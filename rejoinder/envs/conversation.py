"""The one loop of turn-taking, for a batch of dialogues."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import ABSENT, Context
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
    remembered = REMEMBERED_TURNS

    def __init__(
        self, opening: Context, vocabulary: Vocabulary, rule: str = "none", briefs: Utterances | None = None
    ) -> None:
        """Dialogues that go on from `opening` until the stop `rule`, or the caller, ends them.

        `briefs` has each dialogue's speakers' briefs, in the order in which they will speak. Without it two
        speakers alternate, and the first keeps its brief from `opening`.
        """
        self.opening, self.vocabulary, self.rule = opening, vocabulary, rule
        self.endings = Endings(vocabulary)
        if briefs is None and opening.brief is not None:
            briefs = opening.said(F.pad(opening.brief[:, None], (0, 1), value=ABSENT).flatten())
        self.briefs, self.seats = briefs, 2 if briefs is None else len(briefs) // len(opening)
        self.rows = torch.arange(len(opening), device=opening.device)
        """The dialogues that are still going."""
        self.context = opening if opening.brief is not None else self._for_next_speaker(self.rows, opening)
        """What their next turns answer, each with the brief of whoever speaks it, and no other."""
        self.stops = torch.full_like(self.rows, Stop.GOING)
        self.spoken: list[Spoken] = []

    def _for_next_speaker(self, rows: Tensor, context: Context) -> Context:
        if self.briefs is None:
            return context
        seat = (context.turn - self.opening.turn[rows]) % self.seats
        if self.seats > 2:
            context = context.seated(torch.zeros_like(rows), self.seats)
        return context.briefed(self.briefs[rows * self.seats + seat].trimmed())

    def say(self, replies: Utterances, among: Tensor | None = None) -> Spoken:
        """Adds a turn to each dialogue that is still going, or to those at the places `among` of `rows`."""
        everyone = among is None or len(among) == len(self.rows)
        rows, context = (
            (self.rows, self.context)
            if among is None or everyone
            else (self.rows[among], self.context[among])
        )
        self.spoken.append(turn := Spoken(rows, context, replies))
        stops, context = self._stops(turn), self._for_next_speaker(rows, context.then(replies))
        if among is not None and not everyone:
            places = torch.arange(len(self.rows) + len(among), device=rows.device)
            context = Context.cat([self.context, context])[
                places[: len(self.rows)].index_copy(0, among, places[len(self.rows) :])
            ]
            stops = torch.full_like(self.rows, Stop.GOING).index_copy(0, among, stops)
        self.context = context
        self.end(stops)
        return turn

    def _stops(self, turn: Spoken) -> Tensor:
        return self.endings(turn.context, turn.replies, self.rule)

    def end(self, stops: Tensor) -> None:
        """`stops` has a `Stop` for each dialogue that is still going."""
        self.stops[self.rows], going = stops, stops == Stop.GOING
        self.rows, self.context = self.rows[going], self.context[going].recent(self.remembered)

    def end_all(self) -> None:
        self.end(torch.full_like(self.rows, Stop.CAP))

    def take_turn(self, partner: Partner, random: np.random.Generator, among: Tensor | None = None) -> Spoken:
        return self.say(partner.reply(self.asked_by(partner, random, among), self.vocabulary, random), among)

    def asked_by(self, partner: Partner, random: np.random.Generator, among: Tensor | None = None) -> Context:
        """The contexts `among` those still going, once `partner` has chosen their next turns' labels."""
        asked = partner.choose_labels(
            self.context if among is None else self.context[among], self.vocabulary, random
        )
        self.context = (
            asked
            if among is None
            else self.context.asking(self.context.label.index_copy(0, among, asked.label))
        )
        return asked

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
