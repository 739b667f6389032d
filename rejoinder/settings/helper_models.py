"""The shape and schedule of each helper model, by the size of the model that it serves.

A stored helper is found by its plan, so changing one that rewards use orphans the helpers of stored models.
"""

from typing import Any

from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import PretrainSettings, Schedule

_READERS: dict[str, dict[str, Any]] = {
    "tiny": {"width": 64, "embedding": 64, "layers": 1, "batch_tokens": 1000, "max_steps": 350},
    "small": {"width": 128, "embedding": 128, "layers": 2, "batch_tokens": 2400, "max_steps": 1200},
    "paper": {"width": 1024, "embedding": 256, "layers": 1, "batch_tokens": 2400, "learning_rate": 1e-3},
}
_ROLES: dict[str, dict[str, Any]] = {
    "judge": {"epochs": 2},
    "classifier": {"epochs": 2},
    "discriminator": {"epochs": 1.5},
    "implicit-discriminator": {"epochs": 1},
    "ranker": {"epochs": 3, "layers": 1, "context_turns": 2, "dropout": 0.15}
    | {"optimiser": "adam", "learning_rate": 3e-3},
}
_BACKWARD: dict[str, dict[str, Any]] = {
    "tiny": {"width": 64, "embedding": 64, "epochs": 3, "max_steps": 700},
    "small": {"width": 128, "layers": 2, "embedding": 128, "feedforward": 256, "dropout": 0.05}
    | {"epochs": 2, "max_steps": 1200},
    "medium": {"width": 320, "layers": 2, "embedding": 320, "feedforward": 768, "dropout": 0.07}
    | {"epochs": 5, "max_steps": 8000, "batch_tokens": 3000},
    "paper": {"batch_tokens": 1600},
}


def helper_plan(name: str, size: str) -> tuple[Architecture, Schedule]:
    if name == "backward":
        settings = PretrainSettings("seq2seq", context_turns=1, recall=False, **_BACKWARD.get(size, {}))
        return settings.resolve(size, labelled=False)
    values: dict[str, Any] = {"learning_rate": 1e-2} | _READERS.get(size, _READERS["small"]) | _ROLES[name]
    return PretrainSettings(**values).resolve("tiny", labelled=False)
