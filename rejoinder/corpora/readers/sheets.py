"""The rows of CSV, TSV and xlsx files as strings, with the header found among any title rows."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from rejoinder.corpora import files
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.fields import header_score, no_text_column
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

Row = tuple[int, list[str]]
"""A line or row number, and the cells without surrounding space."""

MAX_COLUMNS = 1024
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30
_EXCEL_ROWS = 1 << 20
_LIKE_DATA = re.compile(r"[\d.,:/ -]+|.*[.?!]", re.DOTALL)
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


@dataclass(frozen=True)
class Sheet:
    name: str
    """Empty for a text file."""
    place: str
    """To be followed by a row's number."""
    header: Row
    rows: Iterator[Row]


def sheets(file: File, settings: CorpusSettings, report: Report) -> Iterator[Sheet]:
    if file.path.suffix in (".xlsx", ".xlsm"):
        candidates = [(name, f"{file.place}, sheet {name}, row", rows) for name, rows in _workbook(file)]
    else:
        candidates = [("", f"{file.place}, line", _delimited(file, settings))]
    refusals = []
    for name, place, all_rows in candidates:
        rows = (row for row in all_rows if any(row[1]))
        top = list(islice(rows, _TITLE_ROWS))
        header, found = _header(top, settings)
        if found:
            report.skip("rows", "above the header", file.name, top.index(header))
            report.count("rows", top.index(header))
            yield Sheet(name, place, header, chain(top[top.index(header) + 1 :], rows))
        else:
            refusals.append(no_text_column(header[1], settings, f"{place} {header[0]}"))
            report.skip("sheets", "no column of text", f"{file.name}, sheet {name}", bool(top))
    if refusals and len(refusals) == len(candidates):
        raise refusals[0]


def _header(top: list[Row], settings: CorpusSettings) -> tuple[Row, bool]:
    """The row that names the columns, or else the first that is about as wide as the table."""
    widths = [sum(map(bool, cells)) for _, cells in top]
    tried = next((row for row, width in zip(top, widths, strict=True) if 2 * width > max(widths)), (1, []))
    best = max(top, key=lambda row: header_score(row[1], settings), default=tried)
    score = header_score(best[1], settings)
    # A row of data can hold one word such as "answer".
    is_data = score == 1 and best[0] > tried[0] and any(map(_LIKE_DATA.fullmatch, best[1]))
    return (best, True) if score and not is_data else (tried, False)


def check_size(file: File, columns: int, size: int) -> None:
    """Compressed tables store a repeated value once, so what they unpack to is counted as it is read."""
    if columns > MAX_COLUMNS:
        raise RejoinderError(f"{file.place}: has more than the limit of {MAX_COLUMNS:,} columns.")
    if size > files.MAX_FILE_BYTES:
        raise RejoinderError(f"{file.place}: unpacks past the limit of {files.MAX_FILE_BYTES:,} bytes.")


def best_delimiter(lines: Sequence[str], settings: CorpusSettings) -> tuple[int, str]:
    """The most column names that any delimiter reveals in an opening line, and that delimiter."""
    ranked = [
        (header_score(cells, settings), len(cells), -_DELIMITERS.index(delimiter), delimiter)
        for line in lines
        for delimiter in _DELIMITERS
        for cells in [line[:10_000].split(delimiter)]
    ]
    score, _, _, delimiter = max(ranked, key=lambda rank: rank[0:3], default=(0, 0, 0, ","))
    if not score:
        delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in lines))
    return score, delimiter


def _delimited(file: File, settings: CorpusSettings) -> Iterator[Row]:
    lines = [line for _, line in file.lines()]
    _, delimiter = best_delimiter(list(islice(filter(str.strip, lines), _TITLE_ROWS)), settings)
    if file.path.suffix == ".tsv" and not any(delimiter in line for line in lines[:_TITLE_ROWS]):
        delimiter = "\t"
    if delimiter == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1:
        # Programs write TSV unquoted, so a quotation mark that opens an utterance must not swallow rows.
        for number, line in enumerate(lines, 1):
            yield number, [_unquoted(cell.strip()) for cell in line.split("\t")]
        return
    if (
        delimiter == ","
        and any("_comma_" in line for line in lines[:200])
        and ("utterance_idx" in lines[0] or len({line.count(",") for line in lines if line.strip()}) == 1)
    ):
        # EmpatheticDialogues escapes commas and quotes nothing. Two splits add candidates past the header.
        for number, line in enumerate(lines, 1):
            cells = [_unquoted(cell.strip()) for cell in line.split(",")[: lines[0].count(",") + 1]]
            yield number, [cell.strip('"') if cell.count('"') == 1 else cell for cell in cells]
        return
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    start = 1
    try:
        for cells in reader:
            yield start, [cell.strip() for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise RejoinderError(
            f"{file.line(start)}: a quoted cell is not closed properly, or is too long ({error})."
        ) from error


def _unquoted(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"').strip() if match else cell


@contextmanager
def _workbook_errors(file: File) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RejoinderError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip, XML and value parsers raise.
        raise RejoinderError(f"{file.place}: is not a readable xlsx workbook: {error}.") from error


def _workbook(file: File) -> list[tuple[str, Iterator[Row]]]:
    import openpyxl

    content, size = io.BytesIO(file.data()), 0

    def rows(sheet: Any) -> Iterator[Row]:
        nonlocal size
        # Some programs declare a size far from the true one.
        sheet.reset_dimensions()
        values = sheet.iter_rows(values_only=True)
        for number in range(1, _EXCEL_ROWS + 1):
            with _workbook_errors(file):
                row = next(values, None)
            if row is None:
                return
            # A formatted cell far to the right pads its row with thousands of empty ones.
            width, beyond = len(row), row[MAX_COLUMNS:]
            if beyond and beyond.count(None) == len(beyond):
                width = max((i + 1 for i in range(MAX_COLUMNS) if row[i] is not None), default=0)
            cells = list(map(_cell, row[:width]))
            size += width + sum(map(len, cells))
            check_size(file, width, size)
            yield number, cells

    with _workbook_errors(file):
        check_size(file, 0, sum(entry.file_size for entry in zipfile.ZipFile(content).infolist()))
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        return [(sheet.title, rows(sheet)) for sheet in book.worksheets]


def _cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Excel stores a carriage return as this escape, which openpyxl leaves in place.
    return "" if value is None else str(value).replace("_x000D_", "").strip()
