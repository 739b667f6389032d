"""A dialogue with a purpose: roles, private briefs, an ending, and what each role gets out of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Turn(NamedTuple):
    speaker: str
    """Its role."""
    text: str


@dataclass(frozen=True)
class Outcome:
    rewards: Mapping[str, float]
    """For every role."""
    figures: Mapping[str, float | None] = field(default_factory=dict)
    """Whatever else should be reported. One that is left out, or None, does not apply to this game."""


class Task(ABC):
    """Roles speak in rotation. The methods must give the same answer when asked again, and change nothing."""

    roles: Sequence[str]
    max_turns: int = 8
    """Of all roles together."""
    stop: str = "none"
    """"strict" or "li" also ends a game at a dull or repeated turn."""
    temperature: float = 1.0
    """At which models play it, unless they are told otherwise."""

    @abstractmethod
    def scenarios(self, split: str) -> Iterable[Any]:
        """Those of "train", "validation" or "test". Each is JSON data."""

    @abstractmethod
    def brief(self, scenario: Any, role: str) -> str:
        """The text that only this role sees."""

    def opener(self, scenario: Any) -> str:
        return self.roles[0]

    def finished(self, scenario: Any, turns: Sequence[Turn]) -> bool:
        """Asked after every turn."""
        return False

    def choices(self, scenario: Any, role: str) -> Sequence[str]:
        """The texts among which the role privately picks once the talk is over, if it does."""
        return ()

    @abstractmethod
    def outcome(self, scenario: Any, turns: Sequence[Turn], chosen: Mapping[str, str]) -> Outcome:
        """Asked however the talk ended, at `max_turns` too. `chosen` has each role's pick."""

    def possible(self, role: str, brief: str) -> Sequence[Any]:
        """For look-ahead: scenarios that a role with this brief could be in. Where there are none, it takes
        the training scenarios that give the role the most similar brief."""
        return ()
