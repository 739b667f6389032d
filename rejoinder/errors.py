"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class RejoinderError(Exception):
    """Bad input or a failed job; the message names the cause and the place."""


def unknown(kind: str, name: str, known: Iterable[str]) -> RejoinderError:
    """The error for a mistyped name, with the nearest match."""
    choices = list(known)
    close = get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
    return RejoinderError(f"Unknown {kind} {name!r}. {hint}{listing}")


class Interrupted(RejoinderError):
    """Ctrl-C or SIGTERM stopped a job after it had saved its work."""


class Collapsed(RejoinderError):
    """Training wrecked the policy. The best healthy checkpoint has been saved."""


class ServerError(RejoinderError):
    """The server of an api: partner or judge failed. Training saves a checkpoint before passing this on."""
