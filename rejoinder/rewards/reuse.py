from dataclasses import dataclass
from math import log1p
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor, nn

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Resources, Reward
from rejoinder.rewards.ngram_counts import BUCKETS, buckets, tally
from rejoinder.settings.base import Count


@dataclass
class Reuse(Reward):
    """Minus how worn the reply's n-grams are: the mean of log(1 + count) / log(1 + memory), counting over
    about the policy's last `memory` replies. It is 0 outside training."""

    n: Annotated[int, Ge(1), Le(16)] = 3
    memory: Count = 5000

    bounds = (-1.0, 0.0)

    @property
    def remembers(self) -> int:
        return self.memory

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.learned = nn.Module()
        self.counts = torch.zeros(BUCKETS)
        self.learned.register_buffer("counts", self.counts)

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        wear = (self.counts[buckets(replies, self.vocabulary, self.n)].log1p() / log1p(self.memory)).clamp(
            max=1
        )
        return -(wear.to(context.device) * replies.mask).sum(1) / replies.lengths

    def observe(self, replies: Utterances, labels: Tensor) -> None:
        tally(
            self.counts,
            buckets(replies, self.vocabulary, self.n)[replies.mask],
            1 - len(replies) / self.memory,
        )
