"""Records of one utterance each, gathered into dialogues by their ids, turn numbers or parents."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from rejoinder.corpora.dialogue import Dialogue, Turn, split_named
from rejoinder.corpora.readers import fields
from rejoinder.corpora.readers.fields import Columns, Record, first, scalar
from rejoinder.corpora.readers.messages import message, text_of
from rejoinder.corpora.readers.roles import Message, conversation, role_of
from rejoinder.corpora.readers.spellings import Spellings
from rejoinder.corpora.readers.trees import Post, branches
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings


@dataclass(slots=True)
class _Entry:
    number: int
    record: Record
    message: Message
    dialogue: str
    split: str | None
    source: str | None
    order: float = math.nan


def read(
    rows: Sequence[tuple[int, Record]],
    columns: Columns,
    table: str,
    split: str | None,
    settings: CorpusSettings,
    report: Report,
) -> Iterator[Dialogue]:
    entries = list(_entries(rows, columns, table, split, settings, report))
    groups = _threads(entries, columns, table, report) or _groups(entries, columns, table, settings, report)
    for name, source, group in groups:
        messages = [entry.message for entry in group]
        is_chat = columns.speaker in ("role", "from") and (messages[0].turn.speaker or "").lower() == "system"
        # Without an assistant, a column called "system" names the system that is being tested.
        keys = fields.BRIEF if any(role == "assistant" for role, _ in messages) else fields.BRIEF[:3]
        brief = scalar(first(group[0].record, keys)) or ""
        turns, briefs = conversation(messages, is_chat, brief, f"dialogue {name}", report)
        yield Dialogue(turns, name, group[0].split, source, foldable=True, briefs=briefs)


def _entries(
    rows: Sequence[tuple[int, Record]],
    columns: Columns,
    table: str,
    table_split: str | None,
    settings: CorpusSettings,
    report: Report,
) -> Iterator[_Entry]:
    spellings = Spellings()
    dialogue, split, source = "", None, None
    for number, record in rows:
        # Spreadsheets often name a dialogue on its first row only, or in a merged cell.
        name = record.get(columns.dialogue)
        if name != dialogue and (name := scalar(name)) and name != dialogue:
            dialogue, split, source = name, None, None
        if (given := record.get(columns.split, split)) != split:
            split = split_named(given, f"{table} {number}") or split
        if columns.source in record:
            source = scalar(record[columns.source]) or source
        text = record.get(columns.text[0])
        if not isinstance(text, str):
            text = text_of(text, f"{table} {number}", report) or fields.refusal(record)
        speaker = spellings["", scalar(record.get(columns.speaker))]
        role = role_of(scalar(record["role"]) if "role" in record else speaker)
        if "toolcallid" in record and role != "assistant":
            role = "tool"
        if not (text or columns.parent):
            report.skip_row("no text", f"{table} {number}")
            continue
        judged = columns.verdicts or "refusal" in record
        trainable = not (judged and fields.is_bad(record, settings.label, columns.verdicts))
        turn = Turn(text, speaker, spellings.labels(record, columns), trainable)
        yield _Entry(
            number,
            record,
            message(role, turn) if role else Message(role, turn),
            dialogue,
            split or table_split,
            source,
        )


_Group = tuple[str, str | None, list[_Entry]]
"""A dialogue's name, its source and its rows."""


def _threads(entries: list[_Entry], columns: Columns, table: str, report: Report) -> list[_Group]:
    """The branches of the reply trees; none if no row names a parent."""

    def key(entry: _Entry, column: str) -> str | None:
        # Reddit puts a kind before a parent's id, and pandas writes a column with gaps as decimals.
        name = re.sub(r"^t[13]_|(?<=\d)\.0$", "", scalar(entry.record.get(column)) or "")
        return "/".join(filter(None, [entry.dialogue, name])) if name else None

    parents = {key(entry, columns.parent) for entry in entries} - {None} if columns.parent else None
    if not parents:
        return []
    if parents.isdisjoint(key(entry, columns.id) for entry in entries):
        if columns.id or not columns.parent.endswith("id"):
            return []  # It names whoever is spoken to, or messages that are not here.
        raise RejoinderError(
            f"{table} {entries[0].number}: has a parent's id but not its own. Name that column id."
        )
    posts: dict[str, Post] = {}
    rows: dict[str, _Entry] = {}
    for entry in entries:
        name, place = key(entry, columns.id) or f"row {entry.number}", f"{table} {entry.number}"
        if name in posts:
            raise RejoinderError(f"{place}: the id {name!r} is used twice.")
        posts[name], rows[name] = Post(name, key(entry, columns.parent), entry.message.turn, place), entry
    groups: list[_Group] = []
    for root, branch in branches(posts.values(), report):
        top, group = rows[root.id], [rows[post.id] for post in branch]
        if top.message.role == "system" and group[0] is not top:
            group.insert(0, top)
        group[0] = replace(group[0], split=group[0].split or top.split)
        groups.append((branch[-1].id, top.source or top.dialogue or f"{table} {root.id}", group))
    return groups


def _groups(
    entries: list[_Entry], columns: Columns, table: str, settings: CorpusSettings, report: Report
) -> Iterator[_Group]:
    """Rows by split and dialogue, since each split or film may number its dialogues afresh."""
    ordered = bool(columns.order) and _read_turn_numbers(entries, columns.order, table, settings)
    names = [entry.dialogue for entry in entries]
    if not any(names):
        names = [scalar(entry.record.get("id")) or "" for entry in entries]
        if not all(names) or len(set(names)) == len(names):
            # Without a dialogue column, only turn numbers that start again can mark a new dialogue.
            restarts = ordered and len({entry.order for entry in entries}) < len(entries)
            names, count = ["1"][: len(entries)], 1
            for previous, entry in pairwise(entries):
                count += restarts and entry.order < previous.order
                names.append(str(count))
    groups = defaultdict(list)
    for name, entry in zip(names, entries, strict=True):
        groups[entry.split, entry.source, name].append(entry)
    for (_, source, own), group in groups.items():
        name = "/".join(filter(None, [source, own]))
        if ordered and (settings.order_column or len({entry.order for entry in group}) == len(group)):
            group.sort(key=lambda entry: entry.order)
        elif ordered and any(a.order > b.order for a, b in pairwise(group)):
            report.note("kept", "dialogues", "in row order, as turn numbers repeat", f"dialogue {name}")
        yield name, source, group


def _read_turn_numbers(entries: list[_Entry], column: str, table: str, settings: CorpusSettings) -> bool:
    """False for a column called "turn" that holds names or text, and so says nothing of order."""
    for entry in entries:
        try:
            entry.order = float(str(entry.record.get(column)).replace(",", "."))
        except ValueError:
            continue
    others = [entry for entry in entries if not math.isfinite(entry.order)]
    if others and (settings.order_column or 2 * len(others) < len(entries)):
        value = others[0].record.get(column, "")
        raise RejoinderError(f"{table} {others[0].number}: the turn number {value!r} is not a number.")
    return not others
