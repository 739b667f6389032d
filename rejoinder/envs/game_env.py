"""A task as an environment: an episode is one role's part in one game, and an action is one utterance."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from math import nan
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.envs.base import BatchedEnv, EnvError, Observation, Transition
from rejoinder.envs.checked_task import CheckedTask
from rejoinder.envs.dialogue import until_end
from rejoinder.envs.games import Game, Games, game_text
from rejoinder.envs.prompts import Drawn
from rejoinder.envs.rollout import Rollout
from rejoinder.rewards.mixture import Mixture
from rejoinder.rewards.outcome import OutcomeReward

OBSERVED_BRIEF = 128


class Scenarios:
    """A task's training scenarios. As prompts, they are what each game's opener sees."""

    def __init__(self, task: CheckedTask, vocabulary: Vocabulary, device: torch.device) -> None:
        self.task, self.vocabulary, self.device = task, vocabulary, device

    def sample(self, count: int, random: np.random.Generator) -> list[Any]:
        scenarios = self.task.scenarios("train")
        return [scenarios[index] for index in random.integers(len(scenarios), size=count)]

    def draw(self, count: int, random: np.random.Generator) -> Drawn:
        games = Games(self.task, self.sample(count, random), self.vocabulary, self.device)
        return Drawn(games.context, Utterances.blank(count, 1, self.device))


class _Own(NamedTuple):
    """One step's turns by the agent."""

    steps: Tensor
    """Their places in the flattened grid of rewards."""
    context: Context
    replies: Utterances
    terms: dict[str, Tensor]


class GameEnv(BatchedEnv):
    """The agent plays `roles`, and one of `partners`, drawn at each reset, plays the others.

    A row is a game, and its step is the next turn of whichever of those roles is to speak. A game that is
    over waits for the others. Then the roles pick, the agent's by `chooser`, and all are paid together.
    """

    span = "utterance"
    prompts: Scenarios

    def __init__(
        self,
        mixture: Mixture,
        prompts: Scenarios,
        count: int,
        max_tokens: int,
        group: int,
        roles: Sequence[str],
        chooser: Partner,
        partners: Sequence[Partner] = (),
        label_chooser: Partner | None = None,
    ) -> None:
        super().__init__(mixture, prompts, count, max_tokens, group, chooser.labels)
        self.task, self.device, self.roles = prompts.task, prompts.device, tuple(roles)
        self.chooser, self.partners, self.label_chooser = chooser, partners, label_chooser
        self.turns = -(-self.task.max_turns // len(self.task.roles))
        self._outcomes = {t.name: t.reward for t in mixture.terms if isinstance(t.reward, OutcomeReward)}

    def resized(self, count: int) -> "GameEnv":
        """The same, with one game of each of `count` scenarios, all played by this rank."""
        env = copy(self)
        env.count, env.num_envs, env.group, env.share = count, count, 1, slice(0, count)
        return env

    @property
    def episodes(self) -> int:
        return self.count * self.group * len(self.roles)

    @cached_property
    def single_action_space(self) -> spaces.Box:  # type: ignore[override]
        return self._ids(self.max_tokens)

    def _observed_spaces(self) -> dict[str, spaces.Space[Any]]:
        return super()._observed_spaces() | {
            "brief": self._ids(OBSERVED_BRIEF),
            "role": spaces.Box(0, len(self.task.roles) - 1, (1,), np.int64),
            "turns_left": spaces.Box(0, self.task.max_turns, (1,), np.int64),
        }

    @property
    def rows(self) -> Tensor:
        return self.games.rows

    @property
    def context(self) -> Context:
        return self.games.context

    def _start(self, options: dict[str, Any]) -> None:
        """options["scenarios"] gives one for each prompt, and options["partner"] the index of the partner."""
        if "context" in options:
            raise EnvError('A game starts from a scenario, not a context: pass options={"scenarios": [...]}.')
        scenarios = options.get("scenarios") or self.prompts.sample(self.count, self.np_random)
        if len(scenarios) != self.count:
            raise EnvError(f"Got {len(scenarios)} scenarios for {self.count} prompts.")
        own = [scenario for scenario in scenarios[self.share] for _ in range(self.group)]
        partner = self.partners[options["partner"]] if "partner" in options else self._draw(self.partners)
        self._others = {role: partner for role in self.task.roles if partner and role not in self.roles}
        self.games = Games(self.task, own, self.vocabulary, self.device)
        self.references = Utterances.blank(self.num_envs, 1, self.device)
        self._rewards = torch.zeros(self.num_envs * len(self.roles), self.turns, device=self.device)
        self._taken, self._last = self.rows.new_zeros(len(self._rewards)), torch.zeros_like(self.rows)
        self._own: list[_Own] = []
        self.records: list[Game] = []
        """The games, once they are settled."""
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self.games.run(self._others, self.np_random)
        if self.label_chooser is not None and len(self.rows):
            self.games.asked_by(self.label_chooser, self.np_random)

    def _episode(self, games: Tensor, roles: Tensor) -> Tensor:
        """Those of one scenario and role are adjacent, so that a baseline compares like with like."""
        return (games // self.group * len(self.roles) + roles) * self.group + games % self.group

    def step(self, actions: Any) -> Transition:
        """As the dialogue environment's. The outcome is paid to the role that spoke last; info["outcomes"]
        [num_envs, roles] has what it pays to each."""
        replies = actions if isinstance(actions, Utterances) else until_end(self._actions(actions)[self.rows])
        rows, rewards = self.rows, torch.zeros(self.num_envs, device=self.device)
        info: dict[str, Any] = {}
        if len(rows):
            self._last[rows] = rows.new_tensor(
                [self.roles.index(self.games.speaker(game)) for game in rows.tolist()]
            )
            scored, episodes = self.mixture(self.context, replies), self._episode(rows, self._last[rows])
            steps = episodes * self.turns + self._taken[episodes]
            self._own.append(_Own(steps, self.context, replies, scored.terms))
            self._rewards.view(-1)[steps] = rewards[rows] = scored.total
            self._taken[episodes] += 1
            self.games.say(replies)
            self._wait_for_turn()
            blank = torch.full_like(rewards, nan)
            info["terms"] = {name: blank.index_copy(0, rows, term) for name, term in scored.terms.items()}
        if not len(self.rows) and not self.records:
            games = torch.arange(self.num_envs, device=self.device)
            paid, last = self._settle(), self._episode(games, self._last)
            rewards += paid[last]
            info["terms"] = info.get("terms", {}) | {name: term[last] for name, term in self._raw.items()}
            roles = torch.arange(len(self.roles), device=self.device)
            info |= {"outcomes": paid[self._episode(games[:, None], roles)], "games": self.records}
        terminated = torch.full((self.num_envs,), not len(self.rows), device=self.device)
        # A trainer reads the contexts themselves.
        observation = {} if isinstance(actions, Utterances) else self._observe()
        return (
            observation,
            rewards,
            terminated,
            torch.zeros_like(terminated),
            info | {"stop": self.games.stops.clone()},
        )

    def _settle(self) -> Tensor:
        """[episodes]: what the outcome pays. It is added to each episode's last step."""
        self.records = self.games.settle(
            dict.fromkeys(self.roles, self.chooser) | self._others, self.np_random
        )
        parts = [
            (game, role)
            for first in range(0, self.num_envs, self.group)
            for role in self.roles
            for game in self.records[first : first + self.group]
        ]
        self._raw = {
            name: self._rewards.new_tensor(
                [reward.of(game["rewards"], game["figures"], role) for game, role in parts]
            )
            for name, reward in self._outcomes.items()
        }
        paid = sum(self.mixture.weighted(self._raw).values(), self._rewards.new_zeros(len(parts)))
        self._rewards.scatter_add_(1, (self._taken - 1).clamp(min=0)[:, None], paid[:, None])
        return paid

    def _observe(self) -> Observation:
        going = self.rows.tolist()
        roles = [
            self.games.speaker(game) if game in going else self.roles[last]
            for game, last in enumerate(self._last.tolist())
        ]
        return self.observed_by(roles)

    def observed_by(self, roles: Sequence[str]) -> Observation:
        """What one role of each game knows."""
        members = {
            role: [game for game, own in enumerate(roles) if own == role] for role in dict.fromkeys(roles)
        }
        order = self.rows.new_tensor([game for games in members.values() for game in games]).argsort()
        context = Context.cat([self.games.view(games, role) for role, games in members.items()])[order]
        context = context.asking(context.label.index_copy(0, self.rows, self.context.label))
        left = (self.task.max_turns - context.turn) * (self.games.stops == 0)
        return self._seen(context) | {
            "brief": self._said(context, context.brief_index, OBSERVED_BRIEF),
            "role": left.new_tensor([[self.task.roles.index(role)] for role in roles]),
            "turns_left": left[:, None],
        }

    def rollout(self) -> Rollout:
        if not self._own:
            raise self.task.fault(
                f"ended all of {self.num_envs} games before {' or '.join(self.roles)} had a turn"
            )
        replies, steps = (
            Utterances.cat([own.replies for own in self._own]),
            torch.cat([own.steps for own in self._own]),
        )
        terms = {name: torch.cat([own.terms[name] for own in self._own]) for name in self._own[0].terms}
        episodes = steps // self.turns
        is_last = steps % self.turns == self._taken[episodes] - 1
        terms |= {name: values[episodes].masked_fill(~is_last, nan) for name, values in self._raw.items()}
        return Rollout(
            Context.cat([own.context for own in self._own]).shared(),
            replies,
            terms,
            steps[:, None].expand_as(replies.tokens),
            self._rewards,
            torch.arange(self.turns, device=self.device) < self._taken[:, None],
            self.games.stops.view(-1, 1, self.group).expand(-1, len(self.roles), -1).flatten(),
            self.records,
        )

    def render(self) -> tuple[str, ...]:
        """Nothing private is shown until the games are settled."""
        talks = ("\n".join(f"{speaker}: {text}" for speaker, text in turns) for turns in self.games.turns)
        return tuple(map(game_text, self.records) if self.records else talks)
