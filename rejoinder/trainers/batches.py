"""Batches of real examples, as a function of the step."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import END, UNKNOWN, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.runtime import ranks
from rejoinder.runtime.seeds import random_for

CHOICE_WEIGHT = 3
"""A private choice counts as so many turns: one wrong word in it loses the game."""


class BatchSampler:
    """Goes through `turns` in a new order each epoch, giving each rank its share of every batch."""

    def __init__(
        self, examples: Examples, turns: np.ndarray, tokens: int, slots: int, seed: int, choices: bool = False
    ) -> None:
        """With `choices`, a batch also holds its speakers' private choices, as further replies."""
        self.choices, self.mean_tokens = choices, float(examples.sizes[turns].mean() + 1)
        self._learnt = np.isin(np.arange(len(examples.sizes)), turns)
        if choices and examples.chosen:
            turns = np.union1d(turns, list(examples.chosen))  # a choice is learnt even if its talk is not
        self.examples, self.turns, self.slots, self.seed = examples, turns, slots, seed
        self.batches = min(len(turns), max(1, round((examples.sizes[turns] + 1).sum() / tokens)))
        """In one epoch."""
        self._singletons = np.flatnonzero(examples.counts() == 1)
        self._singletons = self._singletons[self._singletons > END]
        self._epoch, self._order, self._ends = -1, turns, turns

    def _turns(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.batches)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = self.examples.shuffled(self.turns, random_for(self.seed, "order", epoch))
            self._ends = np.cumsum(self.examples.sizes[self._order] + 1)
        start, end = np.searchsorted(
            self._ends, self._ends[-1] * np.array([index, index + 1]) / self.batches, "right"
        )
        return self._order[min(start, len(self._order) - 1) : max(end, start + 1)]

    def batch(self, step: int) -> tuple[Batch, float]:
        """This rank's share, and its weight: 0 where the batch had too few rows to go round."""
        turns = self._turns(step)
        # Shared out by tokens, since every rank waits for the slowest.
        ends = np.cumsum(self.examples.sizes[turns] + 1)
        own = turns[(ends - 1) * ranks.count() // ends[-1] == ranks.rank()]
        taken = own if len(own) else turns[:1]
        context, replies = self.examples.batch(taken[self._learnt[taken]], self.slots)
        if self.choices and (choices := self.examples.choices(taken, self.slots)):
            context = Context.cat([context, *[choices.context] * CHOICE_WEIGHT]).shared()
            replies = Utterances.cat([replies, *[choices.replies] * CHOICE_WEIGHT])
        if not isinstance(self.examples.vocabulary, WordVocabulary):
            return Batch(context, replies), float(len(own) > 0)
        # Hiding words seen only once teaches the model how often unknown words turn up, and where.
        hidden = torch.zeros(len(self.examples.vocabulary) + 1, dtype=torch.bool)
        coins = random_for(self.seed, "unknown", step).random(len(self._singletons))
        hidden[self._singletons[coins < 0.5]] = True
        hidden = hidden.to(context.device)
        return Batch(replace(context, pool=_hide(context.pool, hidden)), _hide(replies, hidden)), float(
            len(own) > 0
        )


def _hide(utterances: Utterances, hidden: Tensor) -> Utterances:
    tokens = utterances.tokens
    return Utterances(
        tokens.masked_fill(hidden[tokens.clamp(max=len(hidden) - 1)], UNKNOWN), utterances.lengths
    )
