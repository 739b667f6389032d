import json

import numpy as np
import pytest

from rejoinder.cli.corpus import convert, inspect
from rejoinder.corpora.loading import load_corpus
from rejoinder.corpora.writing import ModelLabels, write_corpus
from rejoinder.errors import RejoinderError

TABLE = """dialogue,split,speaker,text,act
1,train,Ana,Tea?,question
1,train,Ben,"Yes, please.",inform
1,train,\x1b[2JCy,[bold]Me too[/bold],
2,test,Ana,TEA!,question
2,test,Ben,yes please,inform
3,test,Ana,Cake?,question
3,test,Ben,yes please,inform
4,test,Ana,Alone.,inform
"""


@pytest.fixture
def table(save):
    return str(save("t.csv", TABLE))


def test_inspect_json(table, capsys):
    inspect(table, json=True)
    facts = json.loads(capsys.readouterr().out)
    assert (facts["dialogues"], facts["utterances"], facts["labels"]) == (3, 7, {"inform": 3, "question": 3})
    assert facts["read"] == {"rows": 8, "dialogues": 4, "utterances": 8}
    assert facts["test_overlap"] == {"dialogues": 2, "dialogues_in_train": 0, "pairs": 2, "pairs_in_train": 1}
    assert facts["unknown_word_rate"] == pytest.approx(2 / 8)
    assert facts["common_replies"]["yes please"] == 3


def test_inspect_prints_reasons_and_no_escapes(table, capsys):
    inspect(table)
    printed = capsys.readouterr().out
    assert "skipped 1 dialogue: fewer than two turns (such as dialogue 4)" in printed
    assert "[bold]Me too[/bold]" in printed and "Cy" in printed and "\x1b" not in printed


def test_convert_round_trips_and_never_overwrites_unasked(table, tmp_path, load):
    out = tmp_path / "out.jsonl"
    convert(table, out)
    assert load(out).records == load(table).records
    with pytest.raises(RejoinderError, match="--overwrite"):
        convert(table, out)
    convert(table, out, overwrite=True)


def test_a_failed_conversion_leaves_no_file(save, tmp_path):
    with pytest.raises(RejoinderError, match="line 1"):
        convert(str(save("bad.jsonl", "{")), tmp_path / "out.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


def test_model_labels_stay_marked(table, tmp_path, load, capsys):
    labels = ModelLabels("act", ["x", "y"], {"train": np.array([0, 1, 0]), "test": np.array([1, 1, -1, 0])})
    with (tmp_path / "labelled.jsonl").open("w", encoding="utf-8") as handle:
        assert write_corpus(load_corpus(table), handle, labels) == 3
    convert(str(tmp_path / "labelled.jsonl"), tmp_path / "again.jsonl")
    assert load(tmp_path / "again.jsonl").column("act") == [["x", "y", "x"], ["y", "y"], [None, "x"]]
    inspect(str(tmp_path / "again.jsonl"))
    assert "Labels: act (model-labelled)" in capsys.readouterr().out
