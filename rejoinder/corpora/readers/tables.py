"""Reads the files that hold records: each container gives tables, and `records` says what they mean."""

from collections.abc import Iterator

from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue
from rejoinder.corpora.files import File
from rejoinder.corpora.readers import records
from rejoinder.corpora.readers.arrow import parquet_table
from rejoinder.corpora.readers.fields import Record, plain
from rejoinder.corpora.readers.json_files import json_table
from rejoinder.corpora.readers.sheets import Sheet, sheets
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_json(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    if file.path.suffix == ".parquet":
        return read(file, settings, report)
    return records.read(json_table(file), settings, report)


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    if file.path.suffix in (".parquet", *JSON_SUFFIXES):
        table = parquet_table(file) if file.path.suffix == ".parquet" else json_table(file)
        yield from records.read(table, settings, report)
        return
    for sheet in sheets(file, settings, report):
        split = SPLIT_SPELLINGS.get(sheet.name.lower())
        yield from records.read(
            records.Table(sheet.place, _rows(sheet, report), split, sheet.header), settings, report
        )


def _rows(sheet: Sheet, report: Report) -> Iterator[tuple[int, Record]]:
    header = sheet.header[1]
    keys = list(map(plain, header))
    for number, cells in sheet.rows:
        report.count("rows")
        if len(cells) > len(header) and any(cells[len(header) :]):
            raise RejoinderError(
                f"{sheet.place} {number}: has {len(cells)} cells under a header of {len(header)}. "
                "Text that holds the delimiter must be in quotation marks."
            )
        if cells == header:
            report.skip_row("the header again", f"{sheet.place} {number}")
        else:
            yield number, {key: cell for key, cell in zip(keys, cells, strict=False) if key and cell}
