import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import nan
from statistics import fmean

import torch

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Partial, Reward


@dataclass
class OutcomeReward(Reward):
    """What a task gives the speaker's role at the end of a game. With `others`, the mean of what it gives the
    other roles; with `figure`, that figure of the outcome. A task has the plain form, at weight 1, unless
    you name it."""

    figure: str | None = None
    others: bool = False

    @property
    def needs(self) -> tuple[str, ...]:
        return ("task",)

    @property
    def name(self) -> str:
        """Of its term, since a mixture often holds several."""
        part = self.figure or "others" * self.others
        return "outcome" + f"-{re.sub(r'[^A-Za-z0-9_]+', '_', part)}" * bool(part)

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        """It applies to no turn by itself: the environment pays it."""
        nothing = torch.zeros(len(replies), device=context.device)
        return Partial(nothing, nothing.bool())

    def of(self, rewards: Mapping[str, float], figures: Mapping[str, float], role: str) -> float:
        """NaN where it does not apply."""
        if self.figure is not None:
            return figures.get(self.figure, nan)
        return (
            fmean(value for other, value in rewards.items() if other != role)
            if self.others
            else rewards[role]
        )
