import numpy as np
import pytest
from scipy.spatial.distance import cdist, cosine

from rejoinder.errors import RejoinderError
from rejoinder.metrics.embedding import embedding_scores
from rejoinder.metrics.vectors import WordVectors

WORDS = list("abcdefghijklmnopqrst")
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 6)).astype(np.float32)
VECTORS = WordVectors({word: row for row, word in enumerate(WORDS)}, TABLE, "random")


def by_definition(reply, reference):
    a, b = (TABLE[[WORDS.index(word) for word in sentence]] for sentence in (reply, reference))
    similar = 1 - cdist(a, b, "cosine")
    return {
        "average": 1 - cosine(a.sum(axis=0), b.sum(axis=0)),
        "greedy": (similar.max(axis=0).mean() + similar.max(axis=1).mean()) / 2,
        "extrema": 1 - cosine(*([max(column, key=abs) for column in side.T] for side in (a, b))),
    }


def test_every_pair_of_a_ragged_batch_scores_as_defined():
    rng = np.random.default_rng(1)
    replies, references = ([list(rng.choice(WORDS, rng.integers(1, 12))) for _ in range(100)] for _ in "ab")
    scores = embedding_scores(replies, references, VECTORS)
    for pair in range(100):
        found = {name: measure.subset([pair]).value for name, measure in scores.items()}
        assert found == pytest.approx(by_definition(replies[pair], references[pair]), abs=1e-5)


def test_unknown_words_are_passed_over_and_nonsense_scores_zero():
    scores = embedding_scores([["A", "xyz"], ["xyz"], []], [["a"]] * 3, VECTORS)
    assert [measure.value for measure in scores.values()] == pytest.approx([1 / 3] * 3)


def test_a_zero_vector_scores_zero():
    vectors = WordVectors({"a": 0}, np.zeros((1, 3), dtype=np.float32), "zero")
    assert [measure.value for measure in embedding_scores([["a"]], [["a"]], vectors).values()] == [0, 0, 0]


def test_unpaired_replies_are_refused():
    with pytest.raises(RejoinderError, match="1 replies and 0 references"):
        embedding_scores([["a"]], [], VECTORS)
