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

    needs = ("forward", "backward", "corpus")

    @property
    def bounds(self) -> tuple[float, float]:
        most = self.clip * (self.forward + self.backward)
        return -most, most

    @torch.no_grad()
    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.models = {
            name: resources.frozen(name) for name in ("forward", "backward") if getattr(self, name)
        }
        train = resources.train
        self.bank = train.batch(train.draw(train.replies, BANK, random_for("negatives"), run=1))
        if self.forward:
            self.read_bank = self.models["forward"].policy.read(self.bank.context)
        if self.backward:
            self.after_bank = self.models["backward"].after(self.bank.replies)

    def drawn(self, context: Context) -> Tensor:
        """[rows, negatives] rows of the bank. The last turn alone decides which, so that a row scores the
        same in any batch and rival replies to one context meet the same negatives."""
        last = context.last()
        key = (last.tokens.clamp(max=len(self.vocabulary)) * last.mask).sum(1, keepdim=True)
        return (key + torch.arange(self.negatives, device=context.device)) % BANK

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        total = torch.zeros(len(replies), device=context.device)
        drawn = self.drawn(context).flatten()
        rows = torch.arange(len(replies), device=context.device).repeat_interleave(self.negatives)
        if self.forward:
            model = self.models["forward"]
            # The negatives ask for the same label, or obeying the label would pass for coherence.
            state = model.policy.begin(self.read_bank.rows(drawn), context.label[rows])
            others = model.per_token(state, torch.arange(len(rows), device=rows.device), replies, rows)
            total += self.forward * self._margin(model.reply_given_context(context, replies), others)
        if self.backward:
            model = self.models["backward"]
            others = model.per_token(self.after_bank, drawn, context.last(), rows)
            total += self.backward * self._margin(model.last_turn_given_reply(context, replies), others)
        return total

    def _margin(self, own: Tensor, others: Tensor) -> Tensor:
        return (own - others.view(len(own), -1).amax(1)).clamp(-self.clip, self.clip)
