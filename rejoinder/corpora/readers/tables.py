"""Tables of one utterance a row, or one context and response a row."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue, Turn, split_named
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.columns import Columns, find_columns
from rejoinder.corpora.readers.dailydialog import ACTS, EMOTIONS
from rejoinder.corpora.readers.sheets import Sheet, sheets
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings


@dataclass(frozen=True, slots=True)
class _Entry:
    number: int
    turn: Turn
    context: str
    dialogue: str
    row_id: str
    order: str
    split: str | None
    source: str | None


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    for sheet in sheets(file, settings, report):
        columns = find_columns(sheet.header[1], settings, f"{sheet.place} {sheet.header[0]}")
        entries = list(_entries(sheet, columns, report))
        if columns.context is not None:
            for index, entry in enumerate(entries, 1):
                turns = (Turn(entry.context), Turn(entry.turn.text, None, entry.turn.labels))
                yield Dialogue(turns, str(index), entry.split, entry.source or entry.dialogue or None)
            continue
        ordered = _has_turn_numbers(sheet, entries, settings, report)
        for (split, name), group in _group(entries, ordered).items():
            if ordered and (settings.order_column or len({_number(row) for row in group}) == len(group)):
                group.sort(key=_number)
            elif ordered and any(_number(a) > _number(b) for a, b in pairwise(group)):
                report.note("kept", "dialogues", "in row order, as turn numbers repeat", f"dialogue {name}")
            yield Dialogue(tuple(row.turn for row in group), name, split, group[0].source, foldable=True)


def _entries(sheet: Sheet, columns: Columns, report: Report) -> Iterator[_Entry]:
    header = sheet.header[1]
    # Spellings that differ only in case, width or a final stop are one label, or one speaker.
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    spellings["act"].update((name, name) for name in ACTS)
    spellings["emotion"].update((name, name) for name in EMOTIONS)
    cells: list[str] = []

    def cell(index: int | None) -> str:
        return cells[index] if index is not None and index < len(cells) else ""

    def spelled(kind: str, index: int | None) -> str:
        name = unicodedata.normalize("NFKC", cell(index))
        return spellings[kind].setdefault(name.lower().removesuffix(".") or name, name)

    dialogue, split, source = "", None, None
    for number, cells in sheet.rows:
        report.count("rows")
        place = f"{sheet.place} {number}"
        if any(cells[len(header) :]):
            raise RejoinderError(
                f"{place}: has {len(cells)} cells under a header of {len(header)}. "
                "Text that holds the delimiter must be in quotation marks."
            )
        if cells == header or not (cell(columns.text) or cell(columns.context)):
            reason = "the header again" if cells == header else "no text"
            report.skip("rows", reason, place.rpartition("/")[2])
            if cells == header or not cell(columns.dialogue):
                continue
        # Spreadsheets often name a dialogue on its first row only, or in a merged cell.
        if cell(columns.dialogue) not in ("", dialogue) or columns.context is not None:
            dialogue, split, source = cell(columns.dialogue), None, None
        split = split_named(cell(columns.split), place) or split or SPLIT_SPELLINGS.get(sheet.name.lower())
        source = cell(columns.source) or source
        if cell(columns.text) or cell(columns.context):
            labels = {key: spelled(key, index) for key, index in columns.labels.items() if cell(index)}
            turn = Turn(cell(columns.text), spelled("", columns.speaker) or None, labels)
            context, row_id, order = cell(columns.context), cell(columns.row_id), cell(columns.order)
            yield _Entry(number, turn, context, dialogue, row_id, order, split, source)


def _number(entry: _Entry) -> float:
    try:
        return float(entry.order.replace(",", "."))
    except ValueError:
        return math.nan


def _has_turn_numbers(sheet: Sheet, entries: list[_Entry], settings: CorpusSettings, report: Report) -> bool:
    """A column called "turn" may hold names or text, and then says nothing of order."""
    others = [entry for entry in entries if not math.isfinite(_number(entry))]
    if others and (settings.order_column or 2 * len(others) < len(entries)):
        raise RejoinderError(
            f"{sheet.place} {others[0].number}: the turn number {others[0].order!r} is not a number."
        )
    return not others


def _group(entries: list[_Entry], ordered: bool) -> dict[tuple[str | None, str], list[_Entry]]:
    """Rows by split and dialogue, since each split or film may number its dialogues afresh."""
    if any(entry.dialogue for entry in entries):
        names = [entry.dialogue for entry in entries]
    elif all(entry.row_id for entry in entries) and len({entry.row_id for entry in entries}) < len(entries):
        names = [entry.row_id for entry in entries]
    else:
        # Without a dialogue column, only turn numbers that start again can mark a new dialogue.
        restarts = ordered and len({_number(entry) for entry in entries}) < len(entries)
        names, count = ["1"][: len(entries)], 1
        for previous, entry in pairwise(entries):
            count += restarts and _number(entry) < _number(previous)
            names.append(str(count))
    groups = defaultdict(list)
    for name, entry in zip(names, entries, strict=True):
        groups[entry.split, "/".join(filter(None, [entry.source, name]))].append(entry)
    return groups
