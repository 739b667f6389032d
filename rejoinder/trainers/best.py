"""The best weights so far."""

from typing import Any

from torch import Tensor, nn


class Best:
    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.score: float | None = None
        self.step = 0
        self.weights: dict[str, Tensor] = {}

    def offer(self, score: float, step: int) -> None:
        """Keeps the network's present weights unless earlier ones scored higher."""
        if self.score is None or score >= self.score:
            self.score, self.step = score, step
            self.weights = {
                name: value.detach().cpu().clone() for name, value in self.network.state_dict().items()
            }

    def restore(self) -> None:
        if self.weights:
            self.network.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "step": self.step, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.score, self.step, self.weights = state["score"], state["step"], state["weights"]
