"""Validation on whole games of a task."""

import math
from collections.abc import Mapping
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Batch
from rejoinder.corpora.tokeniser import detokenise
from rejoinder.envs.game_env import GameEnv
from rejoinder.envs.games import game_columns, game_text
from rejoinder.envs.rollout import Rollout
from rejoinder.metrics.diversity import commonest_share, distinct
from rejoinder.metrics.likelihood import perplexity
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for, seed_for
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.collapse import CollapseGuard, Health
from rejoinder.trainers.collection import collect
from rejoinder.trainers.loop import Review

GAMES = 1024
SHOWN = 4


def validation_games(
    policy: Policy, env: GameEnv, partners: int, settings: TrainSettings, most: int | None = None
) -> list[Rollout]:
    """Against each of the environment's first `partners`, at the task's temperature. The scenarios and the
    randomness are the same at every call."""
    decoding = Decoding(
        temperature=env.task.temperature, shortlist=settings.shortlist, max_tokens=settings.max_tokens
    )
    scenarios, rollouts = env.task.scenarios("validation"), []
    order = cycle(random_for("validation scenarios").permutation(len(scenarios)))
    env = env.resized(max(1, min(most or GAMES, policy.batch_rows, 4 * len(scenarios)) // max(1, partners)))
    for index in range(max(1, partners)):
        options = {"scenarios": [scenarios[place] for place in islice(order, env.count)]}
        env.reset(
            seed=seed_for("validation games", index),
            options=options | ({"partner": index} if partners else {}),
        )
        rollouts.append(collect(policy, env, decoding, random_for("validation turns", index))[0])
    return rollouts


class GameGuard(CollapseGuard):
    """The reward is an episode's whole return, and variety is that of the policy's turns in those games."""

    def __init__(
        self, policy: Policy, env: GameEnv, partners: int, held_out: Batch | None, settings: TrainSettings
    ) -> None:
        """Without `held_out` replies, the starting policy's turns stand in for real ones."""
        self.env, self.partners = env, partners
        self.latest: list[Mapping[str, Any]] = []
        if held_out is None:
            with mixed_precision(policy.device, settings.precision):
                rollout = validation_games(policy, env, partners, settings)[0]
            held_out = Batch(rollout.context, rollout.replies)
        super().__init__(policy, env.mixture, held_out, settings)

    def health(self) -> Health:
        rollouts = validation_games(self.policy, self.env, self.partners, self.settings)
        said = [words for rollout in rollouts for words in self.policy.vocabulary.spell(rollout.replies)]
        self.latest, (commonest, share) = (
            [game for rollout in rollouts for game in rollout.games],
            commonest_share(said),
        )
        return Health(
            perplexity(self.policy, self.held_out).value or math.inf,
            distinct(said, 2),
            share,
            detokenise(commonest),
            fmean(rollout.rewards.sum(1).mean().item() for rollout in rollouts),
            games={
                key: fmean(v for v in column if v is not None)
                for key, column in game_columns(self.latest).items()
            },
        )

    def shown_games(self) -> list[dict[str, Any]]:
        with mixed_precision(self.policy.device, self.precision):
            rollouts = validation_games(self.policy, self.env, min(1, self.partners), self.settings, SHOWN)
        return [dict(game) for game in rollouts[0].games]

    def measure(self, step: int) -> tuple[Review, float | None]:
        review, score = super().measure(step)
        review.texts["samples/games"] = "\n\n".join(map(game_text, self.latest[:SHOWN]))
        return review, score
