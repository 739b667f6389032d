"""Named, weighted rewards, summed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from math import isfinite, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Partial, ReplyError, Resources, Reward
from rejoinder.rewards.plugins import TextReward
from rejoinder.rewards.trl_functions import TrlReward
from rejoinder.runtime.plugins import FAULTS, describe

LEAST_WEIGHT, MOST_WEIGHT, MOST_SCORE = 1e-20, 1e9, 1e12
"""Within these, no sum of rewards underflows or overflows float32."""


@dataclass(frozen=True)
class Term:
    name: str
    weight: float
    """0 only monitors the reward."""
    reward: Reward
    standardise: bool = False
    """Shift and scale it to mean 0 and spread 1 on the replies given to `Mixture.calibrate`."""
    source: str | None = None
    """A digest of the user's code behind it, by which a resumed run notices an edit."""


class Scored(NamedTuple):
    total: Tensor
    """[rows]"""
    terms: dict[str, Tensor]
    """Each raw term [rows], with NaN where it does not apply."""


class Mixture:
    def __init__(
        self, terms: Sequence[Term], resources: Resources, vocabulary: Vocabulary | None = None
    ) -> None:
        """`vocabulary` is that of the batches to score, where it is not the rewards' own."""
        self.terms, self.words = list(terms), resources.vocabulary
        self.vocabulary = vocabulary or resources.vocabulary
        for term in self.terms:
            if not abs(term.weight) <= MOST_WEIGHT:
                raise RejoinderError(f"The weight of {term.name} must be within {MOST_WEIGHT:g} of 0.")
            if 0 < abs(term.weight) < LEAST_WEIGHT:
                raise RejoinderError(
                    f"The weight of {term.name} must be 0, or at least {LEAST_WEIGHT:g} from it."
                )
            with _blamed(term):
                term.reward.prepare(resources)
        self.scales = {term.name: [0.0, 1.0] for term in self.terms}
        """The centre and spread of each term."""
        self.seen = {term.name: [0.0, 0.0] for term in self.terms}
        """The extremes of each term so far, which stand in for bounds that it lacks."""
        self.never_applied = [term.name for term in self.terms if term.weight]
        """The terms that have yet to apply to a reply in training."""

    @torch.no_grad()
    def __call__(self, context: Context, replies: Utterances) -> Scored:
        context = context.converted(self.vocabulary, self.words)
        replies = self.words.convert(replies, self.vocabulary)
        parts = [(context[rows], replies[rows]) for rows in context.parts(len(context), replies)]
        terms = {term.name: torch.cat([self._raw(term, *part) for part in parts]) for term in self.terms}
        return Scored(
            sum(self.weighted(terms).values(), torch.zeros(len(replies), device=context.device)), terms
        )

    def _raw(self, term: Term, context: Context, replies: Utterances) -> Tensor:
        with _blamed(term):
            try:
                return _checked(term, context, replies)
            except ReplyError as error:
                (reply,) = self.words.texts(replies[error.row : error.row + 1])
                raise RejoinderError(f"The reward {term.name} {error}, for the reply {reply!r}.") from error

    def weighted(self, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        """What each of these raw terms adds to the total."""
        return {t.name: self._weigh(t, terms[t.name]).nan_to_num(0.0) for t in self.terms if t.name in terms}

    def _weigh(self, term: Term, values: Any) -> Any:
        centre, spread = self.scales[term.name]
        return term.weight * (values - centre) / spread

    @property
    def bounded(self) -> bool:
        return all(isfinite(bound) for term in self.terms for bound in term.reward.bounds)

    def calibrate(self, context: Context, replies: Utterances) -> None:
        """Fixes the scale of the standardised terms from typical replies, once and for all."""
        terms = self(context, replies).terms
        self._widen(terms)
        for term in self.terms:
            values = terms[term.name][~terms[term.name].isnan()]
            if term.standardise and len(values) > 1:
                mean, spread = values.mean().item(), values.std().item()
                self.scales[term.name] = [mean, spread if spread > 1e-6 * abs(mean) else 1.0]

    def _widen(self, terms: dict[str, Tensor]) -> None:
        for name, values in terms.items():
            low, high = values.nan_to_num(0.0).aminmax()
            self.seen[name] = [min(self.seen[name][0], low.item()), max(self.seen[name][1], high.item())]

    @property
    def floor(self) -> float:
        """The least that a reply can earn, and never above 0."""
        floor = 0.0
        for term in self.terms:
            ends = zip(term.reward.bounds, self.seen[term.name], strict=True)
            floor += min(
                0.0, *(self._weigh(term, bound if isfinite(bound) else seen) for bound, seen in ends)
            )
        return floor

    def observe(self, replies: Utterances, labels: Tensor, terms: dict[str, Tensor]) -> None:
        """Updates all statistics, between policy updates, from every rank's replies, on the CPU."""
        self._widen(terms)
        self.never_applied = [name for name in self.never_applied if terms[name].isnan().all()]
        replies = self.words.convert(replies, self.vocabulary)
        for term in self.terms:
            with _blamed(term):
                term.reward.observe(replies, labels)

    @property
    def learns(self) -> bool:
        """Whether the same reply can score differently later in training."""
        return any(term.reward.learned is not None and term.weight for term in self.terms)

    def state_dict(self) -> dict[str, Any]:
        learned = {t.name: t.reward.learned.state_dict() for t in self.terms if t.reward.learned is not None}
        return {
            "scales": self.scales,
            "seen": self.seen,
            "learned": learned,
            "never_applied": self.never_applied,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scales, self.seen = state["scales"], state["seen"]
        self.never_applied = state["never_applied"]
        for term in self.terms:
            if term.reward.learned is not None:
                term.reward.learned.load_state_dict(state["learned"][term.name])


@contextmanager
def _blamed(term: Term) -> Iterator[None]:
    try:
        yield
    except RejoinderError:
        raise
    except FAULTS as error:
        raise RejoinderError(f"The reward {term.name} raised {describe(error)}.") from error


def _checked(term: Term, context: Context, replies: Utterances) -> Tensor:
    wraps = isinstance(term.reward, TextReward | TrlReward)
    own = wraps or not type(term.reward).__module__.startswith("rejoinder.")
    # A user's code gets copies, which it cannot spoil, and no precision that the user did not choose.
    with torch.autocast(context.device.type, enabled=False) if own else nullcontext():
        try:
            result = term.reward(context.clone(), replies.clone()) if own else term.reward(context, replies)
        except (ReplyError, RejoinderError):
            raise
        except FAULTS:
            _find_culprit(term.reward, context, replies)
            raise
    values, applies = result if isinstance(result, Partial) else (result, True)
    values = torch.as_tensor(values, device=context.device).float()
    if values.shape != (len(replies),):
        raise RejoinderError(
            f"The reward {term.name} gave scores of shape {list(values.shape)} for {len(replies)} replies."
        )
    applies = torch.as_tensor(applies, device=context.device)
    for row in (applies & ~(values.abs() <= MOST_SCORE)).nonzero()[:1, 0].tolist():
        beyond = f" (the limit is {MOST_SCORE:g})" if values[row].isfinite() else ""
        raise ReplyError(row, f"gave {values[row].item():g}{beyond}")
    return values.masked_fill(~applies, nan)


def _find_culprit(reward: Reward, context: Context, replies: Utterances) -> None:
    """Halves a batch that failed, and raises `ReplyError` if that leads to a row that fails alone."""

    def fault(rows: range) -> BaseException | None:
        try:
            reward(context[rows.start : rows.stop].clone(), replies[rows.start : rows.stop].clone())
        except FAULTS as error:
            return error
        return None

    rows = range(len(replies))
    while len(rows) > 1:
        half = rows[: len(rows) // 2]
        rows = half if fault(half) else rows[len(half) :]
    if error := fault(rows):
        raise ReplyError(rows.start, f"raised {describe(error)}") from error
