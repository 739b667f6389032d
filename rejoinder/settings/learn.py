"""Settings of learning from logged conversations."""

from dataclasses import dataclass
from typing import Literal

from rejoinder.settings.base import Count, Positive, Precision, Seed, Settings, needing
from rejoinder.settings.train import Rows


@dataclass(frozen=True)
class LearnSettings(Settings):
    objective: Literal["dpo", "weighted"] = "dpo"
    """dpo learns from preference pairs; weighted is the likelihood of scored replies, weighted by score."""
    beta: Positive = 0.1
    """DPO: how strongly the policy is held to the starting model."""
    temperature: Positive = 1.0
    """Weighted: a reply one spread above the mean score counts exp(1 / temperature) times as much."""
    steps: Count = 200
    """Updates."""
    batch: Rows = 32
    """Pairs or replies in one update."""
    learning_rate: Positive = 2e-4
    """Adam's peak rate."""
    seed: Seed = 0
    """Decides the order of the data."""
    micro_batches: Count = 1
    """Work out each update in this many parts. The gradient is the same, and needs less memory."""
    precision: Precision = "auto"
    """Of matrix products. auto takes bfloat16 where the hardware has it."""

    def idle(self, **facts: bool) -> dict[str, str]:
        dpo = self.objective == "dpo"
        return needing("--objective dpo", dpo, "beta") | needing(
            "--objective weighted", not dpo, "temperature"
        )
