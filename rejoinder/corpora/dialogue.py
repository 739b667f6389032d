"""The one dialogue type that every reader yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, slots=True)
class Turn:
    text: str
    speaker: str | None = None
    """None means that speakers alternate."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """By label set, such as {"act": "question", "emotion": "none"}."""


@dataclass(frozen=True, slots=True)
class Dialogue:
    turns: tuple[Turn, ...]
    id: str = ""
    split: str | None = None
    """One of SPLITS where the source says so."""
    source: str | None = None
    """The film or call it was cut from; dialogues of one source stay in one split."""
