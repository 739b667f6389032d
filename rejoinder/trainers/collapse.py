"""Protection against collapse: a policy that buys reward by losing its language or its variety."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from rejoinder.agents.decoding import generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Batch
from rejoinder.corpora.tokeniser import detokenise
from rejoinder.metrics.diversity import (
    FEWEST_REPLIES,
    commonest_share,
    distinct,
    variety_by_label,
    variety_rows,
)
from rejoinder.metrics.likelihood import perplexity
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import table
from rejoinder.settings.decoding import GREEDY
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.loop import Review
from rejoinder.trainers.validation import Validator

REFERENCES, PROMPTS = 1200, 400
"""Perplexity is taken on so many real replies, and the policy answers so many of their contexts."""
MOST_SAMENESS = 0.25
"""The share of the commonest reply, or of a label's commonest three words, may rise by this much."""
PLOTTED_LABELS = 50


@dataclass(frozen=True)
class Health:
    perplexity: float
    distinct_2: float
    commonest_share: float
    commonest: str
    reward: float
    labels: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `variety` of each label's sampled replies."""
    games: dict[str, float] = field(default_factory=dict)
    """The means of a task's rewards and figures."""


class CollapseGuard(Validator):
    """Keeps the best healthy weights: those with the highest validation reward or, where the rewards
    themselves learn and so cannot be compared over time, the latest."""

    def __init__(self, policy: Policy, mixture: Mixture, held_out: Batch, settings: TrainSettings) -> None:
        super().__init__(policy, settings.precision)
        self.policy, self.mixture, self.held_out, self.settings = policy, mixture, held_out, settings
        self.first: Health | None = None
        self.faults: list[str] = []
        """What is wrong with the latest weights."""
        self.strikes = 0

    def health(self) -> Health:
        stride = -(-len(self.held_out.replies) // min(PROMPTS, self.policy.batch_rows))
        (context, real), spell = self.held_out.rows(slice(None, None, stride)), self.policy.vocabulary.spell
        greedy = spell(generate(self.policy, context, GREEDY))
        sampled = generate(self.policy, context, self.settings.decoding, random_for("watch"))
        (commonest, share), asked = commonest_share(greedy), context.label.tolist()
        return Health(
            perplexity(self.policy, self.held_out).value or math.inf,
            distinct(greedy, 2),
            share,
            detokenise(commonest),
            self.mixture(context, sampled).total.mean().item(),
            variety_by_label(self.policy.labels, asked, [spell(sampled)], asked, spell(real)),
        )

    def shown_games(self) -> list[dict[str, Any]]:
        """A few games by the present weights, if they play a task."""
        return []

    def measure(self, step: int) -> tuple[Review, float | None]:
        health = ranks.first_only(self.health)
        self.first = self.first or health
        self.faults = diagnose(
            self.first, health, self.settings.max_perplexity_rise, self.settings.max_variety_fall
        )
        self.strikes = self.strikes + 1 if self.faults else 0
        review = Review(stop=self.settings.on_collapse == "stop" and self.strikes >= 2)
        review.scalars = {
            f"validation/{key}": value for key, value in vars(health).items() if isinstance(value, float)
        }
        review.scalars |= {f"validation_{key}": value for key, value in health.games.items()}
        for label, row in sorted(health.labels.items(), key=lambda item: -item[1]["replies"])[
            :PLOTTED_LABELS
        ]:
            for family, key in (("phrase_share", "phrase_share"), ("label_distinct_2", "distinct_2")):
                review.scalars |= {
                    f"{family}/{label}": row[key],
                    f"{family}/{label}, real": row[f"real_{key}"],
                }
        if health.labels:
            review.texts["validation/variety"] = table(variety_rows(health.labels), left=3)
        return review, None if self.faults else step if self.mixture.learns else health.reward

    def state_dict(self) -> dict[str, Any]:
        own = {"first": self.first and asdict(self.first), "faults": self.faults, "strikes": self.strikes}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.first, self.faults, self.strikes = Health(**state["first"]), state["faults"], state["strikes"]


def diagnose(
    first: Health, now: Health, max_perplexity_rise: float, max_variety_fall: float = 0.5
) -> list[str]:
    faults = []
    if not now.perplexity <= first.perplexity * (1 + max_perplexity_rise):
        faults.append(f"validation perplexity rose from {first.perplexity:.1f} to {now.perplexity:.4g}")
    if now.distinct_2 < first.distinct_2 * (1 - max_variety_fall):
        faults.append(f"distinct-2 fell from {first.distinct_2:.3f} to {now.distinct_2:.3f}")
    if now.commonest_share > first.commonest_share + MOST_SAMENESS:
        faults.append(f"{now.commonest_share:.0%} of replies are {now.commonest!r}")
    for label, row in now.labels.items():
        usual = max(row["real_phrase_share"], first.labels.get(label, row)["phrase_share"])
        if row["replies"] >= FEWEST_REPLIES and row["phrase_share"] > usual + MOST_SAMENESS:
            faults.append(
                f"{row['phrase_share']:.0%} of the replies asked to be {label} hold {row['phrase']!r} "
                f"(the commonest three words of real ones are in {row['real_phrase_share']:.0%})"
            )
    return faults
