from dataclasses import dataclass
from math import log1p
from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Le
from torch import Tensor, nn

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import START, Utterances
from rejoinder.rewards.base import Resources, Reward
from rejoinder.settings.base import Count

BUCKETS = 1_048_573  # a prime


@dataclass
class Reuse(Reward):
    """Minus how worn the reply's n-grams are: the mean of log(1 + count) / log(1 + memory), counting over
    about the policy's last `memory` replies. It is 0 outside training."""

    n: Annotated[int, Ge(1), Le(16)] = 3
    memory: Count = 5000

    bounds = (-1.0, 0.0)

    def prepare(self, resources: Resources) -> None:
        self.learned = nn.Module()
        self.counts = torch.zeros(BUCKETS)
        self.learned.register_buffer("counts", self.counts)

    def _buckets(self, replies: Utterances) -> Tensor:
        """[rows, width]: a hash of the n-gram that ends at each token."""
        tokens = F.pad(replies.tokens.cpu(), (self.n - 1, 0), value=START)
        buckets = torch.zeros(len(replies), replies.width, dtype=torch.long)
        for start in range(self.n):
            buckets = (buckets * 65_599 + tokens[:, start : start + replies.width]) % BUCKETS
        return buckets

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        wear = (self.counts[self._buckets(replies)].log1p() / log1p(self.memory)).clamp(max=1)
        return -(wear.to(context.device) * replies.mask).sum(1) / replies.lengths

    def observe(self, replies: Utterances, labels: Tensor) -> None:
        seen = self._buckets(replies)[replies.mask.cpu()]
        self.counts.mul_(max(0.0, 1 - len(replies) / self.memory)).index_add_(0, seen, torch.ones(len(seen)))
        # Left to decay, a count would become a subnormal number, which is very slow.
        F.threshold(self.counts, 1e-6, 0.0, inplace=True)
