"""The token-level MDP: an episode is one reply, and an action is its next token."""

from functools import cached_property
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import END, PAD, Utterances
from rejoinder.envs.base import BatchedEnv, Observation, Transition
from rejoinder.envs.conversation import transcript
from rejoinder.envs.rollout import Rollout
from rejoinder.metrics.endings import Stop


class TokenEnv(BatchedEnv):
    """A row whose reply has ended waits for the others. Then all terminate and are paid together, so that
    each reward runs once a batch. Reaching the length cap terminates a reply; nothing is ever truncated."""

    span = "token"

    @cached_property
    def single_action_space(self) -> spaces.Discrete[Any]:  # type: ignore[override]
        return spaces.Discrete(len(self.vocabulary))

    def _observed_spaces(self) -> dict[str, spaces.Space[Any]]:
        return super()._observed_spaces() | {"reply": self._ids(self.max_tokens)}

    @property
    def rows(self) -> Tensor:
        return self._rows

    @property
    def context(self) -> Context:
        return self._context

    def _start(self, options: dict[str, Any]) -> None:
        self._context, self._rows = self._prompted(options), torch.arange(self.num_envs, device=self.device)
        self._tokens = torch.full((self.num_envs, self.max_tokens), PAD, device=self.device)
        self._writing = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        self._time, self._prompt = 0, self._seen(self.context)

    def _observe(self) -> Observation:
        return self._prompt | {"reply": self._tokens.clone()}

    def _replies(self) -> Utterances:
        return Utterances(self._tokens, (self._tokens != PAD).sum(1))

    def step(self, actions: Any) -> Transition:
        """`actions` is [num_envs], or [num_envs, steps] to take several steps in one call.
        info["writing"] marks the rows whose replies are still open."""
        tokens = self._actions(actions).reshape(self.num_envs, -1)[:, : self.max_tokens - self._time]
        rewards, info = torch.zeros(self.num_envs, device=self.device), {}
        if len(self.rows):
            ends, start = tokens == END, self._time
            self._time += tokens.shape[1]
            self._tokens[:, start : self._time] = tokens * (self._writing[:, None] & (ends.cumsum(1) == ends))
            self._writing = self._writing & ~ends.any(1)
            if self._time == self.max_tokens or not self._writing.any():
                self._rows, self._writing = self.rows[:0], torch.zeros_like(self._writing)
                replies = self._replies()
                self._scored = self.mixture(self.context, replies)
                self._stops = torch.where(replies.ended, Stop.END, Stop.CAP)
                rewards, info = self._scored.total, {"terms": self._scored.terms, "stop": self._stops}
        terminated = torch.full_like(self._writing, not len(self.rows))
        return (
            self._observe(),
            rewards,
            terminated,
            torch.zeros_like(terminated),
            info | {"writing": self._writing},
        )

    def rollout(self) -> Rollout:
        replies = self._replies()
        rewards = torch.zeros(self.num_envs, self.max_tokens, device=self.device)
        rewards.scatter_(1, replies.lengths[:, None] - 1, self._scored.total[:, None])
        step = torch.arange(rewards.numel(), device=self.device).view_as(rewards)
        return Rollout(self.context, replies, self._scored.terms, step, rewards, replies.mask, self._stops)

    def render(self) -> tuple[str, ...]:
        pairs = zip(self.context.texts(self.vocabulary), self.vocabulary.texts(self._replies()), strict=True)
        return tuple(transcript([*history, reply]) for history, reply in pairs)
