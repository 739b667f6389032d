from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Resources, Reward
from rejoinder.settings.base import Weight


@dataclass
class MutualInformation(Reward):
    """forward * log p(reply | context) / tokens + backward * log p(last turn | reply) / tokens
    (Li et al. 2016). The forward term pays for dullness."""

    forward: Weight = 1.0
    backward: Weight = 1.0

    bounds = (-inf, 0.0)

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(name for name in ("forward", "backward") if getattr(self, name))

    def prepare(self, resources: Resources) -> None:
        self.models = resources.frozen

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        total = torch.zeros(len(replies), device=context.device)
        if self.forward:
            total += self.forward * self.models["forward"].per_token(context, replies, shared=True)
        if self.backward:
            total += self.backward * self.models["backward"].last_turn_given_reply(context, replies)
        return total
