"""When a simulated dialogue has run dry.

Li's rule (Li et al. 2016) ends it at a dull reply, or when a speaker's consecutive turns share over 80% of
their words. A slow loop passes that, so the strict rule compares with every earlier turn of either speaker.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import islice

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.tokeniser import is_word
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary, WordVocabulary
from rejoinder.rewards.turn_repetition import word_overlap

DULL_REPLIES = (
    "i don't know",
    "i don't know what you are talking about",
    "i have no idea",
    "i'm sorry",
    "i'm not sure",
    "i see",
    "yes",
    "no",
    "ok",
)
MOST_OVERLAP = 0.8
CAPS = {"li": 8, "strict": 20}


class Stop(IntEnum):
    """Why an episode ended."""

    GOING = 0
    END = 1
    """The reply reached its end token."""
    CAP = 2
    """It ran out of tokens or of turns."""
    DULL = 3
    REPEAT = 4
    FINISHED = 5
    """Its task said so."""


def is_dull(reply: Sequence[str]) -> bool:
    """From its words and punctuation marks. No dull reply is long, however it is punctuated."""
    return " ".join(islice(filter(is_word, reply), 10)) in DULL_REPLIES


class Endings:
    def __init__(self, vocabulary: Vocabulary) -> None:
        """The rules compare words, whatever `vocabulary` the batches are in."""
        self.vocabulary = vocabulary
        self.words = vocabulary if isinstance(vocabulary, WordVocabulary) else WordVocabulary(())

    def dull(self, replies: Utterances) -> Tensor:
        """[rows], ignoring case and punctuation."""
        flags = [is_dull(reply) for reply in self.vocabulary.spell(replies)]
        return torch.tensor(flags, device=replies.tokens.device)

    def __call__(self, context: Context, replies: Utterances, rule: str) -> Tensor:
        """[rows] of `Stop`, under the rule "li", "strict" or "none"."""
        if rule == "none":
            return torch.full_like(context.turn, Stop.GOING)
        in_words = (
            context.converted(self.vocabulary, self.words),
            self.words.convert(replies, self.vocabulary),
        )
        repeats = (word_overlap(*in_words, self.words) > MOST_OVERLAP).to(context.device)
        if rule == "li":
            slot, spoke = context.own_slot()
            repeats = repeats.gather(1, slot[:, None]) & spoke[:, None]
        return torch.where(self.dull(replies), Stop.DULL, repeats.any(1) * Stop.REPEAT)
