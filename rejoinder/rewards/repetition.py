from dataclasses import dataclass

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Reward
from rejoinder.settings.base import Count


@dataclass
class Repetition(Reward):
    """Minus the share of the reply's n-grams that already occurred in it."""

    n: Count = 2

    bounds = (-1.0, 0.0)

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        return torch.tensor([-self._repeated(ids) for ids in replies.ids()], device=context.device)

    def _repeated(self, ids: list[int]) -> float:
        count = len(ids) - self.n + 1
        if count < 2:
            return 0.0
        return 1 - len(set(zip(*(ids[start:] for start in range(self.n)), strict=False))) / count
