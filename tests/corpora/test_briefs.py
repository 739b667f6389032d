"""Briefs, speakers' names and context-only turns reach a split, and survive the cache and `convert`."""

import json

import numpy as np

from rejoinder.cli.corpus import convert, inspect

SALE = {
    "briefs": {"buyer": "Pay at most 5.", "seller": "Ask for 9."},
    "scenario": {"counts": [1, 4, 1], "values": {"buyer": [0, 2, 2]}},
    "turns": [
        {"speaker": "buyer", "text": "Four?"},
        {"speaker": "seller", "text": "Ninety.", "weight": 0},
        {"speaker": "porter", "text": "He means nine."},
    ],
    "chosen": {"buyer": "price=4", "seller": "price=9"},
    "rewards": {"buyer": 0, "seller": 0},
    "figures": {"agreed": 0},
    "stop": "finished",
}
TALKS = json.dumps({"turns": ["Tea?", "Please."]}) + "\n" + json.dumps(SALE)


def test_a_split_gives_briefs_names_and_the_replies_to_learn(read):
    split = read("a.jsonl", TALKS).corpus.splits["train"]
    assert split.briefs(np.array([3, 0, 2, 4])) == ["Ask for 9.", "", "Pay at most 5.", ""]
    assert split.speaker_names(np.array([1, 4])) == ["B", "porter"]
    assert split.replies().tolist() == [1, 4]
    sale = split.select(np.array([1]))
    assert (sale.briefs(np.array([0])), sale.replies().tolist()) == (["Pay at most 5."], [2])


def test_convert_keeps_briefs_and_weights(save, load, tmp_path):
    convert(str(save("a.jsonl", TALKS)), tmp_path / "out.jsonl")
    again = load(tmp_path / "out.jsonl")
    assert again.records[1]["briefs"] == SALE["briefs"]
    assert again.corpus.fingerprint == load(tmp_path / "a.jsonl").corpus.fingerprint


def test_inspect_shows_them(save, capsys):
    inspect(str(save("a.jsonl", TALKS)))
    printed = capsys.readouterr().out
    assert "(brief of seller: Ask for 9.)" in printed and "seller (context only): Ninety." in printed


def test_briefs_and_weights_change_the_fingerprint(read):
    edits = [TALKS, TALKS.replace("for 9", "for 8"), TALKS.replace('"weight": 0', '"weight": 1')]
    assert len({read("a.jsonl", content).corpus.fingerprint for content in edits}) == 3


def test_a_corpus_without_them_keeps_the_fingerprint_that_stored_models_hold(read):
    turns = [{"text": "Tea?", "Mood": "Calm"}, {"text": "Please.", "act": "Inform"}]
    assert (
        read("a.jsonl", json.dumps({"turns": turns})).corpus.fingerprint == "462a725aec3624e3e8f1492ac372a6bd"
    )
