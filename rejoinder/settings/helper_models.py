"""The shape and schedule of each helper model, by the size of the model that it serves."""

from typing import Any

from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import PretrainSettings, Schedule

_READER: dict[str, Any] = {
    "layers": 1,
    "context_turns": 2,
    "dropout": 0.15,
    "optimiser": "adam",
    "learning_rate": 3e-3,
}
_READERS: dict[str, dict[str, Any]] = {
    "tiny": {"width": 64, "embedding": 64, "batch_tokens": 1000, "max_steps": 500, "learning_rate": 6e-3},
    "small": {"width": 128, "embedding": 128, "batch_tokens": 2400, "max_steps": 1600},
    "paper": {
        "width": 1024,
        "embedding": 256,
        "batch_tokens": 2400,
        "max_steps": 5000,
        "learning_rate": 1e-3,
    },
}
_EPOCHS = {"judge": 3, "ranker": 3, "classifier": 2, "discriminator": 1.5, "implicit-discriminator": 1}
_BACKWARD: dict[str, dict[str, Any]] = {
    "tiny": {"width": 64, "embedding": 64, "epochs": 3, "max_steps": 700},
    "small": {"width": 128, "embedding": 128, "feedforward": 256, "epochs": 2, "max_steps": 1200},
}


def helper_plan(name: str, size: str) -> tuple[Architecture, Schedule]:
    if name == "backward":
        values: dict[str, Any] = {"policy": "seq2seq", "context_turns": 1} | _BACKWARD.get(size, {})
    else:
        values = (
            _READER | _READERS.get(size, _READERS["small"]) | {"epochs": _EPOCHS[name], "weight_decay": 0.1}
        )
    return PretrainSettings(**values).resolve(size if name == "backward" else "tiny", labelled=False)
