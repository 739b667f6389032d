from dataclasses import dataclass

from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Resources, Reward
from rejoinder.settings.base import Count


@dataclass
class Length(Reward):
    """min(words, target) / target, not counting punctuation. The target defaults to the corpus's median."""

    target: Count | None = None

    bounds = (0.0, 1.0)

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.words = self.target or resources.median_words

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        return self.vocabulary.word_mask(replies).sum(1).clamp(max=self.words) / self.words
