"""Rejoinder's own format: one `{"turns": [...]}` a line."""

from collections.abc import Iterator

from rejoinder.corpora.dialogue import Dialogue, Turn, split_named
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.records import records, scalar
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    for place, number, record in records(file):
        if not isinstance(record, dict) or not isinstance(record.get("turns"), list):
            raise RejoinderError(f'{place}: a dialogue needs a "turns" list.')
        marked = record.get("model_labelled") or []
        if not isinstance(marked, list) or not all(isinstance(name, str) for name in marked):
            raise RejoinderError(f'{place}: "model_labelled" must be a list of label sets, such as ["act"].')
        yield Dialogue(
            tuple(_turn(turn, settings, place, index) for index, turn in enumerate(record["turns"], 1)),
            id=scalar(record.get("id")) or number,
            split=split_named(record.get("split"), place),
            source=scalar(record.get("source")),
            model_labelled=tuple(marked),
            briefs=_briefs(record.get("briefs") or {}, place),
        )


def _briefs(briefs: object, place: str) -> dict[str, str]:
    if not isinstance(briefs, dict) or not all(isinstance(brief, str) for brief in briefs.values()):
        raise RejoinderError(f'{place}: "briefs" must give a text for each speaker.')
    return briefs


def _labels(entry: dict[str, object], label: str | None) -> dict[str, str]:
    """Every other string is a label; a whole number is one only under "act" or the key that was asked for."""
    return {
        key: name
        for key, value in entry.items()
        if key not in ("text", "speaker")
        and (isinstance(value, str) or (isinstance(value, int) and key in ("act", label)))
        and (name := scalar(value))
    }


def _turn(entry: object, settings: CorpusSettings, place: str, index: int) -> Turn:
    if isinstance(entry, str):
        return Turn(entry)
    if not isinstance(entry, dict) or not isinstance(entry.get("text"), str):
        raise RejoinderError(f'{place}: turn {index} must be a string, or an object with a "text" string.')
    labels = _labels(entry, settings.label)
    return Turn(entry["text"], scalar(entry.get("speaker")), labels, entry.get("weight") != 0)
