"""One optimiser step, the same alone and under torchrun."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rejoinder.errors import RejoinderError
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision

Losses = Callable[[], dict[str, Tensor]]


class _Objective(nn.Module):
    """DDP synchronises only what happens inside one `forward`, so the whole loss goes in there."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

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
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in self.weights if weight.ndim > 1], "weight_decay": weight_decay},
            {"params": [weight for weight in self.weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimiser: torch.optim.Optimizer = (
            torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.98), fused=True)
            if optimiser == "adam"
            else torch.optim.SGD(groups, learning_rate)
        )
        self.objective: nn.Module = _Objective(network)
        if ranks.count() > 1:
            # A batch may hold no word from one of the softmax's clusters.
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=True)

    def step(self, losses: Losses, pace: float = 1.0) -> dict[str, float]:
        """Descends the sum of `losses`, each being this rank's part of a mean over the global batch.

        `pace` scales the learning rate. Returns each loss over all ranks.
        """
        self.optimiser.zero_grad()
        with mixed_precision(self.device, self.precision):
            terms = self.objective(losses)
        stacked = torch.stack(list(terms.values()))
        values = ranks.total(stacked)
        for name, finite in zip(terms, values.isfinite().tolist(), strict=True):
            if not finite:
                raise RejoinderError(f"The {name} loss is not finite; stopped before changing any weight.")
        (stacked.sum() * ranks.count()).backward()  # DDP averages over ranks
        if not nn.utils.clip_grad_norm_(self.weights, self.clip, foreach=True).isfinite():
            raise RejoinderError("A gradient is not finite; stopped before changing any weight.")
        for group in self.optimiser.param_groups:
            group["lr"] = self.learning_rate * pace
        self.optimiser.step()
        return dict(zip(terms, values.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimiser.load_state_dict(state["optimiser"])


def global_mean(values: Tensor, count: Tensor | int) -> Tensor:
    """This rank's part of a mean: its sum over every rank's `count`."""
    return values.sum() / ranks.total(torch.as_tensor(count, device=values.device)).clamp(min=1)


def warm_then_decay(step: int, steps: int, warm_up: float = 0.05) -> float:
    """The pace of `step`, which counts from 0: up in a line from nearly 0 to 1, then down again."""
    return min((step + 1) / max(1.0, warm_up * steps), (steps - step) / (steps * (1 - warm_up)), 1.0)
