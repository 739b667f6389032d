"""The two-agent MDP: an episode is a dialogue, and an action is one utterance."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.envs.base import BatchedEnv, Observation, Transition, transcript
from rejoinder.envs.prompts import Prompts
from rejoinder.envs.rollout import Rollout
from rejoinder.metrics.endings import Endings, Stop
from rejoinder.rewards.mixture import Mixture, Scored

REMEMBERED_TURNS = 64
"""Rewards and stop rules look this far back, so that a turn costs the same however long the dialogue."""


class Spoken(NamedTuple):
    """One turn of the dialogues in `rows`."""

    rows: Tensor
    context: Context
    replies: Utterances
    scored: Scored | None
    """None for the partner's turns."""


class DialogueEnv(BatchedEnv):
    """Without a `partner` the agent plays both sides; with one, the partner answers within each step.

    A dialogue ends after `turns` steps, or early under the stop `rule`. Each step that it then misses is
    paid at once at the mixture's floor, so that ending early is never a way out of negative rewards.
    `director` chooses the labels asked of the agent; the first is the prompt's own unless `scripted`.
    """

    span = "utterance"

    def __init__(
        self,
        mixture: Mixture,
        prompts: Prompts | None,
        count: int,
        max_tokens: int,
        group: int = 1,
        labels: Sequence[str] = (),
        turns: int = 4,
        rule: str = "strict",
        partner: Partner | None = None,
        director: Partner | None = None,
        scripted: bool = False,
    ) -> None:
        super().__init__(mixture, prompts, count, max_tokens, group, labels)
        self.turns, self.rule, self.partner, self.director = turns, rule, partner, director
        self._endings, self._scripted = Endings(self.vocabulary), scripted

    @cached_property
    def single_action_space(self) -> spaces.Box:  # type: ignore[override]
        return self._ids(self.max_tokens)

    def _observed_spaces(self) -> dict[str, spaces.Space[Any]]:
        return super()._observed_spaces() | {"turns_left": spaces.Box(0, self.turns, (1,), np.int64)}

    def _begin(self, options: dict[str, Any]) -> None:
        """options["turns"] shortens this batch's dialogues."""
        self._limit = min(options.get("turns", self.turns), self.turns)
        self._time, self._opening = 0, self.context
        self.spoken: list[Spoken] = []
        self.stops = torch.full_like(self.rows, Stop.GOING)
        self._rewards = torch.zeros(self.num_envs, self._limit, device=self.device)
        if self._scripted or (self.context.label == ABSENT).any():
            self._direct()
        self._view = self._seen(self.context)

    def _direct(self) -> None:
        if self.director is not None and len(self.rows):
            self.context = self.director.direct(self.context, self.vocabulary, self.np_random)

    def _observe(self) -> Observation:
        return self._view | {"turns_left": ((self.stops == Stop.GOING) * (self._limit - self._time))[:, None]}

    def step(self, actions: Any) -> Transition:
        """`actions` is [num_envs, tokens]; each row is read up to its first END. Or, as `Utterances`, it
        holds just the rows still going."""
        rows, rewards, info = self.rows, torch.zeros(self.num_envs, device=self.device), {}
        if len(rows):
            replies = actions if isinstance(actions, Utterances) else _until_end(self._actions(actions)[rows])
            scored = self.mixture(self.context, replies)
            self._time += 1
            self._say(replies, scored)
            if self.partner is not None and len(self.rows) and self._time < self._limit:
                self.context = self.partner.direct(self.context, self.vocabulary, self.np_random)
                self._say(self.partner.speak(self.context, self.vocabulary, self.np_random), None)
            missed = (self.stops[rows] != Stop.GOING) * (self._limit - self._time)
            rewards[rows] = scored.total + missed * scored.total.clamp(max=self.mixture.floor)
            self._rewards[:, self._time - 1] = rewards
            if self._time == self._limit:
                self.stops[self.rows] = Stop.CAP
                self.rows = self.rows[:0]
            self._direct()
            self._look(self.rows, self.context)
            blank = torch.full_like(rewards, torch.nan)
            info = {"terms": {name: blank.index_copy(0, rows, term) for name, term in scored.terms.items()}}
        terminated = self.stops != Stop.GOING
        return (
            self._observe(),
            rewards,
            terminated,
            torch.zeros_like(terminated),
            info | {"stop": self.stops.clone()},
        )

    def _say(self, replies: Utterances, scored: Scored | None) -> None:
        self.spoken.append(Spoken(self.rows, self.context, replies, scored))
        stops = self.stops[self.rows] = self._endings(self.context, replies, self.rule)
        after = self.context.then(replies)
        ended = (stops != Stop.GOING) | (self._time == self._limit)
        self._look(self.rows[ended], after[ended])
        going = stops == Stop.GOING
        self.rows, self.context = self.rows[going], after[going].recent(REMEMBERED_TURNS)

    def _look(self, rows: Tensor, context: Context) -> None:
        if len(rows):
            self._view = {
                key: self._view[key].index_copy(0, rows, new) for key, new in self._seen(context).items()
            }

    def rollout(self) -> Rollout:
        own = [(turn, turn.scored) for turn in self.spoken if turn.scored is not None]
        # A single turn is handed on as it is, so that a model which scored it knows it again.
        _, context, replies, _ = own[0][0]
        if len(own) > 1:
            replies = Utterances.cat([turn.replies for turn, _ in own])
            context = Context.cat([turn.context for turn, _ in own]).shared()
        steps = torch.cat([turn.rows * self._limit + time for time, (turn, _) in enumerate(own)])
        mask = torch.zeros_like(self._rewards, dtype=torch.bool)
        mask.view(-1)[steps] = True
        terms = {name: torch.cat([scored.terms[name] for _, scored in own]) for name in own[0][1].terms}
        return Rollout(
            context, replies, terms, steps[:, None].expand_as(replies.tokens), self._rewards, mask, self.stops
        )

    def render(self) -> tuple[str, ...]:
        dialogues = self._opening.texts(self.vocabulary)
        for turn in self.spoken:
            for row, text in zip(turn.rows.tolist(), self.vocabulary.texts(turn.replies), strict=True):
                dialogues[row].append(text)
        endings = [f"\n[{Stop(stop).name.lower()}]" if stop else "" for stop in self.stops.tolist()]
        return tuple(transcript(turns) + ending for turns, ending in zip(dialogues, endings, strict=True))


def _until_end(tokens: Tensor) -> Utterances:
    before = ((tokens == END).cumsum(1) == 0).sum(1)
    return Utterances(tokens, (before + 1).clamp(max=tokens.shape[1])).trimmed()
