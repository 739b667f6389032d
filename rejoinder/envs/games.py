"""Conversations that play a task: who speaks when, how each game ends, and what comes of it."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import Context
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.envs.checked_task import MOST_TURNS, CheckedTask
from rejoinder.envs.conversation import Conversation, Spoken
from rejoinder.envs.task import Turn
from rejoinder.metrics.endings import Stop

ROLE, TASK = "role/", "task/"
"""Before the name of a role's reward, and of a task's figure."""

Game = dict[str, Any]
"""A finished game, as a line of a dialogue file."""
Players = Mapping[str, Partner]
"""By role."""


class Games(Conversation):
    remembered = MOST_TURNS

    def __init__(
        self,
        task: CheckedTask,
        scenarios: Sequence[Any],
        vocabulary: Vocabulary,
        device: torch.device,
        earlier: Sequence[Sequence[Turn]] = (),
    ) -> None:
        """A game of each scenario, from its start or from its `earlier` turns."""
        # Copies, so that a task which keeps notes in a scenario cannot pass them from game to game.
        self.task, self.scenarios, self.device = task, json.loads(json.dumps(list(scenarios))), device
        self.turns = [list(turns) for turns in earlier] or [[] for _ in scenarios]
        self.told = [{role: task.brief(scenario, role) for role in task.roles} for scenario in self.scenarios]
        self._openers = [
            task.roles.index(turns[0].speaker if turns else task.opener(scenario))
            for scenario, turns in zip(self.scenarios, self.turns, strict=True)
        ]
        games, seats = range(len(scenarios)), range(len(task.roles))
        briefs = vocabulary.encode(
            (self.told[game][self.speaker(game, seat)] for game in games for seat in seats), device
        )
        super().__init__(
            Context.of([self._said(game) for game in games], vocabulary, device),
            vocabulary,
            task.stop,
            briefs,
        )
        if earlier:
            self.end(self.rows.new_tensor([self._stop(game) for game in games]))

    def _said(self, game: int) -> list[str]:
        return [turn.text for turn in self.turns[game]]

    def speaker(self, game: int, later: int = 0) -> str:
        """The role that speaks next, or so many turns `later`."""
        return self.task.roles[(self._openers[game] + len(self.turns[game]) + later) % len(self.task.roles)]

    def due(self, roles: Container[str]) -> Tensor:
        """The places among `rows` at which one of `roles` is to speak."""
        return self.rows.new_tensor(
            [at for at, game in enumerate(self.rows.tolist()) if self.speaker(game) in roles]
        )

    def _stop(self, game: int, by_rule: int = Stop.GOING) -> int:
        if self.task.finished(self.scenarios[game], self.turns[game]):
            return Stop.FINISHED
        return by_rule or (Stop.CAP if len(self.turns[game]) >= self.task.max_turns else Stop.GOING)

    def _stops(self, turn: Spoken) -> Tensor:
        for game, text in zip(turn.rows.tolist(), self.vocabulary.texts(turn.replies), strict=True):
            self.turns[game].append(Turn(self.speaker(game), text))
        return turn.rows.new_tensor(list(map(self._stop, turn.rows.tolist(), super()._stops(turn).tolist())))

    def run(self, players: Players, random: np.random.Generator) -> None:
        """Until every game is over, or waits for a role that is not among `players`."""
        while len(self.due(players)):
            for role, player in players.items():
                if len(among := self.due([role])):
                    self.take_turn(player, random, among)

    def view(self, games: Sequence[int], role: str) -> Context:
        """All that `role` knows of these games, whether or not it is to speak."""
        roles, context = (
            self.task.roles,
            Context.of([self._said(game) for game in games], self.vocabulary, self.device),
        )
        waits = [roles.index(role) - roles.index(self.speaker(game)) for game in games]
        briefs = self.vocabulary.encode((self.told[game][role] for game in games), self.device)
        return context.seated(context.turn.new_tensor(waits), len(roles)).briefed(briefs)

    def settle(self, players: Players, random: np.random.Generator) -> list[Game]:
        """Once all are over: each role picks, knowing nothing of the others' picks, and the task decides."""
        chosen: list[dict[str, str]] = [{} for _ in self.scenarios]
        for role in self.task.roles:
            offered = {
                game: each
                for game, scenario in enumerate(self.scenarios)
                if (each := self.task.choices(scenario, role))
            }
            if offered:
                picks = players[role].choose(
                    self.view([*offered], role), self.vocabulary, [*offered.values()], random
                )
                for game, pick in zip(offered, picks, strict=True):
                    chosen[game][role] = pick
        return list(self._records(chosen))

    def _records(self, chosen: list[dict[str, str]]) -> Iterator[Game]:
        for scenario, briefs, turns, picks, stop in zip(
            self.scenarios, self.told, self.turns, chosen, self.stops.tolist(), strict=True
        ):
            outcome = self.task.outcome(scenario, turns, picks)
            yield {
                "scenario": scenario,
                "briefs": briefs,
                "turns": [{"speaker": speaker, "text": text} for speaker, text in turns],
                "chosen": picks,
                "rewards": outcome.rewards,
                "figures": outcome.figures,
                "stop": Stop(stop).name.lower(),
            }

    def played(self, players: Players, random: np.random.Generator) -> list[Game]:
        self.run(players, random)
        return self.settle(players, random)


def game_columns(games: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each role's reward, each of the task's figures and the length, game by game, under their keys. A
    figure is None for a game that lacks it."""
    names = dict.fromkeys(name for game in games for name in game["figures"])
    return (
        {f"{ROLE}{role}": [game["rewards"][role] for game in games] for role in games[0]["rewards"]}
        | {f"{TASK}turns": [len(game["turns"]) for game in games]}
        | {f"{TASK}{name}": [game["figures"].get(name) for game in games] for name in names}
    )


def outcome_text(game: Mapping[str, Any]) -> str:
    rewards = ", ".join(f"{role} gets {reward:g}" for role, reward in game["rewards"].items())
    figures = ", ".join(f"{name} {value:g}" for name, value in game["figures"].items())
    return "; ".join(filter(None, [game["stop"], rewards, figures]))


def game_text(game: Mapping[str, Any]) -> str:
    """The whole game, with all that was private."""
    return "\n".join(
        [
            *(f"({role} is told: {brief})" for role, brief in game["briefs"].items() if brief),
            *(f"{turn['speaker']}: {turn['text']}" for turn in game["turns"]),
            *(f"({role} picks: {pick})" for role, pick in game["chosen"].items()),
            f"[{outcome_text(game)}]",
        ]
    )
