"""Recognises each file's format and hands it to its reader."""

from collections.abc import Iterator, Sequence

from rejoinder.corpora.dialogue import Dialogue
from rejoinder.corpora.files import File
from rejoinder.corpora.readers import dailydialog, dialogues
from rejoinder.corpora.report import Report
from rejoinder.settings.corpus import CorpusSettings


def read_dialogues(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    if any(dailydialog.TEXT_NAME.fullmatch(f.path.name) or f.path.name == "valid.json" for f in files):
        yield from dailydialog.read(files, settings, report)
        return
    for file in files:
        yield from dialogues.read(file, settings, report)
