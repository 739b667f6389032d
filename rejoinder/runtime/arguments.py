"""Checks on what Python programs pass to the public functions."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

from rejoinder.errors import RejoinderError

P = ParamSpec("P")
T = TypeVar("T")


class ArgumentError(RejoinderError, TypeError):
    """An argument is missing, unknown, or of the wrong type."""


def checks_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Holds the arguments to their annotations, so that a mistake is named before any work is done."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{function.__name__}(): {error}.") from None
        for name, value in bound.arguments.items():
            if isinstance(value, np.generic | np.ndarray):
                value = bound.arguments[name] = value.tolist()
            if (wanted := signature.parameters[name].annotation) in (inspect.Parameter.empty, Any):
                continue
            try:
                check_type(value, wanted, collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS)
            except TypeCheckError:
                kinds = inspect.formatannotation(wanted).replace("collections.abc.", "")
                raise ArgumentError(f"{function.__name__}(): {name} is {value!r:.80}, not {kinds}.") from None
        return function(*bound.args, **bound.kwargs)

    return call


def listed(value: Any) -> list[Any]:
    """A lone item as a list of one, so that a text is never read letter by letter."""
    return (
        list(value)
        if isinstance(value, Iterable) and not isinstance(value, str | Path | Mapping)
        else [value]
    )
