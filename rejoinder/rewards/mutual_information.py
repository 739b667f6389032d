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

    needs = ("forward", "backward")
    bounds = (-inf, 0.0)

    def prepare(self, resources: Resources) -> None:
        self.models = {name: resources.frozen(name) for name in self.needs if getattr(self, name)}

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        total = torch.zeros(len(replies), device=context.device)
        if self.forward:
            total += self.forward * self.models["forward"].reply_given_context(context, replies)
        if self.backward:
            total += self.backward * self.models["backward"].last_turn_given_reply(context, replies)
        return total
