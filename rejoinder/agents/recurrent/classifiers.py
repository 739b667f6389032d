"""Networks that judge a reply in its context, rather than write one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.recurrent.encoder import ContextEncoder
from rejoinder.agents.recurrent.layers import Dropout, Linear
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.settings.model import Architecture


class Classifier(nn.Module):
    """Sorts replies into `classes`. With `labels` above 0 it also reads the requested label, and if `blind`
    it does not read the context."""

    def __init__(
        self, shape: Architecture, words: int, classes: int, labels: int = 0, blind: bool = False
    ) -> None:
        super().__init__()
        self.encoder, self.blind = ContextEncoder(shape, words), blind
        self.label_vectors = nn.Parameter(torch.randn(labels + 1, shape.width)) if labels else None
        self.head = nn.Sequential(
            Dropout(shape.dropout),
            Linear((2 + bool(labels) - blind) * shape.width, shape.width),
            nn.ReLU(),
            Linear(shape.width, classes),
        )

    def forward(self, context: Context, replies: Utterances) -> Tensor:
        """[rows, classes] log-probabilities"""
        if self.blind:
            parts = [self.encoder.utterances(replies)]
        else:
            parts = list(reversed(self.encoder.with_replies(context, replies)))
        if self.label_vectors is not None:
            parts.append(self.label_vectors.index_select(0, context.label + 1))
        return self.head(torch.cat(parts, 1)).log_softmax(1)


class Ranker(nn.Module):
    """Maps contexts and replies to unit vectors, which are close where the reply fits the context."""

    def __init__(self, shape: Architecture, words: int) -> None:
        super().__init__()
        self.encoder = ContextEncoder(shape, words)
        self.for_context, self.for_reply = (Linear(2 * shape.width, shape.width) for _ in range(2))

    def _bag(self, utterances: Utterances) -> Tensor:
        """[rows, width]: the sum of the word vectors, so that even an untrained ranker sees shared words."""
        rows = utterances.mask.nonzero()[:, 0]
        words = self.encoder.embed(utterances.tokens[utterances.mask])
        return F.normalize(words.new_zeros(len(utterances), words.shape[1]).index_add(0, rows, words))

    def _join(self, layer: Linear, vector: Tensor, utterances: Utterances) -> Tensor:
        bag = self._bag(utterances) * vector.shape[1] ** 0.5
        return F.normalize(layer(torch.cat([vector, bag], 1)) + bag / 2)

    def forward(self, context: Context, replies: Utterances) -> tuple[Tensor, Tensor]:
        """[rows, width] for the contexts, and the same for the replies"""
        summaries, vectors = self.encoder.with_replies(context, replies)
        return (
            self._join(self.for_context, summaries, context.last()),
            self._join(self.for_reply, vectors, replies),
        )
