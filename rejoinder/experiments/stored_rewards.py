"""The rewards that a model was tuned on, as far as they can be had for nothing.

Looking at a stored model must not import a plug-in or open a file that it names, nor start a download or the
training of a helper model.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from rejoinder.errors import RejoinderError
from rejoinder.experiments.data import Data
from rejoinder.experiments.model import Model
from rejoinder.experiments.shelf import N, Shelf
from rejoinder.experiments.workshop import Workshop
from rejoinder.rewards.catalogue import is_built_in, parse_term
from rejoinder.rewards.mixture import Mixture


def _refuse(*_: object) -> NoReturn:
    raise RejoinderError("It is not on this machine yet.")


class _StockedShelf(Shelf):
    def get(self, name: str, source: Mapping[str, Any], plan: Any, build: Callable[[], N], lesson: Any) -> N:
        return super().get(name, source, plan, build, _refuse)


class IdleWorkshop(Workshop):
    """Offers only what is on this machine already."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.shelf = _StockedShelf([model.directory])

    @cached_property
    def data(self) -> Data:
        return super().data if self.has_corpus else _refuse()

    def stored_mixture(self) -> tuple[Mixture, list[str]]:
        """The terms that can be scored, and the names of those that cannot."""
        job = self.model.card.job
        names, settings, usable = list(job.get("terms", {})), job["settings"], {}
        for name, spec in zip(names, settings.get("reward", ()), strict=False):
            if is_built_in(spec):
                with suppress(RejoinderError):
                    term = replace(parse_term(spec), name=name)
                    self.mixture([term], settings["standardise"])
                    usable[name] = term
        mixture = self.mixture(usable.values(), settings.get("standardise", False))
        return mixture, [name for name in names if name not in usable]
