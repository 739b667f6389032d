"""The published corpora load with their known counts."""

import pytest

from rejoinder.corpora.inspection import describe
from rejoinder.corpora.loading import load_corpus


def noted(corpus, unit, *actions, reason=""):
    notes = corpus.report.notes
    return sum(n.count for n in notes if n.unit == unit and n.action in actions and reason in n.reason)


def load_balanced(path):
    """Loads a corpus, checking that whatever was read is either kept or explained."""
    corpus = load_corpus(path)
    read, splits = corpus.report.read, corpus.splits.values()
    lost = noted(corpus, "utterances", "skipped", "folded")
    assert read["utterances"] - lost == sum(len(split.speakers) for split in splits)
    change = noted(corpus, "dialogues", "added") - noted(corpus, "dialogues", "skipped")
    assert read["dialogues"] + change == sum(len(split.ids) for split in splits)
    return corpus


def test_dailydialog(real_corpora):
    facts = describe(load_balanced(real_corpora / "dailydialog"))
    counts = [(split["dialogues"], split["utterances"]) for split in facts["splits"].values()]
    assert counts == [(11_118, 87_170), (1_000, 8_069), (1_000, 7_740)]
    assert facts["labels"] == {"inform": 46_532, "question": 29_428, "directive": 17_295, "commissive": 9_724}
    assert list(facts["test_overlap"].values()) == [1_000, 149, 6_740, 1_622]


def test_cornell(real_corpora):
    corpus = load_balanced(real_corpora / "cornell")
    assert corpus.report.read == {"dialogues": 83_097, "utterances": 304_713}
    assert noted(corpus, "utterances", "skipped", reason="empty") == 267


def test_switchboard(real_corpora):
    corpus = load_balanced(real_corpora / "switchboard")
    assert (corpus.report.read["dialogues"], corpus.report.read["rows"]) == (1_155, 199_740)
    assert len(corpus.label_names["act"]) == 41


@pytest.mark.parametrize(
    ("name", "unit", "count"),
    [
        ("callhome", "utterances", 250),
        ("chat", "utterances", 158 + 46 + 38 + 8),
        ("subtitles", "cues", 1_091 + 674 + 26 + 78),
        ("opensubtitles", "sentences", 5_342),
    ],
)
def test_smaller_corpora(real_corpora, name, unit, count):
    corpus = load_balanced(real_corpora / name)
    assert corpus.report.read[unit] == count
    assert all(split.ids for split in corpus.splits.values())
    assert not {"{", "}", "[", "]", "<", ">", "♪", "\ufffd"} & set(corpus.words)
