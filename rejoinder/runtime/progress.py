"""How far training has come, for users' functions that change with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    """The names are those of transformers' `TrainerState`."""

    global_step: int = 0
    max_steps: int = 1


_current: ContextVar[Progress] = ContextVar("progress")


def current_progress() -> Progress:
    """Outside training, it has not begun."""
    return _current.get(Progress())


@contextmanager
def at_step(step: int, steps: int) -> Iterator[None]:
    token = _current.set(Progress(step, steps))
    try:
        yield
    finally:
        _current.reset(token)
