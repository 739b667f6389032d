"""One optimiser step, the same alone and under torchrun."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from math import isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rejoinder.agents.tables import lookup_tables
from rejoinder.errors import RejoinderError
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision, product_type
from rejoinder.trainers.muon import Muon

MUON_RATE_SHARE = 0.7
"""Muon's learning rate, as a share of Adam's."""

Losses = Callable[[], dict[str, Tensor]]


class _Objective(nn.Module):
    """DDP synchronises only what happens inside one `forward`, so the whole loss goes in there."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        # Only what is stored: DDP sends every buffer at every step, and the others never change.
        for index, tensor in enumerate(network.state_dict(keep_vars=True).values()):
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(str(index), tensor)
            elif isinstance(tensor, Tensor):
                self.register_buffer(str(index), tensor)
        # DDP warns whenever its search for unused weights finds none.
        self.never_used = nn.Parameter(next(network.parameters()).new_zeros(1))

    def forward(self, losses: Losses) -> dict[str, Tensor]:
        return losses()


class Learner:
    def __init__(
        self,
        network: nn.Module,
        learning_rate: float,
        optimiser: str = "adam",
        weight_decay: float = 0.0,
        precision: str = "auto",
        clip: float = 1.0,
    ) -> None:
        self.network, self.learning_rate, self.precision, self.clip = network, learning_rate, precision, clip
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.device = self.weights[0].device
        # Gradients of bfloat16 products are exact to no more than that, so ranks need send no more.
        with mixed_precision(self.device, precision):
            lowered = all(ranks.gather(product_type(self.weights[0]) is torch.bfloat16))
        self.optimisers = _optimisers(network, optimiser, weight_decay, lowered)
        self.objective: Any = _Objective(network)
        if ranks.count() > 1:
            # A batch may hold no word from one of the softmax's clusters.
            self.objective = DistributedDataParallel(
                self.objective, find_unused_parameters=True, gradient_as_bucket_view=True
            )
            if lowered and self.device.type == "cpu" and ranks.count() == 2:
                self.objective.register_comm_hook(None, ranks.mean_in_bfloat16)

    def step(self, parts: Sequence[Losses], rate_scale: float = 1.0) -> dict[str, float]:
        """Descends the sum of the losses, each being this rank's share of a mean over the global batch. The
        `parts` are differentiated one after another, so that only one is in memory at a time.

        `rate_scale` scales the learning rate. Returns each loss over all ranks.
        """
        for weight in self.weights:
            weight.grad = None
        terms: dict[str, Tensor] = {}
        for left, losses in zip(reversed(range(len(parts))), parts, strict=True):
            # Ranks exchange their gradients once, after the last part.
            with self.objective.no_sync() if left and ranks.count() > 1 else nullcontext():
                with mixed_precision(self.device, self.precision):
                    found = self.objective(losses)
                (torch.stack(list(found.values())).sum() * ranks.count()).backward()  # DDP takes the mean
            terms |= {name: loss.detach() + terms.get(name, 0.0) for name, loss in found.items()}
        values = ranks.total(torch.stack(list(terms.values())))
        for name, finite in zip(terms, values.isfinite().tolist(), strict=True):
            if not finite:
                raise RejoinderError(f"The {name} loss is not finite; stopped before changing any weight.")
        norm = nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None], foreach=True)
        if not isfinite(size := norm.item()):
            raise RejoinderError("A gradient is not finite; stopped before changing any weight.")
        if size > self.clip:
            nn.utils.clip_grads_with_norm_(self.weights, self.clip, norm, foreach=True)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = (
                    self.learning_rate * rate_scale * (MUON_RATE_SHARE if isinstance(optimiser, Muon) else 1)
                )
            with mixed_precision(self.device, self.precision):
                optimiser.step()
        return dict(zip(terms, values.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimisers": [o.state_dict() for o in self.optimisers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)


def _optimisers(
    network: nn.Module, kind: str, weight_decay: float, lowered: bool
) -> list[torch.optim.Optimizer]:
    """ "sgd", "adam", or "muon": Muon for the inner matrices and Adam for the rest."""
    inner, tables, vectors = [], [], []
    looked_up = lookup_tables(network)
    for weight in network.parameters():
        if not weight.requires_grad:
            continue
        if weight.ndim < 2:
            vectors.append(weight)
        elif kind == "muon" and weight.ndim == 2 and min(weight.shape) >= 64 and weight not in looked_up:
            inner.append(weight)
        else:
            tables.append(weight)
    groups: list[dict[str, Any]] = [
        {"params": tables, "weight_decay": weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    if kind == "sgd":
        return [torch.optim.SGD(groups)]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    return [adam, Muon(inner, 0.0, weight_decay, lowered)] if inner else [adam]


def split_rows(rows: int, parts: int) -> list[slice]:
    """Micro-batches: none is empty, and every rank has equally many."""
    parts = min(parts, *ranks.gather(rows)) if parts > 1 else 1
    return [slice(rows * part // parts, rows * (part + 1) // parts) for part in range(parts)]


def global_mean(values: Tensor, count: Tensor | int) -> Tensor:
    """This rank's part of a mean: its sum over every rank's `count`."""
    return values.sum() / ranks.total(torch.as_tensor(count, device=values.device)).clamp(min=1)


def warm_then_decay(step: int, steps: int, warm_up: float = 0.05) -> float:
    """The rate_scale of `step`, which counts from 0: up in a line from nearly 0 to 1, then down again."""
    return min((step + 1) / max(1.0, warm_up * steps), (steps - step) / (steps * (1 - warm_up)), 1.0)
