"""A figure kept as additive statistics per item, so that subsets and resamples need no second pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike

from rejoinder.errors import RejoinderError


@dataclass(frozen=True, eq=False)
class Measure:
    rows: np.ndarray
    """[items, k] statistics that add up over items."""
    combine: Callable[[np.ndarray], float]
    """From the summed statistics [k] to the figure."""

    @property
    def value(self) -> float | None:
        """None when there are no items."""
        return float(self.combine(self.rows.sum(axis=0))) if len(self.rows) else None

    def subset(self, mask_or_index: ArrayLike) -> "Measure":
        chosen = np.asarray(mask_or_index)
        # An empty list becomes an array of floats, which cannot index.
        return Measure(self.rows[chosen] if chosen.size else self.rows[:0], self.combine)

    def grouped(self, groups: np.ndarray) -> "Measure":
        """With one item for each of the `groups` [items], so that a resample keeps a group's together."""
        names, group = np.unique(groups, return_inverse=True)
        rows = np.zeros((len(names), self.rows.shape[1]), self.rows.dtype)
        np.add.at(rows, group, self.rows)
        return Measure(rows, self.combine)


def check_paired(counts: dict[str, int]) -> None:
    """Refuse collections, given by name and size, that should hold the same items but differ in size."""
    if len(set(counts.values())) > 1:
        sizes = " and ".join(f"{count} {name}" for name, count in counts.items())
        raise RejoinderError(f"Cannot pair {sizes}: there must be equally many.")


def ratio_of(parts: ArrayLike, wholes: ArrayLike) -> Measure:
    """The sum of the parts over the sum of the wholes; 0 when the wholes are."""
    return Measure(_columns({"parts": parts, "wholes": wholes}), _ratio)


def mean_of(values: ArrayLike) -> Measure:
    return ratio_of(values, np.ones(np.shape(values)))


def perplexity_of(negative_log_likelihoods: ArrayLike, token_counts: ArrayLike) -> Measure:
    """Per token, from each item's summed negative log-likelihood in nats."""
    rows = _columns({"likelihoods": negative_log_likelihoods, "token counts": token_counts})
    return Measure(rows, _perplexity)


def average(measures: Sequence[Measure]) -> Measure:
    """The mean figure of several runs over the same items. An item is resampled in all runs together."""
    if not measures:
        raise RejoinderError("Cannot average the figures of no runs.")
    check_paired({f"items in run {run}": len(m.rows) for run, m in enumerate(measures, start=1)})
    spans = pairwise(accumulate((m.rows.shape[1] for m in measures), initial=0))
    runs = [(m.combine, slice(*span)) for m, span in zip(measures, spans, strict=True)]

    def mean(totals: np.ndarray) -> float:
        return sum(combine(totals[columns]) for combine, columns in runs) / len(runs)

    return Measure(np.hstack([m.rows for m in measures]), mean)


def _columns(named: dict[str, ArrayLike]) -> np.ndarray:
    columns = {name: np.asarray(values, dtype=np.float64) for name, values in named.items()}
    check_paired({name: len(column) for name, column in columns.items()})
    return np.stack(list(columns.values()), axis=1)


def _ratio(totals: np.ndarray) -> float:
    return float(totals[0] / totals[1]) if totals[1] else 0.0


def _perplexity(totals: np.ndarray) -> float:
    return float(np.exp(_ratio(totals)))
