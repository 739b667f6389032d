"""The two-agent MDP: an episode is a dialogue, and an action is one utterance."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.envs.base import BatchedEnv, Observation, Transition
from rejoinder.envs.conversation import Conversation, Spoken, transcript
from rejoinder.envs.prompts import Prompts
from rejoinder.envs.rollout import Rollout
from rejoinder.metrics.endings import Stop
from rejoinder.rewards.mixture import Mixture, Scored


class DialogueEnv(BatchedEnv):
    """Without `partners` the agent plays both sides. Otherwise one, drawn at each reset, answers it.

    A dialogue ends after `turns` steps, or early under the stop `rule`. Each step that it then misses is
    paid at once at the mixture's floor, so that ending early is never a way out of negative rewards.
    `label_chooser` chooses the labels asked of the agent; the first is the prompt's own unless `scripted`.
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
        partners: Sequence[Partner] = (),
        label_chooser: Partner | None = None,
        scripted: bool = False,
    ) -> None:
        super().__init__(mixture, prompts, count, max_tokens, group, labels)
        self.turns, self.rule, self.partners, self.label_chooser = turns, rule, partners, label_chooser
        self._scripted = scripted

    @cached_property
    def single_action_space(self) -> spaces.Box:  # type: ignore[override]
        return self._ids(self.max_tokens)

    def _observed_spaces(self) -> dict[str, spaces.Space[Any]]:
        return super()._observed_spaces() | {"turns_left": spaces.Box(0, self.turns, (1,), np.int64)}

    @property
    def rows(self) -> Tensor:
        return self.conversation.rows

    @property
    def context(self) -> Context:
        return self.conversation.context

    def _start(self, options: dict[str, Any]) -> None:
        """options["turns"] shortens this batch's dialogues."""
        context, self.partner = self._prompted(options), self._draw(self.partners)
        self._limit = min(options.get("turns", self.turns), self.turns)
        self.conversation = Conversation(context, self.vocabulary, self.rule)
        self._own: list[tuple[Spoken, Scored]] = []
        self._rewards = torch.zeros(self.num_envs, self._limit, device=self.device)
        if self._scripted or (context.label == ABSENT).any():
            self._choose_labels()
        self._view = self._seen(self.context)

    def _choose_labels(self) -> None:
        if self.label_chooser is not None and len(self.rows):
            self.conversation.asked_by(self.label_chooser, self.np_random)

    def _observe(self) -> Observation:
        going = self.conversation.stops == Stop.GOING
        return self._view | {"turns_left": (going * (self._limit - len(self._own)))[:, None]}

    def step(self, actions: Any) -> Transition:
        """`actions` is [num_envs, tokens]; each row is read up to its first END. Or, as `Utterances`, it
        holds just the rows still going."""
        replies = actions if isinstance(actions, Utterances) else until_end(self._actions(actions)[self.rows])
        talk, rows = self.conversation, self.rows
        rewards, info = torch.zeros(self.num_envs, device=self.device), {}
        if len(rows):
            scored, before = self.mixture(self.context, replies), len(talk.spoken)
            self._own.append((talk.say(replies), scored))
            left = self._limit - len(self._own)
            if self.partner is not None and len(self.rows) and left:
                talk.take_turn(self.partner, self.np_random)
            missed = (talk.stops[rows] != Stop.GOING) * left
            rewards[rows] = scored.total + missed * scored.total.clamp(max=self.mixture.floor)
            self._rewards[:, len(self._own) - 1] = rewards
            if not left:
                talk.end_all()
            self._choose_labels()
            for turn in talk.spoken[before:]:
                ended = talk.stops[turn.rows] != Stop.GOING
                self._update_view(turn.rows[ended], turn.context[ended].then(turn.replies[ended]))
            self._update_view(self.rows, self.context)
            blank = torch.full_like(rewards, torch.nan)
            info = {"terms": {name: blank.index_copy(0, rows, term) for name, term in scored.terms.items()}}
        terminated = talk.stops != Stop.GOING
        truncated = torch.zeros_like(terminated)
        return self._observe(), rewards, terminated, truncated, info | {"stop": talk.stops.clone()}

    def _update_view(self, rows: Tensor, context: Context) -> None:
        if len(rows):
            self._view = {
                key: self._view[key].index_copy(0, rows, new) for key, new in self._seen(context).items()
            }

    def rollout(self) -> Rollout:
        own, stops = self._own, self.conversation.stops
        # A single turn is handed on as it is, so that the KL penalty can share the rewards' pass over it.
        _, context, replies = own[0][0]
        if len(own) > 1:
            replies = Utterances.cat([turn.replies for turn, _ in own])
            context = Context.cat([turn.context for turn, _ in own]).shared()
        steps = torch.cat([turn.rows * self._limit + time for time, (turn, _) in enumerate(own)])
        mask = torch.zeros_like(self._rewards, dtype=torch.bool)
        mask.view(-1)[steps] = True
        terms = {name: torch.cat([scored.terms[name] for _, scored in own]) for name in own[0][1].terms}
        return Rollout(
            context, replies, terms, steps[:, None].expand_as(replies.tokens), self._rewards, mask, stops
        )

    def render(self) -> tuple[str, ...]:
        dialogues, stops = self.conversation.texts(), self.conversation.stops.tolist()
        endings = [f"\n[{Stop(stop).name.lower()}]" if stop else "" for stop in stops]
        return tuple(transcript(turns) + ending for turns, ending in zip(dialogues, endings, strict=True))


def until_end(tokens: Tensor) -> Utterances:
    before = ((tokens == END).cumsum(1) == 0).sum(1)
    return Utterances(tokens, (before + 1).clamp(max=tokens.shape[1])).trimmed()
