import pytest
import sacrebleu
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nltk.translate.nist_score import corpus_nist

from rejoinder.errors import RejoinderError
from rejoinder.metrics.overlap import bleu, nist

sentences = st.lists(st.sampled_from(["a", "b", "c", "?"]), max_size=9)
pairs = st.lists(st.tuples(sentences, sentences), max_size=6)
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@quick
@given(pairs)
def test_nist_matches_nltk(pairs):
    replies, references = zip(*pairs, (list("abcabc"), list("cabcab")), strict=True)
    expected = corpus_nist([[reference] for reference in references], replies, n=5)
    assert nist(replies, references).value == pytest.approx(expected)


def test_nist_is_defined_for_a_collapsed_policy():
    replies, references = [["i", "see"], ["no"]], [["i", "see", "i", "do"], ["no", "way"]]
    expected = corpus_nist([[reference] for reference in references], replies, n=2)
    assert nist(replies, references).value == pytest.approx(expected)
    assert nist([[], []], references).value == 0


@quick
@given(pairs.filter(len))
@example([(list("abcabc"), list("abcabc"))])
@example([(list("abcab"), list("abcacbb")), ([], ["a"])])
def test_bleu_and_its_subsets_match_sacrebleu(pairs):
    measure = bleu(*zip(*pairs, strict=True))
    for kept in (len(pairs), 1):
        replies, references = ([" ".join(pair[side]) for pair in pairs[:kept]] for side in (0, 1))
        expected = sacrebleu.corpus_bleu(replies, [references], tokenize="none").score
        assert measure.subset(range(kept)).value == pytest.approx(expected)


@pytest.mark.parametrize("metric", [nist, bleu])
def test_no_pairs_and_unpaired_replies(metric):
    assert metric([], []).value is None
    with pytest.raises(RejoinderError, match="2 replies and 1 references"):
        metric([["a"], ["b"]], [["a"]])
