"""Penalties on what the policy says more often, for one label, than people do. Figures that pool the labels
miss a phrase that one label leans on."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn

from rejoinder.corpora.context import Context
from rejoinder.corpora.encoded import MOST_LABELS
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Resources, Reward
from rejoinder.rewards.ngram_counts import BUCKETS, buckets, tally
from rejoinder.settings.base import Count, Share

REAL_REPLIES = 200_000
"""Real rates are taken from at most this many."""


class _Counts(nn.Module):
    """Of n-grams and of replies, by label; the first label stands for none."""

    def __init__(self, labels: int) -> None:
        super().__init__()
        self.ngrams, self.replies = nn.Buffer(torch.zeros(BUCKETS)), nn.Buffer(torch.zeros(labels + 1))


@dataclass
class _AgainstReal(Reward):
    n: Annotated[int, Ge(1), Le(16)] = 2
    memory: Count = 3000

    needs = ("corpus",)
    bounds = (-1.0, 0.0)

    @property
    def remembers(self) -> int:
        return self.memory

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        train = resources.train
        labels = max(MOST_LABELS, train.labels.max()) + 1
        self.real, self.own = _Counts(labels), _Counts(labels)
        self.learned = self.own
        for turns in train.in_batches(train.at_most(train.replies, REAL_REPLIES), 50_000):
            self._add(
                self.real, train.utterances(turns).to("cpu"), torch.from_numpy(train.labels[turns]), 1.0
            )

    def observe(self, replies: Utterances, labels: Tensor) -> None:
        self._add(self.own, replies, labels, 1 - len(replies) / self.memory)

    def _add(self, counts: _Counts, replies: Utterances, labels: Tensor, decay: float) -> None:
        tally(counts.ngrams, buckets(replies, self.vocabulary, self.n, labels)[replies.mask], decay)
        tally(counts.replies, labels + 1, decay)

    def usage(self, context: Context, replies: Utterances) -> tuple[Tensor, Tensor, Tensor]:
        """How often the policy has lately used the n-gram at each token [rows, width], how often real replies
        would have, and in how many replies of that label [rows, 1]."""
        found, label = (
            buckets(replies, self.vocabulary, self.n, context.label),
            context.label.cpu()[:, None] + 1,
        )
        seen = self.own.replies[label].clamp(min=1)
        usual = self.real.ngrams[found] / self.real.replies[label].clamp(min=1) * seen
        return self.own.ngrams[found].to(context.device), usual.to(context.device), seen.to(context.device)


@dataclass
class Overuse(_AgainstReal):
    """Minus the mean, over the reply's n-grams, of how much more the policy uses each for this label than
    real replies do: log((1 + its count) / (1 + theirs)) / log(1 + replies), where that is above 0. Counts are
    over about the policy's last `memory` replies, so it is 0 outside training."""

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        own, usual, seen = self.usage(context, replies)
        excess = ((own.log1p() - usual.log1p()) / seen.log1p()).clamp(0, 1)
        return -(excess * replies.mask).sum(1) / replies.lengths


@dataclass
class Catchphrase(_AgainstReal):
    """Minus the greatest rate at which the policy uses one of the reply's n-grams for this label, less the
    allowance: `free`, or the rate in real replies if that is higher. Padding the reply does not dilute it.
    Rates are over about the policy's last `memory` replies, so it is 0 outside training."""

    n: Annotated[int, Ge(1), Le(16)] = 3
    free: Share = 0.025

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        own, usual, seen = self.usage(context, replies)
        return -((own / seen - (usual / seen).clamp(min=self.free)).clamp(0, 1) * replies.mask).amax(1)
