from dataclasses import dataclass

import torch
from torch import Tensor

from rejoinder.agents.kernels.launch import launch, threads_for
from rejoinder.agents.kernels.overlap import overlaps
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import PAD, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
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


def word_overlap(context: Context, replies: Utterances, vocabulary: WordVocabulary) -> Tensor:
    """[rows, slots]: the words that a reply shares with each earlier turn, over the larger of the two sets.

    Two turns without any words overlap fully. In float64, so that 4 / 5 is not above 0.8.
    """
    used = context.recent(context.slots) if len(context.pool) > context.history.numel() else context
    own, turns = ((each.tokens * vocabulary.word_mask(each)).cpu() for each in (replies, used.pool))
    ids = 1 + max(int(each.max()) if each.numel() else PAD for each in (own, turns))
    out = torch.zeros(used.history.shape, dtype=torch.float64)
    launch(overlaps, threads_for(out.numel()), own, turns, used.history.cpu(), ids, out)
    return out.to(context.device)
