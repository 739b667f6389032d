"""Users' own rewards: a function of text, or a `Reward`, named as file.py:name or module:name."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Partial, ReplyError, Reward
from rejoinder.rewards.trl_functions import TrlReward, is_for_trl
from rejoinder.runtime.plugins import FAULTS, describe
from rejoinder.settings.base import checked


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


def as_reward(plugin: Any, name: str, options: Mapping[str, Any]) -> Reward:
    """A `Reward` from an instance of one, a subclass, a function of text, or a function written for TRL."""
    if isinstance(plugin, Reward) and not options:
        return plugin
    is_class = isinstance(plugin, type) and issubclass(plugin, Reward)
    if is_class and is_dataclass(plugin):
        return checked(plugin, options, f"{name}.")
    try:
        if is_class:
            return plugin(**options)
        if is_for_trl(signature := inspect.signature(plugin)):
            return TrlReward(plugin, name, options)
        # Such as trl.rewards.get_repetition_penalty_reward, which makes a function from its options.
        if re.match(r"(<class ')?[\w.]*Callable\b", str(signature.return_annotation)):
            return as_reward(plugin(**options), name, {})
        signature.bind([], "", **options)
    except (TypeError, ValueError) as error:
        raise RejoinderError(f"{name} must be a function (history, reply) or a Reward: {error}.") from None
    return TextReward(plugin, **options)
