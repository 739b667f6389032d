from dataclasses import dataclass

import torch
from torch import Tensor

from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import PAD, Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.rewards.base import Reward
from rejoinder.settings.base import Rate


@dataclass
class TurnRepetition(Reward):
    """Minus the reply's greatest word overlap with an earlier turn of either speaker.
    Overlap up to `above` is free, and the rest is stretched to the same range."""

    above: Rate = 0.0

    bounds = (-1.0, 0.0)

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        greatest = word_overlap(context, replies, self.vocabulary).amax(1).float()
        return (self.above - greatest).clamp(max=0) / (1 - self.above)


def word_overlap(context: Context, replies: Utterances, vocabulary: Vocabulary) -> Tensor:
    """[rows, slots]: the words that a reply shares with each earlier turn, over the larger of the two sets.

    Two turns without any words overlap fully. In float64, so that 4 / 5 is not above 0.8.
    """
    used = context.recent(context.slots)
    turns, own = (
        _word_sets(used.said(torch.arange(len(used.pool) + 1)), vocabulary),
        _word_sets(replies, vocabulary),
    )
    earlier = turns[used.history]
    places = torch.searchsorted(own, earlier.flatten(1)).clamp(max=own.shape[1] - 1)
    shared = ((own.gather(1, places).view_as(earlier) == earlier) & (earlier != PAD)).sum(2)
    larger = torch.maximum((turns != PAD).sum(1)[used.history], (own != PAD).sum(1, keepdim=True))
    return torch.where(larger > 0, shared.double() / larger, 1.0) * (used.history != ABSENT)


def _word_sets(utterances: Utterances, vocabulary: Vocabulary) -> Tensor:
    """[rows, most words]: each row's distinct word ids, ascending, after padding."""
    ids = (utterances.tokens * vocabulary.word_mask(utterances)).sort(1).values
    ids[:, 1:] *= ids[:, 1:] != ids[:, :-1]
    return ids.sort(1).values[:, -max(1, int((ids != PAD).sum(1).max())) :].contiguous()
