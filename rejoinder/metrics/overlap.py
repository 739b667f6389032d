"""Corpus NIST and BLEU against one reference per reply."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
from sacrebleu.metrics import BLEU

from rejoinder.metrics.measure import Measure, check_paired
from rejoinder.metrics.ngrams import NGram, Sentence, ngrams

_NIST_ORDERS = 5
_BLEU_ORDERS = 4
# Doddington (2002) sets the length penalty to a half for replies two thirds as long as the references.
_NIST_BETA = math.log(0.5) / math.log(1.5) ** 2


def nist(replies: Sequence[Sentence], references: Sequence[Sentence]) -> Measure:
    """NIST-5. An order that no reply is long enough for adds nothing, where NLTK divides by zero.

    Information weights come from all the references given, and subsets and resamples keep them.
    """
    counts = _reference_counts(tuple(map(tuple, references)))

    def information(gram: NGram) -> float:
        return math.log2(counts[gram[:-1]] / counts[gram])

    return Measure(_statistics(replies, references, _NIST_ORDERS, information), _nist)


def bleu(replies: Sequence[Sentence], references: Sequence[Sentence]) -> Measure:
    """sacrebleu's default BLEU-4, from 0 to 100, on the tokens as given."""
    return Measure(_statistics(replies, references, _BLEU_ORDERS, lambda gram: 1.0), _bleu)


# An evaluation scores many runs against the same references.
@lru_cache(maxsize=1)
def _reference_counts(references: tuple[tuple[str, ...], ...]) -> Counter[NGram]:
    orders = range(1, _NIST_ORDERS + 1)
    counts = Counter(chain.from_iterable(ngrams(words, n) for words in references for n in orders))
    counts[()] = sum(map(len, references))
    return counts


def _statistics(
    replies: Sequence[Sentence], references: Sequence[Sentence], orders: int, weight: Callable[[NGram], float]
) -> np.ndarray:
    """[pairs, 2 * orders + 1]: weighted matches by order, reply n-grams by order, reference length."""
    check_paired({"replies": len(replies), "references": len(references)})
    matches = np.zeros((len(replies), orders))
    for pair, (reply, reference) in enumerate(zip(replies, references, strict=True)):
        for order in range(orders):
            said, wanted = list(ngrams(reply, order + 1)), list(ngrams(reference, order + 1))
            shared = set(said).intersection(wanted)
            if not shared:  # Then no longer n-gram matches either.
                break
            # fsum, because the order of a set differs between processes.
            matches[pair, order] = math.fsum(weight(g) * min(said.count(g), wanted.count(g)) for g in shared)
    lengths = np.array([len(reply) for reply in replies])
    offered = np.maximum(lengths[:, None] - np.arange(orders), 0)
    return np.column_stack([matches, offered, [len(reference) for reference in references]])


def _nist(totals: np.ndarray) -> float:
    *by_order, reference_length = totals.tolist()
    matches, offered = by_order[:_NIST_ORDERS], by_order[_NIST_ORDERS:]
    if not offered[0] or not reference_length:
        return 0.0
    score = sum(matched / count for matched, count in zip(matches, offered, strict=True) if count)
    return score * math.exp(_NIST_BETA * math.log(min(offered[0] / reference_length, 1)) ** 2)


def _bleu(totals: np.ndarray) -> float:
    *by_order, reference_length = map(round, totals.tolist())
    matches, offered = by_order[:_BLEU_ORDERS], by_order[_BLEU_ORDERS:]
    return BLEU.compute_bleu(matches, offered, offered[0], reference_length, smooth_method="exp").score
