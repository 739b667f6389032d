"""Supervised updates against the textbook model."""

from functools import cache

import torch
from torch import Tensor

from benchmarks.baseline import Histories, descend, padded
from benchmarks.peers import in_each_precision, textbook
from benchmarks.report import DEFAULTS, EQUAL
from benchmarks.timing import Side, Work
from benchmarks.workload import Workload, weights
from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import Schedule
from rejoinder.trainers.batches import BatchSampler
from rejoinder.trainers.objectives import likelihood
from rejoinder.trainers.supervised import SupervisedTrainer

PLAIN = {
    "cell": "gru",
    "softmax": "full",
    "feedforward": 0,
    "optimiser": "adam",
    "recall": False,
    "layers": 2,
}
"""What makes our model the textbook's."""


def trainer(load: Workload, shape: Architecture, schedule: Schedule) -> SupervisedTrainer:
    feed = BatchSampler(load.train, load.train.turns, schedule.batch_tokens, shape.context_turns, 0)
    return SupervisedTrainer(load.policy(shape), likelihood, feed, load.data.held_out, schedule)


def updates(trainer: SupervisedTrainer) -> Work:
    """Our time includes making the batch; a peer's does not, as it could leave that to a data loader."""
    return lambda step: trainer.update(step)["tokens"]


def supervised(load: Workload) -> None:
    shape, schedule = load.plan()
    ours = {"ours, defaults": trainer(load, shape, schedule)}
    if not load.lstm:
        ours["ours, equal"] = trainer(load, *load.plan(**PLAIN))
    model = textbook(load, shape).train()
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    @cache
    def batch(step: int) -> tuple[Histories, Tensor, int]:
        context, replies = ours["ours, defaults"].batches.batch(step)[0]
        ids = load.ids(replies)
        return model.collate(load.histories(context)), padded(ids, load.device), sum(map(len, ids))

    def update(step: int) -> float:
        histories, replies, tokens = batch(step)
        with model.autocast():
            loss = model.loss(histories, replies)
        descend(model, optimiser, loss)
        return tokens

    sides: dict[str, Side] = {name: updates(each) for name, each in ours.items()}
    timings = load.clock.race(sides | {"textbook": in_each_precision(load, model, update)}, batch)
    report, peer = load.report, timings["textbook"]
    report.timings(f"HRED updates of about {schedule.batch_tokens:,} reply tokens", "tokens", timings)
    counts = "; ".join(f"{name} {weights(each.network)}" for name, each in ours.items())
    report.note(f"weights: {counts}; textbook {weights(model)} ({type(model.decoder).__name__})")
    if not load.lstm:
        report.ratio(EQUAL, "Supervised HRED, over the textbook", timings["ours, equal"], peer, 2)
    name = f"Supervised HRED, over the textbook {type(model.decoder).__name__}"
    report.ratio(DEFAULTS, name, timings["ours, defaults"], peer, 2)
