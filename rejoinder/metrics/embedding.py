"""Embedding average, greedy matching and vector extrema (Liu et al. 2016)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rejoinder.metrics.measure import Measure, check_paired, mean_of
from rejoinder.metrics.ngrams import Sentence
from rejoinder.metrics.vectors import WordVectors

_BATCH_PAIRS = 32


def embedding_scores(
    replies: Sequence[Sentence], references: Sequence[Sentence], vectors: WordVectors
) -> dict[str, Measure]:
    """Words without a vector are passed over.

    A pair with no known word on one side scores 0: leaving it out would favour a model that talks nonsense.
    """
    check_paired({"replies": len(replies), "references": len(references)})
    said, wanted = _rows(replies, vectors), _rows(references, vectors)
    norms = np.linalg.norm(vectors.table, axis=1)
    scorable = [pair for pair in range(len(said)) if said[pair] and wanted[pair]]
    # Pairs of like lengths on both sides share a batch, so that little of it is padding.
    scorable.sort(key=lambda pair: (len(said[pair]) // 4, len(wanted[pair])))
    scores = {name: np.zeros(len(said)) for name in ("average", "greedy", "extrema")}
    for start in range(0, len(scorable), _BATCH_PAIRS):
        pairs = scorable[start : start + _BATCH_PAIRS]
        a, b = (_batch([side[pair] for pair in pairs], vectors.table, norms) for side in (said, wanted))
        scores["average"][pairs] = _cosine(a.mean(), b.mean())
        scores["greedy"][pairs] = _greedy(a, b)
        scores["extrema"][pairs] = _cosine(a.extrema(), b.extrema())
    return {name: mean_of(values) for name, values in scores.items()}


@dataclass(frozen=True)
class _Batch:
    """Sentences padded with their own first word, which changes no maximum and has no weight in a mean."""

    vectors: np.ndarray  # [sentences, words, dimensions]
    norms: np.ndarray  # [sentences, words]
    weights: np.ndarray  # [sentences, words]

    def mean(self) -> np.ndarray:
        return (self.weights[:, None] @ self.vectors)[:, 0]

    def extrema(self) -> np.ndarray:
        highest, lowest = self.vectors.max(axis=1), self.vectors.min(axis=1)
        return np.where(highest > -lowest, highest, lowest)


def _rows(sentences: Sequence[Sentence], vectors: WordVectors) -> list[list[int]]:
    index = vectors.index
    return [[index[word] for word in map(str.lower, sentence) if word in index] for sentence in sentences]


def _batch(sentences: list[list[int]], table: np.ndarray, norms: np.ndarray) -> _Batch:
    lengths = np.array([[len(sentence)] for sentence in sentences])
    longest = int(lengths.max())
    rows = np.array([sentence + sentence[:1] * (longest - len(sentence)) for sentence in sentences])
    return _Batch(table[rows], norms[rows], ((np.arange(longest) < lengths) / lengths).astype(table.dtype))


def _greedy(a: _Batch, b: _Batch) -> np.ndarray:
    cosines = _divide(a.vectors @ b.vectors.transpose(0, 2, 1), a.norms[:, :, None] * b.norms[:, None])
    return ((cosines.max(axis=2) * a.weights).sum(axis=1) + (cosines.max(axis=1) * b.weights).sum(axis=1)) / 2


def _cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _divide((a * b).sum(axis=1), np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))


def _divide(products: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Zero where a vector is."""
    return products / np.where(norms > 0, norms, 1)
