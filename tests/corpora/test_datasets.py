"""Hugging Face data sets, from local folders and from memory, and lists of dialogues."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from rejoinder.corpora.loading import is_local, load_corpus
from rejoinder.errors import RejoinderError

PAIRS = [{"prompt": f"Number {n}?", "completion": "Yes."} for n in range(20)]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def sizes(corpus):
    return [len(split.ids) for split in corpus.splits.values()]


def test_a_lone_split_is_divided_like_the_same_file(datasets, save):
    path = save("set/train.jsonl", "\n".join(map(json.dumps, PAIRS)))
    sources = [path, PAIRS, datasets.Dataset.from_list(PAIRS), f"hf:{path.parent}"]
    corpora = [load_corpus(source) for source in sources]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert sizes(corpora[-1]) == [16, 2, 2]
    assert [is_local(source) for source in [*sources, str(path), "starter"]] == [1, 0, 0, 0, 1, 0]
    save("set/train.jsonl", "\n".join(map(json.dumps, PAIRS[:10])))
    assert sizes(load_corpus(sources[-1])) == [8, 1, 1]


def test_named_splits_stand_and_a_saved_set_loads_again_by_its_name(datasets, tmp_path, monkeypatch):
    whole = datasets.Dataset.from_list(PAIRS)
    parts = datasets.DatasetDict(train_sft=whole.select(range(5)), test_sft=whole.select([9, 7]))
    parts.save_to_disk(tmp_path / "saved")
    monkeypatch.setenv("HOME", str(tmp_path))
    saved = load_corpus("hf:~/saved")
    assert sizes(saved) == [5, 0, 2]
    assert saved.fingerprint == load_corpus(parts).fingerprint == load_corpus(saved.name).fingerprint
    assert tmp_path / "saved/dataset_dict.json" in saved.files


def test_class_labels_get_their_names_and_turns_may_come_by_column(datasets, load):
    acts = datasets.List(datasets.ClassLabel(names=["inform", "question"]))
    daily = datasets.Dataset.from_dict({"dialog": [["Tea?", "Yes."]], "act": [[1, 0]]}).cast_column(
        "act", acts
    )
    assert load(daily).column("act") == [["question", "inform"]]
    woz = datasets.Dataset.from_list([{"turns": {"speaker": [0, 1], "utterance": ["Tea?", "Yes."]}}])
    assert load(woz).written == [["Tea?", "Yes."]]


def test_a_loading_script_is_never_run(datasets, save, tmp_path):
    script = save("talks/talks.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(RejoinderError, match=r"hf:.*talks: cannot be loaded"):
        load_corpus(f"hf:{script.parent}")
    assert not (tmp_path / "ran").exists()


def test_without_the_library_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(RejoinderError, match=r"rejoinder\[datasets\]"):
        load_corpus("hf:someone/talks")


def test_lists_may_hold_tuples_and_arrays(load):
    assert load([("Tea?", "Yes."), {"turns": np.array(["Cake?", "No."])}]).written == [
        ["Tea?", "Yes."],
        ["Cake?", "No."],
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["Tea?", "Yes."], "item 1: a dialogue must be an object or a list"),
        ([["Tea?", Path()]], "item 1: holds something other than JSON data"),
        ({"turns": ["Tea?", "Yes."]}, "not a dict"),
        (None, "not a NoneType"),
        ("hf:", "needs the name of a data set"),
        ([], "holds no dialogue"),
    ],
)
def test_other_values_are_named(source, message):
    with pytest.raises(RejoinderError, match=message):
        load_corpus(source)
