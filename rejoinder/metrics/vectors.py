"""Word vectors for the embedding scores: a user's file, or fitted to the training corpus.

Neither kind depends on the model under test.
"""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from rejoinder.errors import RejoinderError

_FASTTEXT_HEADER = re.compile(r"[0-9]+ ([0-9]+)")
_NUMBER = re.compile(r"[-+]?\.?[0-9][-+.0-9eE]*")
_FORMAT = "Expected fastText .vec or GloVe text: a word and its numbers on each line, separated by spaces."

_DIMENSIONS = 100
_WINDOW = 5
_CONTEXT_SMOOTHING = 0.75
_CONTEXT_WORDS = 5000
_BLOCK_TOKENS = 1 << 19


@dataclass(frozen=True, eq=False)
class WordVectors:
    index: Mapping[str, int]
    """From a lower-case word to its row."""
    table: np.ndarray
    """[words, dimensions]"""
    description: str
    """Which vectors these are, to print beside the scores."""


def read_vectors(path: Path, needed: set[str]) -> WordVectors:
    """Stream a fastText or GloVe text file, gzipped or not, and keep the needed words.

    Case is ignored. A word's lower-case entry is preferred, and otherwise its first.
    """
    path = Path(path)
    wanted = {word.lower() for word in needed}
    found: dict[str, np.ndarray] = {}
    exact: set[str] = set()
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Published files hold a few words cut in mid-character; replaced, they match nothing.
        with opener(path, "rt", encoding="utf-8-sig", errors="replace", newline="\n") as lines:
            for place, word, numbers in _entries(lines, path):
                key = word.lower()
                if key in wanted and key not in exact and (word == key or key not in found):
                    found[key] = _vector(numbers, place)
                    if word == key:
                        exact.add(key)
    except (OSError, EOFError, zlib.error) as error:
        raise RejoinderError(f"Cannot read word vectors from {path}: {error}") from error
    if not found:
        raise RejoinderError(f"{path} has a vector for none of the {len(wanted)} words needed. {_FORMAT}")
    table = np.stack(list(found.values()))
    description = f"{path.name} ({table.shape[1]} dimensions; has {len(found):,} of {len(wanted):,} words)"
    return WordVectors({word: row for row, word in enumerate(found)}, table, description)


def _entries(lines: Iterable[str], path: Path) -> Iterator[tuple[str, str, str]]:
    """Each entry's place, word and unparsed numbers, once its width is checked."""
    width = 0
    for number, raw in enumerate(lines, start=1):
        line, place = raw.rstrip(" \r\n"), f"{path}, line {number}"
        if not line:
            continue
        if not width and (header := _FASTTEXT_HEADER.fullmatch(line)):
            width = int(header[1])
            continue
        word, _, numbers = line.partition(" ")
        fields = line.count(" ")
        if not width:
            width = len(_vector(numbers, place))
        if fields == width:
            yield place, word, numbers
        # GloVe has a few "words" that hold spaces. No token does, so those are passed over.
        elif fields < width or _NUMBER.fullmatch(numbers.partition(" ")[0]):
            raise RejoinderError(f"{place}: found {fields} values instead of {width}. {_FORMAT}")


def _vector(numbers: str, place: str) -> np.ndarray:
    try:
        vector = np.array(numbers.split(" "), dtype=np.float32)
    except ValueError as error:
        raise RejoinderError(f"{place}: the word is not followed by numbers alone. {_FORMAT}") from error
    if not np.isfinite(vector).all():
        raise RejoinderError(f"{place}: the vector holds a value that is not finite.")
    return vector


def fit_vectors(tokens: np.ndarray, turn_offsets: np.ndarray, words: Sequence[str]) -> WordVectors:
    """Positive PMI of words that are near each other in a turn, reduced by a truncated SVD.

    `tokens` are flat ids into `words`, and `turn_offsets` is where each turn starts. A word that never has
    a neighbour gets no vector.
    """
    association = _positive_pmi(_neighbour_counts(tokens, turn_offsets, len(words)))
    known = np.flatnonzero(association.sum(axis=1))
    table = _reduced(association[known]) if len(known) else np.zeros((0, 1), dtype=np.float32)
    description = f"fitted to the training corpus (PPMI and SVD, {table.shape[1]} dimensions)"
    return WordVectors(
        {words[word].lower(): row for row, word in enumerate(known.tolist())}, table, description
    )


def _neighbour_counts(tokens: np.ndarray, turn_offsets: np.ndarray, words: int) -> sparse.csr_array:
    """[words, contexts]. Only the commonest words are contexts, which bounds the matrix."""
    counts = sparse.csr_array((words, words))
    for start in range(0, len(tokens), _BLOCK_TOKENS):
        block = tokens[start : start + _BLOCK_TOKENS + _WINDOW].astype(np.int32)
        turns = np.searchsorted(turn_offsets, start + np.arange(len(block)), side="right")
        for gap in range(1, _WINDOW + 1):
            left = np.flatnonzero((turns[:-gap] == turns[gap:])[:_BLOCK_TOKENS])
            counts += sparse.csr_array((np.ones(len(left)), (block[left], block[left + gap])), counts.shape)
    counts = counts + counts.T
    return counts[:, np.argsort(-counts.sum(axis=0), kind="stable")[:_CONTEXT_WORDS]]


def _positive_pmi(counts: sparse.csr_array) -> sparse.csr_array:
    cells = counts.tocoo()
    # Smoothing keeps rare contexts from getting the highest scores.
    contexts = counts.sum(axis=0) ** _CONTEXT_SMOOTHING
    pmi = np.log(cells.data / counts.sum(axis=1)[cells.row] * contexts.sum() / contexts[cells.col])
    positive = pmi > 0
    return sparse.csr_array((pmi[positive], (cells.row[positive], cells.col[positive])), counts.shape)


def _reduced(matrix: sparse.csr_array) -> np.ndarray:
    """U sqrt(S), by seeded subspace iteration, which unlike ARPACK takes a matrix of any size."""
    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], _DIMENSIONS + 20))
    for _ in range(4):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    left, values, _ = np.linalg.svd(matrix @ basis, full_matrices=False)
    return (left * np.sqrt(values))[:, :_DIMENSIONS].astype(np.float32)
