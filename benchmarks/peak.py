"""How much of what the machine can multiply pretraining uses."""

from functools import cache, partial
from statistics import fmean

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers import precisions
from benchmarks.supervised import trainer
from benchmarks.timing import Side
from benchmarks.workload import Workload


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
