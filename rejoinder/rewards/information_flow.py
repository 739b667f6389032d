from dataclasses import dataclass
from math import log

import torch.nn.functional as F

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Partial, Resources, Reward

LEAST_COSINE = 0.01


@dataclass
class InformationFlow(Reward):
    """-log cos between the encoder's vectors of the reply and of the same speaker's previous turn (Li et
    al. 2016), the cosine held above 0.01. It does not apply to a speaker's first turn."""

    needs = ("forward",)
    bounds = (0.0, -log(LEAST_COSINE))

    def prepare(self, resources: Resources) -> None:
        self.model = resources.frozen["forward"]

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        slot, spoke = context.own_slot()
        turns, which = context.history.gather(1, slot[:, None])[:, 0].unique(return_inverse=True)
        previous = self.model.turn_vectors(context.said(turns))[which]
        cosine = F.cosine_similarity(self.model.turn_vectors(replies), previous)
        return Partial(-cosine.clamp(LEAST_COSINE, 1).log(), spoke)
