"""A corpus keeps what was written, beside its word tokens."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rejoinder.cli.corpus import convert
from rejoinder.corpora.cleaning import clean
from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.loading import load_corpus
from rejoinder.corpora.report import Report
from rejoinder.corpora.tokeniser import is_word, tokenise
from rejoinder.settings.corpus import CorpusSettings

TABLE = """dialogue,speaker,text,act
1,Ana,"<i>Tea</i>,  Dr. Öz?",question
1,Ben,"Yes,
please.",inform
1,Ben,I ’ m 你好。,inform
2,Ana,Is &lt;b&gt; bold?,question
2,Cy,It is.,
3,Ben,Cake?,question
3,Ana,NO!,inform
"""
PIECES = st.sampled_from([*"aIΣİ你'’.-, \n\ud800", "n't", "m", "s", "<i>", "&amp;", ":D", "www.A.org"])


def test_text_keeps_its_case_and_spacing(read):
    assert read("t.csv", TABLE).written[0] == ["Tea,  Dr. Öz?", "Yes,\nplease. I ’ m 你好。"]
    assert read("t.csv", TABLE, drop_punctuation=True).written[0] == ["Tea Dr Öz", "Yes please I'm 你好"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(texts=st.lists(st.lists(PIECES, max_size=5).map("".join), max_size=4), drop=st.booleans())
def test_a_text_tokenises_to_its_tokens(texts, drop):
    dialogue = Dialogue(
        (Turn("Hi", "A"), Turn("I", "B"), *(Turn(text, "B") for text in texts)), foldable=True
    )
    (cleaned,) = clean([dialogue], CorpusSettings(drop_punctuation=drop), Report())
    reply = cleaned.turns[1]
    assert tokenise(reply.text.encode().decode()) == reply.tokens
    assert not drop or all(map(is_word, reply.tokens))


def test_converted_text_loads_unchanged(save, load, tmp_path):
    convert(str(save("t.csv", TABLE)), tmp_path / "out.jsonl")
    again = load(tmp_path / "out.jsonl")
    assert again.records == load(tmp_path / "t.csv").records
    assert ["Is <b> bold?", "It is."] in again.written


def test_selecting_dialogues(read):
    corpus = read("t.csv", TABLE).corpus
    split = corpus.splits["train"].select(np.array([0, 2]))
    assert (split.ids, split.dialogue_offsets.tolist()) == (["1", "3"], [0, 2, 4])
    assert split.texts(np.array([3, 2])) == ["NO!", "Cake?"]
    assert [corpus.words[token] for token in split.tokens[split.turn_offsets[3] :]] == ["no", "!"]
    assert [corpus.speaker_names[index] for index in split.speaker_ids] == ["Ana", "Ben", "Ben", "Ana"]
    assert split.labels["act"].tolist() == [1, 0, 1, 0]
    assert split.select(np.array([])).texts(np.arange(0)) == []
    with pytest.raises(ValueError, match="ascending"):
        split.select(np.array([1, 0]))


def test_a_corpus_knows_its_settings_and_files_and_leaves_out_our_own_output(save):
    talk = json.dumps({"turns": ["Hello.", "Hi."]})
    own = [save("c/a.jsonl", talk), save("c/b/a.jsonl", talk), save("c/b/model.json", '{"make": "Fiat"}')]
    for folder, record in (("run", {"recipe": "dialogue-acts"}), ("model", {"job": {}})):
        save(f"c/{folder}/{folder}.json", json.dumps(record))
        save(f"c/{folder}/logs/log.txt", "step 1\nstep 2\n")
    reading = CorpusSettings(split_seed=3)
    corpus = load_corpus(own[0].parent, reading)
    assert (corpus.reading, corpus.files) == (reading, tuple(own))
    assert "step" not in corpus.words
    assert load_corpus("starter").files == ()
