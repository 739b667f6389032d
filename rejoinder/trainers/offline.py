"""Learning from logged replies, without sampling: DPO (Rafailov et al. 2023), and reward-weighted likelihood
(Peters and Schaal 2007)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.runtime import ranks
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.learn import LearnSettings
from rejoinder.trainers.learner import Learner, split_rows, warm_then_decay
from rejoinder.trainers.loop import Review, Trainer
from rejoinder.trainers.validation import Validator

MOST_WEIGHT = 3.0
"""In nats, so that one outlier cannot be the whole data set."""


class LoggedBatch(NamedTuple):
    context: Context
    replies: Utterances
    """One a row, or for DPO each row's chosen reply and then its rejected one."""
    weights: Tensor


def dpo_loss(own: Tensor, reference: Tensor, beta: float) -> Tensor:
    """[pairs], from the log-probabilities [pairs, 2] of the chosen and the rejected replies."""
    chosen, rejected = (own - reference).unbind(1)
    return -F.logsigmoid(beta * (chosen - rejected))


def reward_weights(scores: np.ndarray, temperature: float) -> np.ndarray:
    """With a mean of 1. The scores' scale does not matter."""
    weights = np.exp(np.minimum((scores - scores.mean()) / (scores.std() or 1) / temperature, MOST_WEIGHT))
    return weights / weights.mean()


class OfflineTrainer(Trainer, Validator):
    def __init__(
        self,
        policy: Policy,
        batch: Callable[[np.ndarray], LoggedBatch],
        rows: np.ndarray,
        held_out: np.ndarray,
        settings: LearnSettings,
    ) -> None:
        """`batch` gives any of the `rows` to train on, or of those `held_out` to choose the weights on."""
        Validator.__init__(self, policy, settings.precision)
        self.policy, self.batch, self.rows, self.held_out, self.settings = (
            policy.eval(),
            batch,
            rows,
            held_out,
            settings,
        )
        self.steps, self.seed, self.device = settings.steps, settings.seed, policy.device
        self.shown, self.reference = (f"loss/{settings.objective}",), policy.frozen()
        self.learner = Learner(policy, settings.learning_rate, precision=settings.precision)

    def parts(self) -> dict[str, Any]:
        return {"learner": self.learner, "validator": self}

    def losses(self, rows: np.ndarray) -> Tensor:
        """[rows]"""
        context, replies, weights = self.batch(rows)
        if self.settings.objective == "weighted":
            return -weights * self.policy.log_probs(context, replies).sum(1)
        with torch.no_grad():
            reference = self.reference.log_probs(context.repeat(2), replies).sum(1)
        own = self.policy.log_probs(context.repeat(2), replies).sum(1)
        return dpo_loss(own.view(-1, 2), reference.view(-1, 2), self.settings.beta)

    def update(self, step: int) -> dict[str, float]:
        size = min(self.settings.batch, len(self.rows))
        epoch, start = divmod(step, len(self.rows) // size)
        rows = random_for(self.seed, "order", epoch).permutation(self.rows)[start * size :][:size][
            ranks.share(size)
        ]

        def mean(part: slice) -> dict[str, Tensor]:
            return {self.settings.objective: self.losses(rows[part]).sum() / size}

        parts = [partial(mean, part) for part in split_rows(len(rows), self.settings.micro_batches)]
        return {
            f"loss/{name}": loss
            for name, loss in self.learner.step(parts, warm_then_decay(step, self.steps)).items()
        }

    def measure(self, step: int) -> tuple[Review, float]:
        parts = np.array_split(self.held_out, -(-len(self.held_out) // self.settings.batch))
        losses = torch.cat([self.losses(part) for part in parts])
        scalars = {"validation/loss": losses.mean().item()}
        if self.settings.objective == "dpo" and step:
            scalars["validation/accuracy"] = (losses < np.log(2)).float().mean().item()
        return Review(scalars), -scalars["validation/loss"]

    def review(self, step: int) -> Review:
        return Validator.review(self, step)

    def finish(self) -> None:
        self.restore()
