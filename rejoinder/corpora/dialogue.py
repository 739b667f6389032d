"""The one dialogue type that every reader yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rejoinder.errors import RejoinderError, unknown

SPLITS = ("train", "validation", "test")
CHOOSE = "Your choice:"
"""What a speaker is told once the talk is over. Its private choice is the reply to this."""
GAME_FIELDS = ("scenario", "chosen", "rewards", "figures")
SPLIT_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "development", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


# Not frozen, as that triples the cost of making one, and a corpus makes millions.
@dataclass(slots=True)
class Turn:
    text: str
    speaker: str | None = None
    """None means that speakers alternate, as "A" and "B"."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """By label set, such as {"act": "question", "emotion": "none"}."""
    trainable: bool = True
    """False for a turn that is only context, and never a reply to learn."""


@dataclass(slots=True)
class Dialogue:
    turns: tuple[Turn, ...]
    id: str = ""
    split: str | None = None
    """One of SPLITS where the source says so."""
    source: str | None = None
    """The film or call it was cut from; dialogues of one source stay in one split."""
    document: str | None = None
    """The file it came from, where several files can tell one source, as uploads of a film do."""
    model_labelled: tuple[str, ...] = ()
    """The label sets that a model assigned."""
    foldable: bool = False
    """Whether a speaker's consecutive turns are pieces of one, as in a transcript."""
    cut_turns: int = 0
    """Where it is a stretch of talk without real dialogue boundaries, the length to cut it to by default."""
    briefs: Mapping[str, str] = field(default_factory=dict)
    """By speaker, what only that speaker was told, such as a system message or a persona."""
    game: Mapping[str, Any] = field(default_factory=dict)
    """Where it played a task, any of GAME_FIELDS."""


def split_named(value: object, place: str) -> str | None:
    """The member of SPLITS that a file's own spelling means; None if it is blank."""
    name = "" if value is None else str(value).strip().lower()
    if name and name not in SPLIT_SPELLINGS:
        raise RejoinderError(f"{place}: {unknown('split', name, SPLITS)}")
    return SPLIT_SPELLINGS.get(name)
