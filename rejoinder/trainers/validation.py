"""Measuring a network on held-out data as it trains, and keeping its best weights."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from rejoinder.runtime.devices import mixed_precision
from rejoinder.trainers.loop import Review


class Validator(ABC):
    def __init__(self, network: nn.Module, precision: str) -> None:
        self.network, self.precision = network, precision
        self.score: float | None = None
        self.step = 0
        """The update whose weights are kept."""
        self.weights: dict[str, Tensor] = {}

    @abstractmethod
    def measure(self, step: int) -> tuple[Review, float | None]:
        """What to log, and the weights' score: higher is better, and None is not fit to keep."""

    @torch.no_grad()
    def review(self, step: int) -> Review:
        self.network.eval()
        with mixed_precision(next(self.network.parameters()).device, self.precision):
            review, score = self.measure(step)
        # The starting weights are only a last resort: a short run must not come back untrained.
        if score is not None and (self.score is None or self.step == 0 or score >= self.score):
            self.score, self.step = score, step
            self.weights = {name: value.cpu().clone() for name, value in self.network.state_dict().items()}
        return review

    def restore(self) -> None:
        if self.weights:
            self.network.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "step": self.step, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.score, self.step, self.weights = state["score"], state["step"], state["weights"]
