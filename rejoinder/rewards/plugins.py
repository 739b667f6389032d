"""Users' own rewards: a function of text, or a `Reward`, named as file.py:name or module:name."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError, unknown
from rejoinder.rewards.base import Partial, Reward
from rejoinder.runtime.files import digest
from rejoinder.settings.base import checked

FAULTS = (Exception, SystemExit)
"""What a user's code can raise. Left alone, its `sys.exit(0)` would make a job look finished."""


class ReplyError(Exception):
    """Scoring one row failed."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class TextReward(Reward):
    """Wraps `function(history: list[str], reply: str)`, which returns a number, or None to abstain."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self.options = function, options

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        pairs = zip(context.texts(self.vocabulary), self.vocabulary.texts(replies), strict=True)
        scores = [self._score(row, history, reply) for row, (history, reply) in enumerate(pairs)]
        values = torch.tensor([0.0 if score is None else score for score in scores], device=context.device)
        return Partial(values, torch.tensor([score is not None for score in scores], device=context.device))

    def _score(self, row: int, history: list[str], reply: str) -> float | None:
        try:
            score = self.function(history, reply, **self.options)
        except FAULTS as error:
            raise ReplyError(row, f"raised {describe(error)}") from error
        if isinstance(score, torch.Tensor | np.ndarray | np.generic) and score.reshape(-1).shape == (1,):
            score = score.item()
        if score is not None and not isinstance(score, Real):
            raise ReplyError(row, f"returned {score!r:.80}, which is not a number")
        return None if score is None else float(score)


def describe(error: BaseException) -> str:
    """The error with the file and line that raised it, in place of a traceback."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    known = trace and not isinstance(error, SyntaxError)
    place = f" ({trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno})" if trace and known else ""
    return f"{type(error).__name__}: {error}{place}"


def load_object(name: str) -> Any:
    """Imports file.py:object or module:object. Only ever called on a name that the user has just given."""
    where, _, attribute = name.rpartition(":")
    try:
        module = _import_file(Path(where).expanduser()) if where.endswith(".py") else _import_module(where)
    except RejoinderError:
        raise
    except FAULTS as error:
        raise RejoinderError(f"Cannot import {where}: {describe(error)}") from error
    if not hasattr(module, attribute):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise unknown(f"name in {where}", attribute, names)
    return getattr(module, attribute)


def _import_module(name: str) -> ModuleType:
    # As under `python -m`, a module in the current folder can be named; last, so that it shadows nothing.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise RejoinderError(f"There is no file {path}.")
    name = f"rejoinder_plugin_{digest([str(path.resolve()), path.read_bytes().hex()])}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.path.append(str(path.resolve().parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def as_reward(plugin: Any, name: str, options: Mapping[str, Any]) -> Reward:
    """A `Reward` from an instance of one, a subclass, or a function of text."""
    if isinstance(plugin, Reward) and not options:
        return plugin
    is_class = isinstance(plugin, type) and issubclass(plugin, Reward)
    if is_class and is_dataclass(plugin):
        return checked(plugin, options, f"{name}.")
    try:
        if is_class:
            return plugin(**options)
        inspect.signature(plugin).bind([], "", **options)
    except (TypeError, ValueError) as error:
        raise RejoinderError(f"{name} must be a function (history, reply) or a Reward: {error}.") from None
    return TextReward(plugin, **options)


def source_digest(plugin: Any) -> str | None:
    """Changes when the file that defines `plugin` does."""
    file = getattr(sys.modules.get(getattr(plugin, "__module__", "")), "__file__", None)
    return digest(Path(file).read_bytes().hex()) if file and Path(file).is_file() else None
