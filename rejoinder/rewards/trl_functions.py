"""Reward functions written for TRL, `f(prompts, completions, **kwargs)`, called as its trainers call them."""

import asyncio
import inspect
import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from math import isnan, nan
from typing import Any

import torch

from rejoinder.agents.api import Messages
from rejoinder.agents.partners import as_messages
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Partial, ReplyError, Reward
from rejoinder.runtime.progress import current_progress

COLUMNS = ("prompts", "completions", "completion_ids")
PASSED = (*COLUMNS, "trainer_state", "log_extra", "log_metric")


def is_for_trl(signature: inspect.Signature) -> bool:
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    return any(name in signature.parameters for name in COLUMNS) or kinds == [inspect.Parameter.VAR_KEYWORD]


class TrlReward(Reward):
    """TRL passes lists of messages or plain strings, as its data set has them, and a function is written for
    one or the other. Unless `conversational` says which, a function gets strings if they work for it."""

    def __init__(self, function: Callable[..., Any], name: str, options: Mapping[str, Any]) -> None:
        self.function, self.name, self.options = function, name, dict(options)
        parameters = (signature := inspect.signature(function)).parameters
        ours = {key: self.options.pop(key, None) for key in {"conversational", "batch"} - parameters.keys()}
        self.conversational, self.batch = ours.get("conversational"), ours.get("batch")
        if not isinstance(self.conversational, bool | None):
            raise RejoinderError(f"For {name}, conversational must be true or false.")
        if self.batch is not None and not (isinstance(self.batch, int) and self.batch > 0):
            raise RejoinderError(f"For {name}, batch must be a whole number above 0.")
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        self.passed = tuple(key for key in PASSED if takes_all or key in parameters)
        try:
            signature.bind(**dict.fromkeys(self.passed), **self.options)
        except TypeError as error:
            raise RejoinderError(
                f"{name} cannot be called as TRL would: {error}. A dialogue has no columns but "
                f"{', '.join(COLUMNS)}; give any other argument as an option."
            ) from None
        with suppress(OSError, TypeError):
            # Such a function might catch the error that strings would cause, and pay nothing.
            if self.conversational is None and re.search(r"""["']content["']""", inspect.getsource(function)):
                self.conversational = True
        self.form = self.conversational
        """Whether it gets messages, once that is known."""

    def __call__(self, context: Context, replies: Utterances) -> Partial:
        ids = [
            row[:size] for row, size in zip(replies.tokens.tolist(), replies.lengths.tolist(), strict=True)
        ]
        rows = list(
            zip(as_messages(context, self.vocabulary), self.vocabulary.texts(replies), ids, strict=True)
        )
        size, scores = self.batch or len(rows), list[Any]()
        for start in range(0, len(rows), size):
            scores += self._scores(rows[start : start + size])
        values = [_number(row, score) for row, score in enumerate(scores)]
        applies = [not isnan(value) for value in values]
        return Partial(
            torch.tensor(values, device=context.device), torch.tensor(applies, device=context.device)
        )

    def _scores(self, rows: list[tuple[Messages, str, list[int]]]) -> list[Any]:
        try:
            result, form = self._call(rows, bool(self.form)), bool(self.form)
        except (TypeError, AttributeError, IndexError) as on_strings:
            if self.form is not None:
                raise
            try:
                result, form = self._call(rows, True), True
            except (TypeError, AttributeError) as on_messages:
                raise on_strings from on_messages
        self.form = form
        if isinstance(result, str) or not hasattr(result, "__len__") or len(result) != len(rows):
            raise RejoinderError(
                f"{self.name} must return a list of one score for each of {len(rows)} completions, "
                f"but gave {result!r:.80}."
            )
        return list(result)

    def _call(self, rows: list[tuple[Messages, str, list[int]]], conversational: bool) -> Any:
        def messages(chat: Messages) -> list[dict[str, str]]:
            return [{"role": role, "content": text} for role, text in chat]

        given = {
            "prompts": [
                messages(chat) if conversational else "".join(f"{text}\n" for _, text in chat)
                for chat, _, _ in rows
            ],
            "completions": [
                messages([("assistant", text)]) if conversational else text for _, text, _ in rows
            ],
            "completion_ids": [list(ids) for _, _, ids in rows],
            "trainer_state": current_progress(),
            # TRL logs what a function gives these. Here only its scores are logged.
            "log_extra": lambda column, values: None,
            "log_metric": lambda name, value: None,
        }
        result = self.function(**{key: given[key] for key in self.passed}, **self.options)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())).result()
        return result


def _number(row: int, score: Any) -> float:
    """As in TRL, None and NaN both mean that the reward does not apply."""
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(score, str | bytes):
            return nan if score is None else float(score)
    raise ReplyError(row, f"returned {score!r:.80}, which is not a number")


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, kept for good, since async clients belong to the loop that first ran them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
