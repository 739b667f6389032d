from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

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
        greatest = word_overlap(context, replies, self.vocabulary).amax(1).float().to(context.device)
        return (self.above - greatest).clamp(max=0) / (1 - self.above)


def word_overlap(context: Context, replies: Utterances, vocabulary: WordVocabulary) -> Tensor:
    """[rows, slots]: the words that a reply shares with each earlier turn, over the larger of the two sets.

    Two turns without any words overlap fully. On the CPU and in float64, so that 4 / 5 is not above 0.8.
    """
    used = context.recent(context.slots) if len(context.pool) > context.history.numel() else context
    own, turns = ((each.tokens * vocabulary.word_mask(each)).cpu() for each in (replies, used.pool))
    return _overlaps(own, turns, used.history.cpu())


def _overlaps(replies: Tensor, turns: Tensor, history: Tensor) -> Tensor:
    """`history` [rows, slots] names rows of `turns`. PAD stands for no word."""
    own, theirs = _distinct(replies.numpy()), _distinct(turns.numpy())
    rows, slots = (history.numpy() >= 0).nonzero()
    earlier = history.numpy()[rows, slots]
    # `said` [rows, columns] has a column for each word in any reply. Column 0 stands for all other words.
    in_replies = np.zeros(1 + max(own.max(initial=0), theirs.max(initial=0)), bool)
    in_replies[own] = own != PAD
    columns = in_replies.cumsum() * in_replies
    said = np.zeros((len(own), columns.max() + 1), bool)
    np.put_along_axis(said, columns[own], own != PAD, 1)
    shared = said.take(columns[theirs][earlier] + rows[:, None] * said.shape[1]).sum(1)
    larger = np.maximum((own != PAD).sum(1)[rows], (theirs != PAD).sum(1)[earlier])
    out = np.zeros(history.shape)
    out[rows, slots] = np.where(larger, shared / np.maximum(larger, 1), 1)
    return torch.from_numpy(out)


def _distinct(words: np.ndarray) -> np.ndarray:
    """Each row's words once, with PAD for the repeats."""
    words = np.sort(words, 1)
    words[:, 1:][words[:, 1:] == words[:, :-1]] = PAD
    return words
