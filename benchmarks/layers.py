"""Our SRU layers against the `sru` package, and against their matrix products alone."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import installed, precisions
from benchmarks.report import EQUAL
from benchmarks.timing import Side
from benchmarks.workload import Skipped, Workload
from rejoinder.agents.packing import Packing
from rejoinder.agents.recurrent.cells import stack
from rejoinder.runtime.devices import mixed_precision

LAYERS, STEPS = 2, 40
ROWS = {256: 128, 1024: 64}
"""By width."""


def sru_layers(load: Workload) -> None:
    try:
        package = installed("sru").SRU
    except Skipped as reason:
        package = None
        load.report.note(f"sru skipped: {reason}")
    for width, rows in ROWS.items():
        for training in (False, True):
            _compare(load, package, width, load.scaled(rows), training)


def _compare(
    load: Workload, package: Callable[..., nn.Module] | None, width: int, rows: int, training: bool
) -> None:
    device, tokens, kinds = load.device, STEPS * rows, precisions(load)
    inputs = torch.randn(tokens, width, device=device, requires_grad=training)
    grad = torch.randn_like(inputs)
    ours = stack("sru", width, LAYERS, 0.0).to(device).train(training)
    packing = Packing(torch.full((rows,), STEPS, device=device))

    def run(network: nn.Module, forward: Callable[[], Tensor], precision: str, step: int) -> float:
        with torch.set_grad_enabled(training), mixed_precision(device, precision):
            outputs = forward()
        if training:
            network.zero_grad()
            inputs.grad = None
            outputs.backward(grad.to(outputs.dtype).view_as(outputs))
        return tokens

    sides: dict[str, Side] = {
        f"ours, {kind}": partial(run, ours, lambda: ours(inputs, packing), kind) for kind in kinds
    }
    if package:
        peer = package(width, width, LAYERS, v1=True, use_tanh=True, rescale=False, layer_norm=True)
        peer.to(device).train(training)
        sides["sru"] = {
            kind: partial(run, peer, lambda: peer(inputs.view(STEPS, rows, width))[0], kind) for kind in kinds
        }
    widest = width == max(ROWS)
    for kind in kinds if widest else ():
        sides[f"products, {kind}"] = _products(inputs.detach().to(getattr(torch, kind)), training)
    timings, case = load.clock.race(sides), f"SRU {'training' if training else 'inference'}, width {width}"
    load.report.timings(f"{case}: {LAYERS} layers, {STEPS} steps of {rows} rows", "tokens", timings)
    for kind in kinds:
        own, default = timings[f"ours, {kind}"], kind == kinds[-1]
        if package:
            target = 2 if default else None
            load.report.ratio(EQUAL, f"{case}, ours in {kind}, over sru", own, timings["sru"], target)
        if widest:
            target = 1 / 1.15 if default and training else None
            name = f"{case}, over its products alone, in {kind}"
            load.report.ratio(EQUAL, name, own, timings[f"products, {kind}"], target)


def _products(inputs: Tensor, training: bool) -> Callable[[int], float]:
    """The operands are rounded beforehand, so that this is a floor."""
    matrices = [inputs.new_empty(3 * inputs.shape[1], inputs.shape[1]).normal_() for _ in range(LAYERS)]

    def run(step: int) -> float:
        for matrix in matrices:
            product = F.linear(inputs, matrix)
            if training:
                torch.mm(product, matrix)
                torch.mm(product.T, inputs)
        return len(inputs)

    return run
