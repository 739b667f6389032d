"""Protection against collapse: a policy that buys reward by losing its language or its variety."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from rejoinder.agents.decoding import generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.tokeniser import detokenise
from rejoinder.metrics.diversity import commonest_share, distinct
from rejoinder.metrics.likelihood import perplexity
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import GREEDY
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.best import Best

REFERENCES, PROMPTS = 1200, 400
LEAST_VARIETY = 0.5
"""Distinct-2 may fall to this share of where it began."""
MOST_SAMENESS = 0.25
"""The commonest reply's share may rise by this much."""


@dataclass(frozen=True)
class Health:
    perplexity: float
    distinct_2: float
    commonest_share: float
    commonest: str
    reward: float


class Watch:
    """Keeps the best healthy weights: those with the highest validation reward or, where the rewards
    themselves learn and so cannot be compared over time, the latest."""

    def __init__(
        self, policy: Policy, mixture: Mixture, examples: Examples, turns: np.ndarray, settings: TrainSettings
    ) -> None:
        self.policy, self.mixture, self.examples, self.settings = policy, mixture, examples, settings
        self.turns = turns[np.sort(random_for("watch").permutation(len(turns))[:REFERENCES])]
        self.context = examples.context(self.turns[:: -(-len(self.turns) // PROMPTS)])
        self.best = Best(policy)
        self.first: Health | None = None
        self.faults: list[str] = []
        """What is wrong with the latest weights."""
        self.strikes = 0

    @torch.no_grad()
    def measure(self) -> Health:
        with mixed_precision(self.policy.device, self.settings.precision):
            greedy = self.policy.vocabulary.spell(generate(self.policy, self.context, GREEDY))
            sampled = generate(self.policy, self.context, self.settings.decoding, random_for("watch"))
            reward = self.mixture(self.context, sampled).total.mean().item()
            fit = perplexity(self.policy, self.examples, self.turns).value or math.inf
        commonest, share = commonest_share(greedy)
        return Health(fit, distinct(greedy, 2), share, detokenise(commonest), reward)

    def check(self, step: int) -> Health:
        health = ranks.first_only(self.measure)
        self.first = self.first or health
        self.faults = diagnose(self.first, health, self.settings.max_perplexity_rise)
        self.strikes = self.strikes + 1 if self.faults else 0
        if not self.faults:
            # The starting weights are only a last resort: a short run must not come back untrained.
            self.best.offer(-1e30 if step == 0 else step if self.mixture.learns else health.reward, step)
        return health

    def state_dict(self) -> dict[str, Any]:
        first = self.first and asdict(self.first)
        return {
            "best": self.best.state_dict(),
            "first": first,
            "faults": self.faults,
            "strikes": self.strikes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best.load_state_dict(state["best"])
        self.first, self.faults, self.strikes = Health(**state["first"]), state["faults"], state["strikes"]


def diagnose(first: Health, now: Health, max_perplexity_rise: float) -> list[str]:
    faults = []
    if not now.perplexity <= first.perplexity * (1 + max_perplexity_rise):
        faults.append(f"validation perplexity rose from {first.perplexity:.1f} to {now.perplexity:.1f}")
    if now.distinct_2 < first.distinct_2 * LEAST_VARIETY:
        faults.append(f"distinct-2 fell from {first.distinct_2:.3f} to {now.distinct_2:.3f}")
    if now.commonest_share > first.commonest_share + MOST_SAMENESS:
        faults.append(f"{now.commonest_share:.0%} of greedy replies are {now.commonest!r}")
    return faults
