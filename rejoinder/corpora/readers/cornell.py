"""The Cornell Movie-Dialogs Corpus as first published: movie_lines.txt with movie_conversations.txt."""

import re
from collections.abc import Iterator, Sequence

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

NAMES = ("movie_lines.txt", "movie_conversations.txt")
_SEPARATOR = "+++$+++"


def read(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    lines_file, conversations_file = (_find(files, name) for name in NAMES)
    lines = {row[0]: Turn(row[4], row[3] or row[1]) for _, row in _rows(lines_file, 5)}
    report.count("lines", len(lines))
    unused = set(lines)
    for index, (number, row) in enumerate(_rows(conversations_file, 4), 1):
        names = re.findall(r"\w+", row[3])
        if missing := [name for name in names if name not in lines]:
            place = conversations_file.line(number)
            raise RejoinderError(f"{place}: names the line {missing[0]}, which {lines_file.name} lacks.")
        unused.difference_update(names)
        yield Dialogue(tuple(lines[name] for name in names), str(index), source=row[2])
    report.skip("lines", "in no conversation", min(unused, default=""), len(unused))


def _find(files: Sequence[File], name: str) -> File:
    for file in files:
        if file.path.name == name:
            return file
    raise RejoinderError(f"{files[0].place}: the Cornell corpus needs {name} in the same folder.")


def _rows(file: File, width: int) -> Iterator[tuple[int, list[str]]]:
    for number, line in file.lines():
        if line.strip():
            row = [field.strip() for field in line.split(_SEPARATOR, width - 1)]
            if len(row) != width:
                raise RejoinderError(f"{file.line(number)}: expected {width} fields between {_SEPARATOR}.")
            yield number, row
