from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.files import read_lines
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Resources, Reward
from rejoinder.settings.base import Count


@dataclass
class PhraseList(Reward):
    """A reward about a list of replies: the lines of `file`, or the corpus's `count` commonest."""

    file: Path | None = None
    count: Count = 20

    def __post_init__(self) -> None:
        # Read now, so that a bad file is found before any training.
        self.lines = read_lines(Path(self.file).expanduser()) if self.file else None
        if self.lines == []:
            raise RejoinderError(f"{self.file} is empty; it should hold one reply a line.")

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.lines else ("corpus",)

    def phrases(self, resources: Resources) -> Utterances:
        if self.lines:
            return resources.vocabulary.encode(self.lines)
        return resources.train.utterances(resources.train.commonest_replies(self.count))


@dataclass
class StockPhrases(PhraseList):
    """-1 for a reply on a list, ignoring case and punctuation: the lines of `file`, or else the `count`
    commonest replies of the corpus."""

    bounds = (-1.0, 0.0)

    def prepare(self, resources: Resources) -> None:
        super().prepare(resources)
        self.stock = set(self.vocabulary.bare(self.phrases(resources)))

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        scores = [-1.0 if words in self.stock else 0.0 for words in self.vocabulary.bare(replies)]
        return torch.tensor(scores, device=context.device)
