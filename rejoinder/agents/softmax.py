"""From what a policy's `step` returns to the next token.

Under a `Decoding` the distribution is the policy's: the special tokens are banned, and so is END as a
reply's first token. Without one it is the plain likelihood, which perplexity uses.
"""

import torch
from torch import Tensor, nn

from rejoinder.agents.choices import draw, likeliest, top
from rejoinder.agents.truncation import least_kept, redrawn
from rejoinder.corpora.utterances import END, UNKNOWN
from rejoinder.settings.decoding import SAMPLE, Decoding

NEVER = float("-inf")


class Softmax(nn.Module):
    """Takes a logit for every id as its features. `first` [n] is true at a reply's first token, and None
    where nothing is banned."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = self.width = size

    def _limit(self, decoding: Decoding) -> int:
        """How many ids are on the shortlist."""
        return min(END + 1 + decoding.shortlist, self.size) if decoding.shortlist else self.size

    def _untempered(self, features: Tensor, first: Tensor | None, limit: int) -> Tensor:
        """[n, at least `limit`] log-probabilities"""
        logits = features.to(torch.promote_types(features.dtype, torch.float32), copy=True)
        return banned(logits, first).log_softmax(1)

    def dense(
        self, features: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] -> [n, tokens] log-probabilities; under a shortlist, of the tokens on it."""
        decoding = decoding or SAMPLE
        scores = self._untempered(features, first, limit := self._limit(decoding))[:, :limit]
        if decoding.reshapes:
            scores = (scores / decoding.temperature).log_softmax(1)
        if decoding.truncates:
            scores = scores.masked_fill(scores < least_kept(scores.detach(), decoding), NEVER).log_softmax(1)
        return scores

    def log_prob(
        self, features: Tensor, tokens: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] and [n] -> [n]"""
        decoding, tokens = decoding or SAMPLE, tokens.masked_fill(tokens >= self.size, UNKNOWN)
        if not decoding.shortlist:
            return self._log_prob(features, tokens, first, decoding)
        listed = tokens < self._limit(decoding)
        return self._log_prob(features, tokens * listed, first, decoding).masked_fill(~listed, NEVER)

    def _log_prob(self, features: Tensor, tokens: Tensor, first: Tensor | None, decoding: Decoding) -> Tensor:
        return self.dense(features, first, decoding).gather(1, tokens[:, None])[:, 0]

    def sample(self, features: Tensor, first: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        """[n] tokens, determined by `noise` [n, 2], which is uniform in [0, 1)."""
        scores = self._untempered(features, first, limit := self._limit(decoding))[:, :limit]
        return self._drawn(scores, decoding, noise)

    def _drawn(self, logits: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        tokens = draw(logits, noise[:, 0], decoding.temperature)
        if not decoding.truncates:
            return tokens
        whole = torch.ones(len(logits), 1, device=logits.device)
        return redrawn(logits, [0, logits.shape[1]], whole, decoding, tokens, noise)

    def best(
        self, features: Tensor, first: Tensor, so_far: Tensor, beams: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of beam search, from `features` [contexts * paths, width] and scores [contexts, paths].

        Returns the best continuations' scores, paths and tokens, each [contexts, beams].
        """
        scores, tokens = self._candidates(features, first, so_far, beams)
        scores, kept = top(scores.view(len(so_far), -1), beams)
        return scores, kept // tokens.shape[1], tokens.view(len(so_far), -1).gather(1, kept)

    def _candidates(
        self, features: Tensor, first: Tensor, so_far: Tensor, beams: int
    ) -> tuple[Tensor, Tensor]:
        """For each path, the scores and tokens of all the continuations that could be among the best."""
        scores, tokens = likeliest(self.dense(features, first), beams)
        return scores + so_far.reshape(-1, 1), tokens


def banned(logits: Tensor, first: Tensor | None) -> Tensor:
    """Changes `logits` in place."""
    if first is not None:
        # Hidden from autograd, which is safe: a token of probability zero gets no gradient anyway.
        untracked = logits.detach()
        untracked[:, :END] = NEVER
        untracked[:, END].masked_fill_(first, NEVER)
    return logits
