"""The records of a JSON or JSON Lines file, for the readers of formats that come as either."""

import json
import unicodedata
from collections.abc import Iterator
from itertools import chain
from typing import Any

from rejoinder.corpora.files import File, json_lines, parse_json

_WRAPPERS = ("dialogues", "dialogs", "data", "conversations")


def records(file: File) -> Iterator[tuple[str, str, Any]]:
    """Each record's place for messages, its number in the file, and its value."""
    lines = ((number, line) for number, line in file.lines() if line.strip())
    first = next(lines, None)
    if first is None:
        return
    second = next(lines, None)
    if second and _is_json_lines(file, first[1]):
        for index, (number, value) in enumerate(json_lines(file, chain([first, second], lines)), 1):
            yield file.line(number), str(index), value
        return
    document = parse_json(file.text().rstrip(), file)
    if isinstance(document, dict):
        document = next((document[key] for key in _WRAPPERS if _holds_records(document.get(key))), document)
    if _holds_records(document):
        for index, value in enumerate(document, 1):
            yield f"{file.place}, record {index}", str(index), value
    else:
        yield file.line(first[0]), "1", document


def scalar(value: object) -> str | None:
    """An id or name that JSON may spell as a string or a number."""
    if not isinstance(value, str | int | float):
        return None
    return unicodedata.normalize("NFC", str(value).strip()) or None


def requested_labels(fields: dict[str, Any], label: str | None) -> dict[str, str]:
    """The usual label sets and the one asked for. Other metadata, such as ids and dates, is not labels."""
    wanted = ("act", "emotion", label and label.lower())
    return {key.lower(): name for key in fields if key.lower() in wanted and (name := scalar(fields[key]))}


def _is_json_lines(file: File, first_line: str) -> bool:
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        return file.path.suffix in (".jsonl", ".ndjson") and first_line.strip() not in ("[", "{")
    return True


def _holds_records(value: object) -> bool:
    """True for a list of dialogues, and false for one dialogue's list of turns."""
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    is_turn = isinstance(first, dict) and ("role" in first or "from" in first)
    return isinstance(first, dict | list) and not is_turn
