"""From records to dialogues, whether they came from CSV, xlsx, JSON, Parquet or Python.

A record that holds a whole dialogue is read as it comes. The rest are rows of one table.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from rejoinder.corpora.dialogue import GAME_FIELDS, Dialogue, Turn, split_named
from rejoinder.corpora.readers import fields, pairs, rows
from rejoinder.corpora.readers.fields import Record, first, first_key, plain, record_of, scalar
from rejoinder.corpora.readers.messages import decoded, is_parts, listed, messages_in, text_of, transcript
from rejoinder.corpora.readers.roles import Message, conversation
from rejoinder.corpora.readers.transcripts import named_turns
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_OF_ONE_TURN = frozenset([*fields.RESPONSE, *fields.QUESTION, "context", "speaker", "role", "from"])


@dataclass(frozen=True)
class Table:
    place: str
    """To be followed by a record's number."""
    records: Iterable[tuple[int, Any]]
    split: str | None = None
    header: tuple[int, Sequence[str]] | None = None
    """Its number and names, where the container has one. Its rows are then `Record`s already."""


def read(table: Table, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    keys = (plain(settings.text_column), *fields.DIALOGUES) if settings.text_column else fields.DIALOGUES
    holding, holders = frozenset(keys), set()
    rest: list[tuple[int, Record]] = []
    transcripts: list[Iterator[Dialogue]] = []
    names: dict[str, Any] = {}
    for index, (number, value) in enumerate(table.records, 1):
        if isinstance(value, list):
            value = {"messages": value}
        elif not isinstance(value, dict):
            raise RejoinderError(f"{table.place} {number}: a dialogue must be an object or a list of turns.")
        turns = value.get("turns")
        if type(turns) is list and value.keys() <= {"id", "turns"} and {*map(type, turns)} == {str}:
            # The largest corpora come as bare texts, which leave nothing to interpret.
            yield Dialogue(tuple(map(Turn, turns)), scalar(value.get("id")) or str(index), table.split)
            continue
        record = value if table.header else record_of(value)
        if not holding.isdisjoint(record) or _OF_ONE_TURN.isdisjoint(record):
            place = f"{table.place} {number}"
            if posts := _tree(record):
                split = split_named(record.get("split"), place) or table.split
                for branch in read(Table(f"{place}, turn", enumerate(posts, 1), split), settings, report):
                    yield replace(branch, id=f"{index}/{branch.id}", source=place)
                continue
            if whole := _whole(record, keys, place, settings, report):
                dialogue = _dialogue(record, *whole, str(index), table, place, settings, report)
                if whole[0] in fields.DIALOGUES:
                    holders.add(whole[0])
                    yield from dialogue
                    continue
                # An utterance may quote a conversation, so the other rows decide.
                transcripts.append(dialogue)
        rest.append((number, record))
        if table.header is None:
            names.update(value)
    if 2 * len(transcripts) >= len(rest):
        report.skip("rows", "no transcript, unlike the others", count=len(rest) - len(transcripts))
        yield from chain.from_iterable(transcripts)
        return
    number, header = table.header or (rest[0][0], list({plain(name): name for name in names}.values()))
    texts = {*holders, *fields.TEXT, *_OF_ONE_TURN}
    if not holders.isdisjoint(map(plain, header)) and all(texts.isdisjoint(record) for _, record in rest):
        report.skip("rows", "no text", count=len(rest))
        return
    columns = fields.find_columns(header, [record for _, record in rest], settings, f"{table.place} {number}")
    layout = rows if columns.context is None else pairs
    yield from layout.read(rest, columns, table.place, table.split, settings, report)


def _tree(record: Record) -> list[Any]:
    """The turns of a dialogue whose last turn names its parent. They are then rows, like any other tree's."""
    turns = first(record, fields.DIALOGUES)
    last = turns[-1] if isinstance(turns, list) and turns else None
    return (
        turns if isinstance(last, dict) and any(plain(key) in ("parentid", "parent") for key in last) else []
    )


def _whole(
    record: Record, keys: Sequence[str], place: str, settings: CorpusSettings, report: Report
) -> tuple[str, list[Message]] | None:
    """The field that holds a whole dialogue, and its messages."""
    alone = _OF_ONE_TURN.isdisjoint(record)
    for key in chain(keys, fields.TEXT):
        if key not in record or not (alone or key in fields.DIALOGUES):
            continue
        value = decoded(record, key, place)
        if isinstance(value, list) and not (key in fields.TEXT and is_parts(value)):
            return key, listed(value, key == "turns", place, settings, report)
        if isinstance(value, str):
            said = transcript(value) or [Message("", Turn(text, who)) for who, text in named_turns(value)]
            if not said and "__eou__" in value:
                said = [Message("", Turn(text)) for text in value.split("__eou__") if text.strip()]
            if len(said) > 1:
                return key, said
    return None


def _dialogue(
    record: Record,
    key: str,
    messages: list[Message],
    number: str,
    table: Table,
    place: str,
    settings: CorpusSettings,
    report: Report,
) -> Iterator[Dialogue]:
    name = scalar(first(record, ("id", "dialogueid", "conversationid"))) or number
    if fields.is_bad(record, settings.label):
        report.skip("records", "marked as a bad reply", f"dialogue {name}")
        return
    if key != "turns":
        messages = _with_columns(record, messages, place, settings)
        chosen = first(record, fields.CHOSEN) if "rejected" in record or key in fields.CHATS else None
        if chosen and messages and messages[-1].role == "assistant":
            messages.pop()  # It may be the rejected answer.
        if chosen or (messages and messages[-1].role == "user"):
            reply = messages_in(record, first_key(record, fields.RESPONSE), place, settings, report)
            messages = pairs.answered(messages, reply)
    marked, briefs = record.get("modellabelled", []), record.get("briefs", {})
    if not isinstance(marked, list) or not all(isinstance(name, str) for name in marked):
        raise RejoinderError(f'{place}: "model_labelled" must be a list of label sets, such as ["act"].')
    if not isinstance(briefs, dict) or not all(isinstance(brief, str | None) for brief in briefs.values()):
        raise RejoinderError(f'{place}: "briefs" must give a text for each speaker.')
    brief = (
        "" if record.keys().isdisjoint(fields.BRIEF) else text_of(first(record, fields.BRIEF), place, report)
    )
    turns, told = conversation(messages, key in fields.CHATS, brief, f"dialogue {name}", report)
    # Outside dialogue files, "source" names a whole collection, which would be held out as one.
    source = settings.source_column or ("source" if key == "turns" else "")
    yield Dialogue(
        turns,
        name,
        split_named(record.get(plain(settings.split_column or "split")), place) or table.split,
        scalar(record.get(plain(source))),
        model_labelled=tuple(marked),
        foldable=key in fields.CHATS or (isinstance(record[key], str) and not record[key].startswith("[")),
        briefs=told | {who.strip(): brief for who, brief in briefs.items() if brief},
        game=_game(record, place) if key == "turns" else {},
    )


def _game(record: Record, place: str) -> dict[str, Any]:
    """Other files use these names for other things, so all but the scenario count only as objects."""
    game = {
        name: record[name]
        for name in GAME_FIELDS
        if name in record and (name == "scenario" or isinstance(record[name], dict))
    }
    if not all(isinstance(text, str | None) for text in game.get("chosen", {}).values()):
        raise RejoinderError(f'{place}: "chosen" must give a text for each speaker.')
    return game and json.loads(json.dumps(game, default=str))  # a table's cell may hold a date


def _with_columns(
    record: Record, messages: list[Message], place: str, settings: CorpusSettings
) -> list[Message]:
    """Adds labels and speakers that stand beside the turns, in lists of the same length."""
    for key in ("act", "emotion", "speakers", settings.label or ""):
        column = decoded(record, plain(key), place)
        if isinstance(column, str) and re.fullmatch(r"\[[\d,\s]+\]", column):
            column = re.findall(r"\d+", column)
        if isinstance(column, list) and len(column) == len(messages):
            for index, ((role, turn), name) in enumerate(zip(messages, map(scalar, column), strict=True)):
                if name and key != "speakers":
                    messages[index] = Message(role, replace(turn, labels={**turn.labels, key: name}))
                elif name and not turn.speaker:
                    messages[index] = Message(role, replace(turn, speaker=name))
    return messages
