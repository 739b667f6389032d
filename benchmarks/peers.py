"""Finds the peers, and sets the textbook model up as the equal of one of ours."""

import os
import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from benchmarks.baseline import PRECISIONS, Textbook
from benchmarks.timing import Work
from benchmarks.workload import QUIET, Skipped, Workload
from rejoinder.runtime.devices import has_bfloat16
from rejoinder.settings.model import Architecture


def installed(name: str) -> ModuleType:
    package = name.partition(".")[0]
    if find_spec(package) is None:
        raise Skipped(f"the peer {package} is not installed; `make bench` installs it")
    # Importing sru runs ninja, which lies beside this Python even if its environment is not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    warnings.filterwarnings("ignore", module=package)
    return import_module(name)


def precisions(load: Workload, offered: tuple[str, ...] = PRECISIONS[:2]) -> tuple[str, ...]:
    """Emulated bfloat16 never wins, and trying it takes minutes."""
    return offered if has_bfloat16(load.device.type) and load.precision == "auto" else offered[:1]


def textbook(load: Workload, shape: Architecture, prior: Tensor | None = None) -> Textbook:
    """`prior` is as for `Workload.policy`."""
    torch.manual_seed(0)
    sizes = len(load.data.vocabulary), shape.width, shape.layers, shape.embedding, shape.context_turns
    model = Textbook(*sizes, shape.dropout, lstm=load.lstm)
    with torch.no_grad():
        counts = (load.prior() if prior is None else prior).log()
        model.bias.copy_(counts - counts.topk(min(100, len(counts))).values.mean())  # bfloat16 is finest at 0
        if prior is not None:
            for weight in model.readout.parameters():
                weight.mul_(QUIET)
    return model.to(load.device).eval()


def in_each_precision(load: Workload, model: Textbook, work: Work) -> dict[str, Work]:
    def run(precision: str, step: int) -> float:
        model.precision = precision
        return work(step)

    return {precision: partial(run, precision) for precision in precisions(load, PRECISIONS)}
