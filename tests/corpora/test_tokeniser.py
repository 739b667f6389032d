import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rejoinder.corpora.tokeniser import detokenise, is_word, tokenise

PIECES = [*"'’.,:/-_@<>!?\" ", "i", "m", "n", "t", "s", "n't", "do", "1", "20", "www.", "http://", ".com"]
PIECES += ["é", "e\u0301", "你", "👍", "\u200d", "\ufe0f", "İ", "ß", "…", "<s>", "</s>", "<unk>", ":)", "\n"]
TEXT = st.text() | st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


@pytest.mark.parametrize("spelling", ["I ’ m", "I ' m", "I’m", "I'm", "I 'm", "i`m", "I' M"])
def test_spellings_of_a_contraction_agree(spelling):
    assert tokenise(f"{spelling} in") == ["i'm", "in"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We ca n't , we do n ’ t", "we can't , we don't"),
        ("All right.But not this time.that is all", "all right . but not this time . that is all"),
        ("my sisters ’ dog at six o ’ clock", "my sisters ' dog at six o'clock"),
        ("the letter ' T ' again", "the letter ' t ' again"),
        ("$1,250.75 by 8:15, part-time", "$ 1,250.75 by 8:15 , part-time"),
        (
            "See https://example.org/a_b?c=1&d=2, or a.b@example.com.",
            "see https://example.org/a_b?c=1&d=2 , or a.b@example.com .",
        ),
        ("Cafe\u0301 Ñandú Привет नमस्ते", "café ñandú привет नमस्ते"),
        ("great👩‍🚀👍🏽🇳🇴 :)", "great 👩‍🚀 👍🏽 🇳🇴 :)"),
        ("我很好。コーヒーをok", "我 很 好 。 コ ー ヒ ー を ok"),
        ("well…no.. wait---", "well ... no ... wait --"),
        ("<unk> </s>", "< unk > < / s >"),
    ],
)
def test_tokens(text, expected):
    assert tokenise(text) == expected.split()


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(TEXT)
@example("ohttp://www..com")
def test_tokens_are_stable_and_never_special(text):
    tokens = tokenise(text)
    assert tokenise(" ".join(tokens)) == tokens
    assert all(token.split() == [token] for token in tokens)
    assert not {"<pad>", "<unk>", "<s>", "</s>"} & set(tokens)


@settings(derandomize=True, deadline=None)
@given(st.text("abcxyzéж你 019.,'-!"))
def test_no_letter_is_lost(text):
    assert [*filter(str.isalnum, "".join(tokenise(text)))] == [*filter(str.isalnum, text)]


@pytest.mark.parametrize(
    "text",
    [
        "Yes, I'm sure. Are you? I think so!",
        'She said "not now" (twice), at 9 p.m. on my parents\' boat.',
        "It costs $20, or 5% more... ask at https://example.org/help.",
        "你好，世界。",
    ],
)
def test_readable_text_comes_back(text):
    assert detokenise(tokenise(text)) == text


def test_stops_in_a_row_do_not_become_an_ellipsis():
    assert tokenise(detokenise(["no", ".", ".", "..."])) == ["no", ".", ".", "..."]


def test_words_are_told_from_punctuation():
    assert all(map(is_word, ["i'm", "3", "你", "👍", "www.example.org"]))
    assert not any(map(is_word, [".", "...", "'", "--", "。", "$", ":)"]))


@pytest.mark.parametrize("unit", ["a.", "a-", "a@", "'", "www.", "1,"])
def test_long_unbroken_text_is_quick(unit):
    start = time.process_time()
    tokenise(unit * 20_000)
    assert time.process_time() - start < 2
