"""Supervised updates against the textbook model, and against what the machine can multiply."""

from functools import cache, partial
from statistics import fmean

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline import Histories, descend, padded
from benchmarks.peers import in_each_precision, precisions, textbook
from benchmarks.report import DEFAULTS, EQUAL
from benchmarks.timing import Side, Work
from benchmarks.workload import Workload, weights
from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import Schedule
from rejoinder.trainers.feed import Feed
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
    feed = Feed(load.train, load.train.turns, schedule.batch_tokens, shape.context_turns, 0)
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
        context, replies = ours["ours, defaults"].feed.batch(step)[0]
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
        report.ratio(EQUAL, "Supervised HRED, over the textbook", timings["ours, equal"], peer, 2.5)
    name = f"Supervised HRED, over the textbook {type(model.decoder).__name__}"
    report.ratio(DEFAULTS, name, timings["ours, defaults"], peer, 2 if load.lstm else 20)


def peak(load: Workload) -> None:
    """The products, the optimiser's included, are counted in float32, where torch runs them all."""
    ours, counted = trainer(load, *load.plan()), trainer(load, *load.plan(precision="float32"))

    @cache
    def gigaflops(step: int) -> float:
        with FlopCounterMode(display=False) as counter:
            counted.update(step)
        return counter.get_total_flops() / 1e9

    def pretraining(step: int) -> float:
        ours.update(step)
        return gigaflops(step)

    def product(matrix: Tensor, step: int) -> float:
        torch.mm(matrix, matrix.T)
        return 2 * len(matrix) ** 3 / 1e9

    sides: dict[str, Side] = {"pretraining": pretraining}
    kinds = precisions(load)
    for kind in kinds:
        for size in map(load.scaled, (4096, 8192) if load.device.type == "cuda" else (1024, 2048)):
            matrix = torch.randn(size, size, device=load.device, dtype=getattr(torch, kind))
            sides[f"{kind}, {size} square"] = partial(product, matrix)
    timings = load.clock.race(sides, gigaflops)
    load.report.timings("Matrix products", "GFLOP", timings)
    load.report.note(f"one update multiplies {fmean(map(gigaflops, (0, 1))):.1f} GFLOP")
    for kind in kinds:
        best = max(max(timing.rates) for name, timing in timings.items() if name.startswith(kind))
        load.report.figure(f"Matrix-product peak, {kind}", best, "GFLOP/s")
    load.report.figure(
        f"Pretraining's share of the {kind} peak", 100 * timings["pretraining"].rate / best, "%"
    )
