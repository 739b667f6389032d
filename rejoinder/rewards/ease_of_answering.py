from dataclasses import dataclass
from math import inf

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

    needs = ("forward", "corpus")
    bounds = (0.0, inf)

    def prepare(self, resources: Resources) -> None:
        self.model = resources.frozen("forward")
        self.dull = self.phrases(resources).to(self.model.policy.device)

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        return -self.model.each_with_each(self.model.after(replies), len(replies), self.dull).mean(1)
