import pytest

from rejoinder.errors import RejoinderError
from rejoinder.metrics.diversity import commonest_share, distinct, reuse


def split(*texts):
    return [text.split() for text in texts]


def test_distinct_divides_by_tokens_and_never_spans_replies():
    replies = split("a b a b", "b c", "d")
    assert distinct(replies, 1) == 4 / 7
    assert distinct(replies, 2) == 3 / 7
    assert distinct([[]], 2) == 0
    with pytest.raises(RejoinderError, match="not 0"):
        distinct(replies, 0)


def test_commonest_share():
    assert commonest_share(split("no", "i see", "i see", "ok")) == (("i", "see"), 0.5)
    assert commonest_share([]) == ((), 0)


def test_reuse_counts_other_dialogues_only_and_ignores_punctuation():
    measure = reuse([split("i see .", "again", "again"), split("i see !", "new"), []])
    assert measure.value == 2 / 5
    assert [measure.subset([dialogue]).value for dialogue in range(3)] == [1 / 3, 1 / 2, 0]
    assert reuse([]).value is None
