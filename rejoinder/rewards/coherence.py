from dataclasses import dataclass

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Resources, Reward
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.base import Count, Positive, Weight

BANK = 256


@dataclass
class Coherence(Reward):
    """Contrastive: how much likelier a token of the reply is in its own context than in the likeliest of
    `negatives` others, plus the same for the last turn given the reply against other replies. Each direction
    is clipped to [-clip, clip] and weighted. A reply that fits anywhere earns nothing."""

    forward: Weight = 1.0
    backward: Weight = 1.0
    negatives: Count = 2
    clip: Positive = 1.0

    @property
    def needs(self) -> tuple[str, ...]:
        return *(name for name in ("forward", "backward") if getattr(self, name)), "corpus"

    @property
    def bounds(self) -> tuple[float, float]:
        most = self.clip * (self.forward + self.backward)
        return -most, most

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.models, train = resources.frozen, resources.train
        self.bank = train.batch(train.draw(train.replies, BANK, random_for("negatives"), run=1))

    def drawn(self, context: Context) -> Tensor:
        """[rows, negatives] rows of the bank. The last turn alone decides which, so that a row scores the
        same in any batch and all the replies to one context meet the same negatives."""
        last = context.last()
        key = (last.tokens.clamp(max=len(self.vocabulary)) * last.mask).sum(1, keepdim=True)
        return (key + torch.arange(self.negatives, device=context.device)) % BANK

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        total = torch.zeros(len(replies), device=context.device)
        # Negative by negative, so that the replies to one context stay adjacent, and it is read once.
        drawn = self.drawn(context).T.flatten()
        rows = torch.arange(len(replies), device=context.device).repeat(self.negatives)
        if self.forward:
            model = self.models["forward"]
            # The negatives ask for the same label, or obeying the label would pass for coherence.
            others = model.per_token(self.bank.context[drawn].asking(context.label[rows]), replies[rows])
            total += self.forward * self._margin(model.per_token(context, replies, shared=True), others)
        if self.backward:
            model = self.models["backward"]
            others = model.per_token(Context.after(self.bank.replies)[drawn], context.last()[rows])
            total += self.backward * self._margin(model.last_turn_given_reply(context, replies), others)
        return total

    def _margin(self, own: Tensor, others: Tensor) -> Tensor:
        return (own - others.view(-1, len(own)).amax(0)).clamp(-self.clip, self.clip)
