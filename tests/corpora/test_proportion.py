"""A small file never takes much memory: it loads in proportion, or is refused with the limit."""

import tracemalloc

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from rejoinder.corpora import files
from rejoinder.corpora.loading import load_corpus
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings


def with_peak(source):
    tracemalloc.start()
    try:
        return load_corpus(source), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def workbook(path, rows, far=None):
    book = openpyxl.Workbook()
    for number, row in enumerate(rows, 1):
        book.active.append(row)
        if far is not None:
            cell = book.active.cell(number, 16_384, far or None)
            cell.number_format = "0.00"
    book.save(path)
    return path


def test_many_distinct_keys():
    records = [{"turns": [{"text": f"Tea {n}?", f"key{n}": "x"}, "Yes."]} for n in range(2000)]
    records[-1]["turns"][0]["act"] = "question"
    corpus, peak = with_peak(records)
    assert peak < 15e6
    assert len(corpus.label_names) == 64 and "act" in corpus.label_names
    assert list(load_corpus(records, CorpusSettings(label="key1500")).label_names) == ["key1500"]


def test_a_workbook_that_is_formatted_or_filled_to_its_last_column(tmp_path):
    rows = [["text"], *([f"Line {n}."] for n in range(300))]
    corpus, peak = with_peak(workbook(tmp_path / "a.xlsx", rows, far=""))
    assert corpus.report.read["rows"] == 300 and peak < 15e6
    with pytest.raises(RejoinderError, match="limit of 1,024 columns"):
        load_corpus(workbook(tmp_path / "b.xlsx", rows, far="x"))


def test_a_value_that_parquet_stores_once_counts_for_every_row(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["tea " * 250] * 500}), tmp_path / "a.parquet")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(RejoinderError, match="unpacks past the limit of 100,000 bytes"):
        load_corpus(tmp_path / "a.parquet")


def test_a_long_post_is_not_repeated_for_every_reply(load):
    posts = [{"id": n, "parent_id": 0, "text": f"No {n}."} for n in range(1, 400)]
    loaded = load([{"id": 0, "text": "tea" * 10_000}, *posts])
    assert 100 < len(loaded.records) < 120
    assert loaded.noted("skipped", "lines", "limit of 100 times") == 399 - len(loaded.records)
