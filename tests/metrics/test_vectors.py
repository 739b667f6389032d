import gzip
import os
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cosine

from rejoinder.errors import RejoinderError
from rejoinder.metrics import vectors as module
from rejoinder.metrics.vectors import fit_vectors, read_vectors

GLOVE = (
    "Cat 9 9\ncat 1 2\nCAT 8 8\nOslo 3 4\nOSLO 7 7\ncat . . 6 6\nno\u00a0break 5 5\ncafé -1e-1 .5\ndog 0 1\n"
)


def entries(vectors):
    return {word: pytest.approx(vectors.table[row].tolist()) for word, row in vectors.index.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glove.txt", GLOVE.encode()),
        ("windows.txt", GLOVE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("fast.vec", ("10 2\n" + GLOVE.replace("\n", " \n")).encode() + b"cut\xc3 1 1 \n\n"),
        ("fast.vec.gz", gzip.compress(f"9 2\n{GLOVE}".encode())),
    ],
    ids=["glove", "windows", "fasttext", "gzip"],
)
def test_keeps_needed_words_and_prefers_lower_case(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    vectors = read_vectors(tmp_path / name, {"cat", "oslo", "Café", "absent"})
    assert entries(vectors) == {"cat": [1, 2], "oslo": [3, 4], "café": [-0.1, 0.5]}
    assert name in vectors.description
    assert "3 of 4 words" in vectors.description


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"cat 1 2\ndog 1", "line 2: found 1 values instead of 2"),
        ("long.vec", b"1 2\ncat 1 2 3", "line 2: found 3 values instead of 2"),
        ("word.txt", b"dog 1 2\ncat 1 x", "line 2: .* numbers"),
        ("nan.txt", b"dog 1 2\ncat 1 nan", "line 2: .* not finite"),
        ("tabs.txt", b"cat\t1\t2", "line 1: .* separated by spaces"),
        ("model.bin", bytes(range(128, 256)), "line 1"),
        ("other.txt", b"dog 1 2", "none of the 1 words"),
        ("empty.txt", b"", "none of the 1 words"),
        ("plain.gz", b"cat 1 2", "Not a gzipped file"),
        ("cut.gz", gzip.compress(GLOVE.encode(), mtime=0)[:-12], "ended before"),
        ("missing.txt", None, "No such file"),
    ],
)
def test_errors_name_the_place(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(RejoinderError, match=f"{name}.*{message}"):
        read_vectors(tmp_path / name, {"cat"})


@pytest.mark.skipif("REJOINDER_TEST_DATA" not in os.environ, reason="needs REJOINDER_TEST_DATA")
@pytest.mark.parametrize(("name", "header"), [("lee_fasttext.vec", 1), ("test_glove.txt", 0)])
def test_real_files(name, header):
    path = Path(os.environ["REJOINDER_TEST_DATA"], "vectors", name)
    lines = [line.split() for line in path.read_text(encoding="utf-8").splitlines()[header:]]
    expected = {word: list(map(float, numbers)) for word, *numbers in lines if word == word.lower()}
    assert entries(read_vectors(path, set(expected))) == expected


def fitted(turns, words):
    tokens = np.array([word for turn in turns for word in turn], dtype=np.uint16)
    return fit_vectors(tokens, np.cumsum([0, *map(len, turns)]), words)


@pytest.mark.parametrize("block", [7, 10_000])
def test_fitting_matches_a_dense_calculation_at_any_block_size(monkeypatch, block):
    monkeypatch.setattr(module, "_BLOCK_TOKENS", block)
    rng = np.random.default_rng(0)
    turns = [rng.integers(15, size=rng.integers(12)) for _ in range(40)]
    counts = np.zeros((15, 15))
    for turn in turns:
        for i, j in permutations(range(len(turn)), 2):
            counts[turn[i], turn[j]] += abs(i - j) <= 5
    contexts = counts.sum(axis=0) ** 0.75
    ratios = counts / counts.sum(axis=1, keepdims=True) / (contexts / contexts.sum())
    left, values, _ = np.linalg.svd(np.log(np.maximum(ratios, 1)))
    table = fitted(turns, list("abcdefghijklmno")).table
    # Dot products do not depend on the arbitrary signs of singular vectors.
    np.testing.assert_allclose(table @ table.T, left * values @ left.T, atol=1e-5)


def test_truncated_vectors_are_repeatable_and_group_words_by_their_company():
    rng = np.random.default_rng(0)
    turns = [30 * (turn % 8) + rng.integers(30, size=8) for turn in range(2000)]
    words = [f"w{word}" for word in range(240)]
    vectors = fitted(turns, words)
    assert vectors.table.shape == (240, 100)
    np.testing.assert_array_equal(vectors.table, fitted(turns, words).table)
    first, same_topic, other_topic = (vectors.table[vectors.index[word]] for word in ("w0", "w1", "w30"))
    assert cosine(first, same_topic) < 0.5 < cosine(first, other_topic)


@pytest.mark.parametrize(("turns", "known"), [([], ""), ([[0], [1]], ""), ([[0, 1], [2]], "ab")])
def test_tiny_corpora_give_vectors_to_words_with_neighbours(turns, known):
    assert list(fitted(turns, list("abc")).index) == list(known)
