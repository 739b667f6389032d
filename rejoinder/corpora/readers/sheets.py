"""The rows of CSV, TSV and xlsx files as strings, with the header found among any title rows."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from rejoinder.corpora import files
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.columns import header_score, no_text_column
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

Row = tuple[int, list[str]]
"""A line or row number, and the cells without surrounding space."""

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30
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
        candidates = [
            (name, f"{file.place}, sheet {name}, row", iter(rows)) for name, rows in _workbook(file)
        ]
    else:
        candidates = [("", f"{file.place}, line", _delimited(file, settings))]
    refusals = []
    for name, place, all_rows in candidates:
        rows = (row for row in all_rows if any(row[1]))
        top = list(islice(rows, _TITLE_ROWS))
        header = max(top, key=lambda row: header_score(row[1], settings), default=(1, []))
        if header_score(header[1], settings):
            report.skip("rows", "above the header", file.name, top.index(header))
            report.count("rows", top.index(header))
            yield Sheet(name, place, header, chain(top[top.index(header) + 1 :], rows))
        else:
            number, cells = max(top, key=lambda row: sum(map(bool, row[1])), default=header)
            refusals.append(no_text_column(cells, settings, f"{place} {number}"))
            report.skip("sheets", "no column of text", f"{file.name}, sheet {name}", bool(top))
    if refusals and len(refusals) == len(candidates):
        raise refusals[0]


def best_delimiter(lines: Iterable[str], settings: CorpusSettings) -> tuple[int, str]:
    """The most column names that any delimiter reveals in an opening line, and that delimiter."""
    ranked = [
        (header_score(cells, settings), len(cells), -_DELIMITERS.index(delimiter), delimiter)
        for line in lines
        for delimiter in _DELIMITERS
        for cells in [line[:10_000].split(delimiter)]
    ]
    score, _, _, delimiter = max(ranked, key=lambda rank: rank[0:3], default=(0, 0, 0, ","))
    return score, delimiter


def _delimited(file: File, settings: CorpusSettings) -> Iterator[Row]:
    lines = [line for _, line in file.lines()]
    _, delimiter = best_delimiter(islice(filter(str.strip, lines), _TITLE_ROWS), settings)
    if file.path.suffix == ".tsv" and not any(delimiter in line for line in lines[:_TITLE_ROWS]):
        delimiter = "\t"
    if delimiter == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1:
        # Programs write TSV unquoted, so a quotation mark that opens an utterance must not swallow rows.
        for number, line in enumerate(lines, 1):
            yield number, [_unquoted(cell.strip()) for cell in line.split("\t")]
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


def _workbook(file: File) -> list[tuple[str, list[Row]]]:
    import openpyxl

    content = io.BytesIO(file.data())
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(content).infolist()) > files.MAX_FILE_BYTES:
            raise RejoinderError(f"{file.place}: unpacks past the limit of {files.MAX_FILE_BYTES:,} bytes.")
        with warnings.catch_warnings(action="ignore"):
            found = []
            for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
                # Some programs declare a size far from the true one.
                sheet.reset_dimensions()
                rows = enumerate(sheet.iter_rows(values_only=True), 1)
                found.append((sheet.title, [(number, list(map(_cell, row))) for number, row in rows if row]))
            return found
    except RejoinderError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip, XML and value parsers raise.
        raise RejoinderError(f"{file.place}: is not a readable xlsx workbook: {error}.") from error


def _cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Excel stores a carriage return as this escape, which openpyxl leaves in place.
    return "" if value is None else str(value).replace("_x000D_", "").strip()
