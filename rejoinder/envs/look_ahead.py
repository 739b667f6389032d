"""Look-ahead (Lewis et al. 2017): draw some replies, play each out in the mind, and say the best."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rejoinder.agents.partners import Choices, Partner, PolicyPartner
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.envs.checked_task import CheckedTask
from rejoinder.envs.games import Games
from rejoinder.envs.task import Turn


class LookAhead:
    """Like any partner it gets only its own brief and the talk. So it plays out scenarios that it might be
    in, against `imagined`, its model of the other roles."""

    def __init__(
        self,
        task: CheckedTask,
        role: str,
        own: PolicyPartner,
        imagined: Partner,
        candidates: int,
        playouts: int,
    ) -> None:
        self.task, self.role, self.own, self.labels = task, role, own, own.labels
        self.players = dict.fromkeys(task.roles, imagined) | {role: own}
        self.candidates, self.playouts = candidates, playouts

    def choose_labels(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Context:
        return self.own.choose_labels(context, vocabulary, random)

    def choose(
        self, context: Context, vocabulary: Vocabulary, choices: Choices, random: np.random.Generator
    ) -> list[str]:
        return self.own.choose(context, vocabulary, choices, random)

    def reply(self, context: Context, vocabulary: Vocabulary, random: np.random.Generator) -> Utterances:
        replies = self.own.reply(context.repeat(self.candidates), vocabulary, random)
        texts, tried, scenarios, talks = vocabulary.texts(replies), [], [], []
        for row, (history, brief) in enumerate(
            zip(context.texts(vocabulary), context.briefs(vocabulary), strict=True)
        ):
            possible, own = (
                self.task.possible(self.role, brief),
                range(row * self.candidates, (row + 1) * self.candidates),
            )
            # All of a row's candidates meet the same scenarios, so that luck in those does not decide.
            imagined = [possible[index] for index in random.integers(len(possible), size=self.playouts)]
            distinct = {texts[index]: index for index in own}
            for text, index in distinct.items() if len(distinct) > 1 else ():
                tried.append(index)
                scenarios += imagined
                talks += [self._turns([*history, text])] * self.playouts
        values = np.full(len(texts), -np.inf)
        values[tried] = np.reshape(
            self._rewards(scenarios, talks, context, random), (-1, self.playouts)
        ).mean(1)
        best = values.reshape(-1, self.candidates).argmax(1) + self.candidates * np.arange(len(context))
        return replies[context.turn.new_tensor(best)].trimmed()

    def _turns(self, texts: Sequence[str]) -> list[Turn]:
        """The last is this role's."""
        roles, first = self.task.roles, self.task.roles.index(self.role) - len(texts) + 1
        return [Turn(roles[place % len(roles)], text) for place, text in enumerate(texts, first)]

    def _rewards(
        self, scenarios: list[Any], talks: list[list[Turn]], context: Context, random: np.random.Generator
    ) -> list[float]:
        rewards, size = [], max(1, self.own.policy.batch_rows // 4)
        for part in (slice(first, first + size) for first in range(0, len(talks), size)):
            games = Games(self.task, scenarios[part], self.own.policy.vocabulary, context.device, talks[part])
            rewards += [game["rewards"][self.role] for game in games.played(self.players, random)]
        return rewards
