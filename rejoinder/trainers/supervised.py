"""Supervised training of any network, keeping the weights that do best on held-out examples."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from rejoinder.corpora.examples import Batch, Examples
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.pretrain import Schedule
from rejoinder.trainers.batches import BatchSampler, means
from rejoinder.trainers.best import Best
from rejoinder.trainers.learner import Learner, warm_then_decay
from rejoinder.trainers.loop import Review, Trainer
from rejoinder.trainers.objectives import Sums

FEWEST_STEPS = 200
"""A small corpus gets more epochs than it asked for; the best checkpoint guards against too many."""


class SupervisedTrainer(Trainer):
    def __init__(
        self,
        network: nn.Module,
        objective: Callable[[Any, Batch], Sums],
        feed: BatchSampler,
        held_out: tuple[Examples, np.ndarray],
        schedule: Schedule,
        show: Callable[[], dict[str, str]] = dict,
    ) -> None:
        """`show` returns text to log at each review."""
        self.network, self.objective, self.feed, self.held_out = network, objective, feed, held_out
        self.seed, self.show = feed.seed, show
        by_epochs = max(FEWEST_STEPS, round(schedule.epochs * feed.batches))
        self.steps = schedule.steps or min(by_epochs, schedule.max_steps)
        self.learner = Learner(
            network, schedule.learning_rate, schedule.optimiser, schedule.weight_decay, schedule.precision
        )
        self.device, self.best = self.learner.device, Best(network)

    def parts(self) -> dict[str, Any]:
        return {"learner": self.learner, "best": self.best}

    def update(self, step: int) -> dict[str, float]:
        if not self.network.training:
            self.network.train()
        batch, weight = self.feed.batch(step)
        losses = self.learner.step(
            lambda: means(self.objective(self.network, batch), weight), warm_then_decay(step, self.steps)
        )
        figures = {f"loss/{name}": value for name, value in losses.items()}
        self.shown = tuple(figures)[:1]
        return figures | {"tokens": float(batch.replies.lengths.sum()) * ranks.count()}

    @torch.no_grad()
    def review(self, step: int) -> Review:
        self.network.eval()
        examples, turns = self.held_out
        batches = examples.in_batches(turns, 4096)
        sums, name = torch.zeros(2, device=self.device), ""
        with mixed_precision(self.device, self.learner.precision):
            for part in batches[ranks.share(len(batches))]:
                name, pair = next(
                    iter(self.objective(self.network, examples.batch(part, self.feed.slots)).items())
                )
                sums += torch.stack(pair)
        total, count = ranks.total(sums).tolist()
        loss = total / max(count, 1)
        if step:
            self.best.offer(-loss, step)
        scalars = {"validation/loss": loss}
        if name == "supervised" and step:
            scalars["validation/perplexity"] = math.exp(min(loss, 50))
        return Review(scalars, self.show() if step else {})

    def finish(self) -> None:
        self.best.restore()
        self.network.eval()
