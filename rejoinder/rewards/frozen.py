"""A supervised model used for scoring. The rewards and the KL penalty share its passes."""

from collections.abc import Hashable

import torch
from torch import Tensor

from rejoinder.agents.policy import Policy, Scores
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.settings.decoding import Decoding

TOKENS = 8192
"""Scored at once, which bounds memory."""


class Frozen:
    def __init__(self, policy: Policy, vocabulary: Vocabulary | None = None) -> None:
        """`policy` must never change. `vocabulary` is that of the rewards, if it is not the policy's."""
        self.policy, self.vocabulary = policy.eval(), vocabulary or policy.vocabulary
        self._latest: tuple[Hashable, Scores, dict[Decoding | None, Tensor]] | None = None

    @torch.no_grad()
    def log_probs(self, context: Context, replies: Utterances, decoding: Decoding | None = None) -> Tensor:
        """As the policy's, in its ids. A batch with the same contents as the last is not read again."""
        contents = [
            (t.shape, t.cpu().numpy().tobytes())
            for t in (*context.tensors(), replies.tokens, replies.lengths)
        ]
        key = torch.is_autocast_enabled(context.device.type), *contents
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self.policy.score(context, replies.clone()), {}
        _, scores, known = self._latest
        if decoding not in known:
            known[decoding] = scores.log_probs(decoding)
        return known[decoding]

    @torch.no_grad()
    def per_token(self, context: Context, replies: Utterances, shared: bool = False) -> Tensor:
        """[rows]: log p(reply | context) / tokens. `shared` marks a batch that others may ask about too."""
        context = context.converted(self.vocabulary, self.policy.vocabulary)
        replies = self.policy.vocabulary.convert(replies, self.vocabulary)
        size = max(1, TOKENS * len(replies) // int(replies.lengths.sum()))
        if shared and size >= len(replies):
            return self.log_probs(context, replies).sum(1) / replies.lengths
        parts = (slice(start, start + size) for start in range(0, len(replies), size))
        sums = [self.policy.log_probs(context[rows], replies[rows].trimmed()).sum(1) for rows in parts]
        return torch.cat(sums) / replies.lengths

    def last_turn_given_reply(self, context: Context, replies: Utterances) -> Tensor:
        """[rows]: log p(last turn | reply) / tokens, for a backward model."""
        return self.per_token(Context.after(replies), context.last(), shared=True)

    def turn_vectors(self, turns: Utterances) -> Tensor:
        return self.policy.turn_vectors(self.policy.vocabulary.convert(turns, self.vocabulary))
