"""A supervised model used for scoring. Rewards that ask it the same thing share one forward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from rejoinder.agents.policy import State
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances

T = TypeVar("T")

TOKENS = 8192
"""Scored at once, which bounds memory."""


class Frozen:
    def __init__(self, policy: RecurrentPolicy) -> None:
        self.policy = policy.eval()
        self._latest: dict[str, tuple[tuple[object, ...], Any]] = {}

    def _once(self, name: str, inputs: tuple[object, ...], compute: Callable[[], T]) -> T:
        """Batches are never changed in place, so the same objects give the same answer."""
        known = self._latest.get(name)
        if known is None or any(old is not new for old, new in zip(known[0], inputs, strict=True)):
            with torch.no_grad():
                known = self._latest[name] = (inputs, compute())
        return known[1]

    @torch.no_grad()
    def per_token(self, state: State, rows: Tensor, replies: Utterances, which: Tensor) -> Tensor:
        """The mean log-probability a token of `replies[which]` from `state.rows(rows)`; all are [n]."""
        size = max(1, TOKENS * len(replies) // int(replies.lengths.sum()))
        sums = [
            self.policy.score(state.rows(part), replies[chosen].trimmed())[0].sum(1)
            for part, chosen in zip(rows.split(size), which.split(size), strict=True)
        ]
        return torch.cat(sums) / replies.lengths[which]

    def after(self, replies: Utterances) -> State:
        """The state for answering each of `replies`, with nothing before it."""
        return self._once("after", (replies,), lambda: self.policy.start(Context.after(replies)))

    def reply_given_context(self, context: Context, replies: Utterances) -> Tensor:
        """[rows]: log p(reply | context) / tokens"""

        def compute() -> Tensor:
            if replies.lengths.sum() <= TOKENS:  # whole, so that the KL penalty can share the pass
                return self.policy.log_probs(context, replies).sum(1) / replies.lengths
            rows = torch.arange(len(replies), device=context.device)
            return self.per_token(self.policy.start(context), rows, replies, rows)

        return self._once("reply", (context, replies), compute)

    def last_turn_given_reply(self, context: Context, replies: Utterances) -> Tensor:
        """[rows]: log p(last turn | reply) / tokens, for a backward model."""
        rows = torch.arange(len(replies), device=context.device)
        return self._once(
            "last",
            (context, replies),
            lambda: self.per_token(self.after(replies), rows, context.last(), rows),
        )

    def each_with_each(self, state: State, rows: int, replies: Utterances) -> Tensor:
        """[rows, replies]: the mean log-probability a token of every reply from every row of `state`."""
        pairs = torch.arange(rows * len(replies), device=replies.tokens.device)
        return self.per_token(state, pairs // len(replies), replies, pairs % len(replies)).view(rows, -1)
