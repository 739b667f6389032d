"""The records of a JSON or JSON Lines file."""

import json
from itertools import chain

from rejoinder.corpora.files import File, json_lines, parse_json
from rejoinder.corpora.readers.fields import DIALOGUES, PARENTS, USUAL, first, plain, record_of
from rejoinder.corpora.readers.records import Table

_WRAPPERS = ("dialogues", "dialogs", "data", "conversations", "examples", "records")


def json_table(file: File) -> Table:
    lines = ((number, line) for number, line in file.lines() if line.strip())
    opening = [line for line in (next(lines, None), next(lines, None)) if line]
    if not opening or (len(opening) == 2 and _is_json_lines(file, opening[0][1])):
        return Table(f"{file.place}, line", json_lines(file, chain(opening, lines)))
    document = parse_json(file.text().rstrip(), file)
    if isinstance(document, dict):
        wrapper = record_of(document)
        if all(
            isinstance(value, dict) and first(value, (*DIALOGUES, "content")) for value in document.values()
        ):
            wrapper = {"data": [{"id": name, **value} for name, value in document.items()]}
        document = next((wrapper[key] for key in _WRAPPERS if _holds_records(wrapper.get(key))), document)
    if _holds_records(document):
        return Table(f"{file.place}, record", enumerate(document, 1))
    return Table(f"{file.place}, line", [(opening[0][0], document)])


def _is_json_lines(file: File, first_line: str) -> bool:
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        return file.path.suffix in (".jsonl", ".ndjson") and first_line.strip() not in ("[", "{")
    return True


def _holds_records(value: object) -> bool:
    """True for a list of dialogues or of a table's rows, and false for one dialogue's list of messages."""
    if not isinstance(value, list) or not value:
        return False
    if not isinstance(value[0], dict):
        return isinstance(value[0], list)
    keys = set(map(plain, value[0]))
    return keys.isdisjoint(["role", "from"]) or not keys.isdisjoint([*USUAL["dialogue"], *PARENTS])
