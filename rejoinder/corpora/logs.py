"""Logged conversations that say which replies were better: preference pairs, and replies with scores."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rejoinder.corpora.files import read_json_lines
from rejoinder.corpora.readers.messages import transcript
from rejoinder.errors import RejoinderError


class Logged(NamedTuple):
    history: list[str]
    replies: list[str]
    """The chosen and the rejected one, or just the one that has a score."""
    label: str | None
    score: float = 0.0


def read_logs(path: Path, pairs: bool, label_set: str | None) -> Iterator[list[Logged]]:
    """What each line of a JSON Lines file holds."""
    for number, record in read_json_lines(path):
        try:
            fields = _fields(record)
            yield [_pair(fields, label_set)] if pairs else list(_scored(fields, label_set))
        except RejoinderError as error:
            raise RejoinderError(f"{path}, line {number}: {error}") from None


def _fields(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise RejoinderError(f"expected an object, not {record!r:.60}.")
    return {key.strip().casefold(): value for key, value in record.items() if value is not None}


def _turns(value: Any) -> list[dict[str, Any]]:
    """From a text, which may be a Human:/Assistant: transcript, or a list of texts or of messages."""
    if isinstance(value, str):
        value = [message.turn.text for message in transcript(value)] or [value]
    if not isinstance(value, list):
        raise RejoinderError(f"expected text or a list of turns, not {value!r:.60}.")
    turns = [{"text": turn} if isinstance(turn, str) else _fields(turn) for turn in value]
    turns = [
        turn | {"text": turn.get("text", turn.get("content"))}
        for turn in turns
        if turn.get("role") != "system"
    ]
    if not all(isinstance(turn["text"], str) for turn in turns):
        raise RejoinderError('every turn needs a "text" or a "content" that is text.')
    return [turn | {"text": turn["text"].strip()} for turn in turns]


def _label(fields: dict[str, Any], label_set: str | None) -> str | None:
    return str(fields[key]) if label_set and (key := label_set.casefold()) in fields else None


def _pair(fields: dict[str, Any], label_set: str | None) -> Logged:
    if not fields.keys() >= {"chosen", "rejected"}:
        raise RejoinderError(
            'DPO needs "chosen" and "rejected". For replies with scores, use --objective weighted.'
        )
    prompt, chosen, rejected = (
        [turn["text"] for turn in _turns(fields.get(key, []))] for key in ("prompt", "chosen", "rejected")
    )
    if not (chosen and rejected and chosen[:-1] == rejected[:-1]):
        raise RejoinderError('"chosen" and "rejected" must each end in a reply, and differ only there.')
    # Whole conversations may have their prompt beside them too.
    return Logged(chosen[:-1] or prompt, [chosen[-1], rejected[-1]], _label(fields, label_set))


def _scored(fields: dict[str, Any], label_set: str | None) -> Iterator[Logged]:
    """A turn's own score holds; the line's is for the assistant's turns, or for all but the first."""
    if reply := fields.get("reply", fields.get("completion")):
        turns = [turn | {"role": "user"} for turn in _turns(fields.get("context", fields.get("prompt", [])))]
        turns += [fields | turn | {"role": "assistant"} for turn in _turns(reply)]
    else:
        turns = _turns(fields.get("turns", fields.get("messages")))
    texts = [turn["text"] for turn in turns]
    for place, turn in enumerate(turns):
        shared = fields if turn.get("role", "assistant" if place else "user") == "assistant" else {}
        score = next(
            (each[key] for each in (turn, shared) for key in ("reward", "score") if key in each), None
        )
        if score is not None:
            if not (isinstance(score, int | float) and math.isfinite(score)):
                raise RejoinderError(f"a score must be a finite number, not {score!r:.40}.")
            yield Logged(
                texts[max(0, place - 64) : place], [turn["text"]], _label(turn, label_set), float(score)
            )
