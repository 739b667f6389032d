"""The rewards that a model was tuned on, as far as they can be had for nothing.

Looking at a stored model must not import a plug-in or open a file that it names, nor start a download or the
training of a helper model.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from rejoinder.corpora.encoded import EncodedCorpus
from rejoinder.errors import RejoinderError
from rejoinder.rewards.catalogue import is_built_in, parse_term
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.storage.helper_cache import HelperCache, N
from rejoinder.storage.model import Model
from rejoinder.storage.workshop import Workshop


def _refuse(*_: object) -> NoReturn:
    raise RejoinderError("It is not on this machine yet.")


class _StockedShelf(HelperCache):
    def get(self, name: str, source: Mapping[str, Any], plan: Any, build: Callable[[], N], lesson: Any) -> N:
        return super().get(name, source, plan, build, _refuse)


class IdleWorkshop(Workshop):
    """Offers only what is on this machine already."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.shelf = _StockedShelf([model.directory])

    @cached_property
    def data(self) -> EncodedCorpus:
        return super().data if self.has_corpus else _refuse()

    def stored_mixture(self) -> tuple[Mixture, list[str]]:
        """The terms that can be scored, and the names of those that cannot."""
        job = self.model.card.job
        names, standardise, terms = list(job.get("terms", {})), job["settings"].get("standardise", False), []
        for name, spec in zip(names, job["settings"].get("reward", ()), strict=False):
            if is_built_in(spec):
                with suppress(RejoinderError):
                    terms.append(replace(parse_term(spec), name=name))

        def attempt(chosen: list[Term]) -> Mixture | None:
            with suppress(RejoinderError):
                return self.mixture(chosen, standardise)
            return None

        # Usually all is here. Only if it is not are the terms tried one by one.
        mixture = attempt(terms) or self.mixture([term for term in terms if attempt([term])], standardise)
        return mixture, [name for name in names if name not in {term.name for term in mixture.terms}]
