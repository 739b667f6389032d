"""Settings that the commands which play a task share."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from rejoinder.settings.base import Settings, needing


@dataclass(frozen=True, kw_only=True)
class PlaySettings(Settings):
    task: str | None = None
    """Play games of this task: negotiation, or file.py:Class."""
    role: str | None = None
    """The model's role in the task; by default the first. Without a task, a speaker of the corpus."""
    look_ahead: Annotated[int, Ge(0), Le(1000)] = 0
    """In a task, the model draws this many replies at each turn, plays each out, and says the best."""
    playouts: Annotated[int, Ge(1), Le(1000)] = 5
    """How many times it plays each one out."""

    def idle(self, **facts: bool) -> dict[str, str]:
        return needing("--look-ahead", self.look_ahead, "playouts") | needing(
            "--task", self.task, "look_ahead"
        )
