import os
from pathlib import Path

import pytest

from rejoinder.corpora.loading import load_corpus
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.corpora.writing import dialogue_records
from rejoinder.settings.corpus import CorpusSettings


class Loaded:
    """A corpus, with its dialogues as a dialogue file would hold them."""

    def __init__(self, path, **settings):
        self.corpus = load_corpus(path, CorpusSettings(**settings))
        self.records = [r for split in self.corpus.splits for r in dialogue_records(self.corpus, split)]
        self.written = self.column("text")
        self.texts = [[" ".join(tokenise(text)) for text in turns] for turns in self.written]

    def column(self, key):
        return [[turn.get(key) for turn in record["turns"]] for record in self.records]

    def noted(self, action, unit, reason=""):
        notes = self.corpus.report.notes
        return sum(n.count for n in notes if (n.action, n.unit) == (action, unit) and reason in n.reason)


@pytest.fixture(autouse=True)
def corpus_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("REJOINDER_CACHE", str(folder))
    return folder


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def load():
    return Loaded


@pytest.fixture
def read(save):
    """Saves and loads one file with nothing held out, so that dialogues keep their order."""
    return lambda name, content, **settings: Loaded(save(name, content), held_out_share=0, **settings)


@pytest.fixture
def real_corpora():
    if not os.environ.get("REJOINDER_TEST_DATA"):
        pytest.skip("set REJOINDER_TEST_DATA to the folder of real corpora")
    return Path(os.environ["REJOINDER_TEST_DATA"])
