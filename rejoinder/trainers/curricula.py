"""What changes on a schedule during policy-gradient training."""

from math import ceil
from typing import Any

from rejoinder.settings.train import TrainSettings


def mixer_tokens(step: int, settings: TrainSettings) -> int:
    """MIXER (Ranzato et al. 2016): how many tokens are supervised. It reaches 0 half-way through."""
    return max(0, ceil(settings.mixer * (1 - 2 * step / settings.steps)))


def turns_at(step: int, settings: TrainSettings) -> int:
    """Dialogues grow from `first_turns` to `turns`, with an equal time at each length."""
    first = settings.first_turns or settings.turns
    return first + (settings.turns - first + 1) * step // settings.steps


class KLWeight:
    """Fixed or, given a target, steered towards it by a few percent an update (Ziegler et al. 2019)."""

    def __init__(self, value: float, target: float | None) -> None:
        self.value, self.target = value, target

    def adapt(self, kl: float) -> None:
        if self.target is not None:
            self.value = (self.value or 1e-5) * (1 + 0.25 * max(-0.2, min(0.2, kl / self.target - 1)))

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value = state["value"]
