"""A pretrained model's output layer. It works in the model's own ids, and takes and gives ours."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rejoinder.agents.choices import pick
from rejoinder.agents.softmax import NEVER, Softmax
from rejoinder.corpora.utterances import END
from rejoinder.errors import RejoinderError
from rejoinder.settings.decoding import SAMPLE, Decoding

if TYPE_CHECKING:
    from rejoinder.agents.pretrained.policy import PretrainedPolicy

ROWS = 256
"""Tokens that are scored at once, each with a logit for the whole vocabulary."""


class Head(Softmax):
    policy: "PretrainedPolicy"

    def __init__(self, policy: "PretrainedPolicy") -> None:
        subwords = policy.base.vocabulary
        super().__init__(subwords.size)
        self.__dict__["policy"] = policy  # not a submodule: it owns this one
        self.ours, self.theirs = (
            torch.nn.Buffer(ids, persistent=False) for ids in (subwords.ours, subwords.theirs)
        )
        self.stops, self.banned = subwords.stops, subwords.banned

    def _limit(self, decoding: Decoding) -> int:
        if decoding.shortlist:
            raise RejoinderError("--shortlist needs a word-level model, whose words are ranked by frequency.")
        return self.size

    def _logits(self, features: Tensor, first: Tensor | None) -> Tensor:
        fast = self.policy.base.is_fast
        logits = self.policy.network().get_output_embeddings()(features) if fast else features.clone()
        if first is not None:
            # Hidden from autograd, which is safe: a token of probability zero gets no gradient anyway.
            logits.detach()[:, self.banned] = NEVER
            logits.detach()[first.nonzero(), self.stops] = NEVER
        return logits

    def _untempered(self, features: Tensor, first: Tensor | None, limit: int) -> Tensor:
        return self._logits(features, first).log_softmax(1, dtype=torch.float32)

    def log_prob(
        self, features: Tensor, tokens: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """END has the chance of all the tokens that end a turn."""
        decoding, parts = decoding or SAMPLE, []
        self._limit(decoding)
        for rows in (slice(start, start + ROWS) for start in range(0, len(tokens), ROWS)):
            bans, columns = None if first is None else first[rows], self.theirs[tokens[rows]]
            if decoding.truncates or len(self.stops) > 1:
                scores = self.dense(features[rows], bans, decoding)
                picked = scores.gather(
                    1,
                    torch.cat([columns[:, None], columns.new_tensor(self.stops).expand(len(columns), -1)], 1),
                )
                ending = picked[:, 1:].clamp(min=-1e30).logsumexp(1)
                parts.append(torch.where(tokens[rows] == END, ending, picked[:, 0]))
            else:
                parts.append(pick(self._logits(features[rows], bans), columns, decoding.temperature))
        return torch.cat(parts)

    def sample(self, features: Tensor, first: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        self._limit(decoding)
        return self.ours[self._drawn(self._logits(features, first), decoding, noise)]

    def _candidates(
        self, features: Tensor, first: Tensor, so_far: Tensor, beams: int
    ) -> tuple[Tensor, Tensor]:
        scores, tokens = super()._candidates(features, first, so_far, beams)
        return scores, self.ours[tokens]
