"""Supervised training of any network, keeping the weights that do best on held-out examples."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from rejoinder.corpora.examples import Batch, Examples
from rejoinder.runtime import ranks
from rejoinder.settings.pretrain import Schedule
from rejoinder.trainers.batches import CHOICE_WEIGHT, BatchSampler
from rejoinder.trainers.learner import Learner, warm_then_decay
from rejoinder.trainers.loop import Review, Trainer
from rejoinder.trainers.objectives import Objective, supervised_losses
from rejoinder.trainers.validation import Validator

FEWEST_STEPS = 200
"""A small corpus gets more epochs than it asked for; the best checkpoint guards against too many."""


class LossValidator(Validator):
    """Keeps the weights with the lowest main loss."""

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        held_out: tuple[Examples, np.ndarray],
        slots: int,
        precision: str,
        choices: bool = False,
    ) -> None:
        """With `choices`, the loss on the held-out split's private choices counts too."""
        super().__init__(network, precision)
        self.choices = choices
        self.objective, self.held_out, self.slots = objective, held_out, slots

    def measure(self, step: int) -> tuple[Review, float]:
        examples, turns = self.held_out
        name, loss = self._mean(examples.batch, turns)
        scalars = {"validation/loss": loss}
        if name == "supervised" and step:
            # Under a tag of its own: it falls so far that it would flatten a tuned model's curve beside it.
            scalars["pretraining/perplexity"] = math.exp(min(loss, 50))
        if self.choices and examples.chosen:
            choosers = examples.at_most(np.array(sorted(examples.chosen)), len(turns))
            scalars["validation/choice_loss"] = self._mean(examples.choices, choosers)[1]
        return Review(scalars), -loss - CHOICE_WEIGHT * scalars.get("validation/choice_loss", 0)

    def _mean(
        self, batch_of: Callable[[np.ndarray, int], Batch | None], turns: np.ndarray
    ) -> tuple[str, float]:
        """The main loss, and its name."""
        batches = self.held_out[0].in_batches(turns, 4096)
        sums, name = torch.zeros(2, device=self.held_out[0].device), ""
        for part in batches[ranks.share(len(batches))]:
            name, pair = next(iter(self.objective(self.network, batch_of(part, self.slots)).items()))
            sums += torch.stack(pair)
        total, count = ranks.total(sums).tolist()
        return name, total / max(count, 1)


class SupervisedTrainer(Trainer):
    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        batches: BatchSampler,
        held_out: tuple[Examples, np.ndarray],
        schedule: Schedule,
        show: Callable[[], dict[str, str]] = dict,
        micro_batches: int = 1,
    ) -> None:
        """`show` returns text to log at each review."""
        self.network, self.objective, self.batches = network, objective, batches
        self.seed, self.show, self.micro_batches = batches.seed, show, micro_batches
        by_epochs = max(FEWEST_STEPS, round(schedule.epochs * batches.batches))
        self.steps = schedule.steps or min(by_epochs, schedule.max_steps)
        self.learner = Learner(
            network, schedule.learning_rate, schedule.optimiser, schedule.weight_decay, schedule.precision
        )
        self.device = self.learner.device
        self.validator = LossValidator(
            network, objective, held_out, batches.slots, schedule.precision, batches.choices
        )

    def parts(self) -> dict[str, Any]:
        return {"learner": self.learner, "validator": self.validator}

    def update(self, step: int) -> dict[str, float]:
        if not self.network.training:
            self.network.train()
        batch, weight = self.batches.batch(step)
        parts = supervised_losses(self.network, self.objective, batch, weight, self.micro_batches)
        losses = self.learner.step(parts, warm_then_decay(step, self.steps))
        figures = {f"loss/{name}": value for name, value in losses.items()}
        self.shown = tuple(figures)[:1]
        return figures | {"tokens": float(batch.replies.lengths.sum()) * ranks.count()}

    def review(self, step: int) -> Review:
        review = self.validator.review(step)
        review.texts |= self.show() if step else {}
        return review

    def finish(self) -> None:
        self.validator.restore()
        self.network.eval()
