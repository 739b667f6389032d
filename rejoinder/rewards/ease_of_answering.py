from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Resources
from rejoinder.rewards.stock_phrases import PhraseList
from rejoinder.settings.base import Count


@dataclass
class EaseOfAnswering(PhraseList):
    """Minus the mean log-probability a token of a dull answer to the reply (Li et al. 2016). The dull
    answers are the lines of `file`, or else the `count` commonest replies of the corpus."""

    count: Count = 8

    bounds = (0.0, inf)

    @property
    def needs(self) -> tuple[str, ...]:
        return "forward", *super().needs

    def prepare(self, resources: Resources) -> None:
        self.model = resources.frozen["forward"]
        self.dull = self.phrases(resources).to(self.model.policy.device)

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        each = torch.arange(len(self.dull), device=context.device).repeat(len(replies))
        scores = self.model.per_token(Context.after(replies).repeat(len(self.dull)), self.dull[each])
        return -scores.view(len(replies), -1).mean(1)
