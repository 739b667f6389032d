"""The messages in one field of a record: a list of turns, a transcript in a string, or a single text."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from rejoinder.corpora.dialogue import Turn
from rejoinder.corpora.readers import fields
from rejoinder.corpora.readers.fields import Record, first, plain, record_of, scalar
from rejoinder.corpora.readers.roles import Message, role_of
from rejoinder.corpora.readers.transcripts import marked_turns
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_TEXT = ("text", "content", "value", *fields.TEXT, "parts")
_CALLS = ("toolcalls", "functioncall")
_SPEAKERS = tuple(name for name in fields.USUAL["speaker"] if name != "user")
_ENCODED_CHAT = re.compile(r"""\[?\s*\{(?:[^\n]*?,\s*)?\s*["'](?:role|from|messages)["']\s*:""")
_ENCODED_LIST = re.compile(r"""\[\s*(?:\]$|\{\s*["']|\[?\s*(["']).*\1\s*\]\s*\]?$)""", re.DOTALL)
_LISTS = frozenset([*fields.DIALOGUES, *fields.HISTORY, "context", "act", "emotion", "speakers"])
_INLINE = re.compile(
    r"<(think|tool_call|tool_response|function_call)>(?:(?!<\1>).)*?</\1>|<functioncall>.*", re.DOTALL
)
_TURN_END = re.compile(r"__eo[ts]__", re.IGNORECASE)


def decoded(record: Record, key: str, place: str) -> Any:
    """A field's value. A cell holds a list as JSON or as Python prints it, and Hugging Face by columns."""
    value = record.get(key)
    # In other fields, a list that holds no chat is somebody's answer.
    if isinstance(value, str) and (
        _ENCODED_CHAT.match(value) or (key in _LISTS and _ENCODED_LIST.match(value))
    ):
        value = _parsed(value, place, strict=key in _LISTS)
    if isinstance(value, dict):
        texts = first(record_of(value), _TEXT[:-1])
        if isinstance(texts, list) and all(isinstance(column, list) for column in value.values()):
            full = {name: column for name, column in value.items() if len(column) == len(texts)}
            return [dict(zip(full, row, strict=True)) for row in zip(*full.values(), strict=True)]
        return first(record_of(value), fields.CHATS) or value
    return value


def _parsed(text: str, place: str, strict: bool) -> Any:
    value: Any = None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        # NumPy prints no commas between strings, and Python would join them into one.
        if not re.search(r"""[^\\,\[ ]["']\s+["'].""", text) or re.search(r"""["'}],\s+["'{]""", text):
            errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
            with suppress(*errors), warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text)
    if value is None and (strict or re.match(r"""\[\{["'](?:role|content)""", text)):
        raise RejoinderError(f"{place}: the list {text[:40]!r} is not valid JSON.")
    head = value[0] if value and isinstance(value, list) else value
    return value if strict or (isinstance(head, dict) and first(head, (*_TEXT, "messages"))) else text


def is_parts(value: list[Any]) -> bool:
    """Whether a list is the texts and images of one message, and not several messages."""
    return any(
        isinstance(part, dict) and re.search("text|image", str(part.get("type"))) for part in value
    ) and not any(isinstance(part, dict) and first(part, _SPEAKERS) for part in value)


def text_of(content: object, place: str, report: Report) -> str:
    """A message's words, without its images, reasoning and tool calls."""
    if isinstance(content, dict):
        content = content.get("parts", [content])
    if isinstance(content, list):
        texts = [text for part in content if isinstance(text := _part(part), str)]
        report.skip("message parts", "not text", count=len(content) - len(texts))
        return " ".join(texts)
    if content is None or isinstance(content, str | int | float):
        return content if isinstance(content, str) else scalar(content) or ""
    raise RejoinderError(f"{place}: a text must be a string or a list of parts.")


def _part(part: object) -> object:
    if not isinstance(part, dict):
        return part
    hidden = part.get("thought") or re.search("tool|reason|think", str(part.get("type")))
    return None if hidden else part.get("text") or part.get("refusal")


def message(role: str, turn: Turn) -> Message:
    """Models write their reasoning and tool calls into the text, between tags."""
    if role and "<" in turn.text:
        turn = Turn(_INLINE.sub(" ", turn.text), turn.speaker, turn.labels, turn.trainable)
    return Message(role, turn)


def transcript(text: str) -> list[Message]:
    """The turns of a string that marks them; none if it does not."""
    if marked := marked_turns(text):
        return [message(role_of(who), Turn(said, who)) for who, said in marked]
    pieces = _TURN_END.split(text) if "__" in text else []
    return [Message("", Turn(piece)) for piece in pieces if piece.strip()] if len(pieces) > 1 else []


def messages_in(
    record: Record, key: str, place: str, settings: CorpusSettings, report: Report
) -> list[Message]:
    if key not in record:
        return []
    value = decoded(record, key, place)
    if isinstance(value, dict) or (isinstance(value, list) and not is_parts(value)):
        return listed([value] if isinstance(value, dict) else value, False, place, settings, report)
    text = text_of(value, place, report)
    return transcript(text) or [Message("", Turn(text))]


def listed(
    entries: list[Any], own: bool, place: str, settings: CorpusSettings, report: Report
) -> list[Message]:
    """`own` is for the turns of a dialogue file, whose every other string is a label."""
    messages = []
    for index, entry in enumerate(entries, 1):
        if not own and isinstance(entry, str) and _ENCODED_CHAT.match(entry):
            entry = _parsed(entry, place, strict=False)  # Arrow stores objects of mixed shapes as JSON.
        if isinstance(entry, str):
            messages.append(Message("", Turn(entry)))
        elif isinstance(entry, dict):
            usual = _usual(entry, own)
            messages += (
                [usual] if usual else _from_object(entry, f"{place}: turn {index}", settings, report, own)
            )
        elif isinstance(entry, list) and len(entry) == 2 and all(isinstance(text, str) for text in entry):
            # Either a role and its text, or a question and its answer.
            role = role_of(entry[0]) if len(entry[0]) < 20 else ""
            messages += [message(role, Turn(entry[1], entry[0]))] if role else _exchange(*entry)
        else:
            raise _not_a_turn(f"{place}: turn {index}")
    return messages


def _not_a_turn(place: str) -> RejoinderError:
    return RejoinderError(f'{place} must be a string, or an object with "text", "content" or "value".')


def _exchange(question: str, answer: str) -> list[Message]:
    return [message(role, Turn(text, role)) for role, text in (("user", question), ("assistant", answer))]


def _usual(entry: dict[str, Any], own: bool) -> Message | None:
    """A short cut for the commonest turns, whose few fields leave nothing to interpret."""
    who, text = (
        (entry.get("speaker"), entry.get("text")) if own else (entry.get("role"), entry.get("content"))
    )
    if type(text) is not str or type(who) is not str or not (who.isascii() and who.isalnum()):
        return None
    if len(entry) == 2:
        return message(role_of(who), Turn(text, who if own else who.lower()))
    act = scalar(entry.get("act")) if own and len(entry) == 3 else None
    return message(role_of(who), Turn(text, who, {"act": act})) if act else None


def _from_object(
    entry: dict[str, Any], place: str, settings: CorpusSettings, report: Report, own: bool
) -> list[Message]:
    record = record_of(entry)
    kind = None if own else scalar(record.get("type"))
    if role_of(kind) in ("call", "tool"):
        return [Message(role_of(kind), Turn(""))]
    texts = (plain(settings.text_column), *_TEXT) if settings.text_column else _TEXT
    content = first(record, texts)
    if content is None and {*texts, *_CALLS, "refusal"}.isdisjoint(map(plain, entry)):
        pair = (
            first(record, fields.ASKERS + fields.QUESTION),
            first(record, fields.ANSWERERS + fields.RESPONSE),
        )
        if None in pair:
            raise _not_a_turn(place)
        return _exchange(*(text_of(text, place, report) for text in pair))
    # LangChain calls the role a type.
    named = scalar(record.get("role", record.get("from"))) or (kind if role_of(kind) else None)
    if own and "text" in record:
        speaker, labels = scalar(record.get("speaker")) or named, _own_labels(entry, record, settings.label)
    else:
        speakers = (plain(settings.speaker_column or ""), *_SPEAKERS)
        speaker = (scalar(record.get("name")) or named.lower()) if named else scalar(first(record, speakers))
        labels = fields.requested_labels(record, settings.label)
    role = role_of(named or speaker)
    if "toolcallid" in record or "tooluseid" in record:
        role = "tool"
    elif record.get("recipient") and str(record["recipient"]).startswith(("functions.", "browser", "python")):
        role = "call"
    parts = content if isinstance(content, list) else []
    refused = any(isinstance(part, dict) and part.get("refusal") for part in parts)
    text = text_of(content, place, report) or fields.refusal(record)
    said = message(role, Turn(text, speaker, labels, not (refused or fields.is_bad(record, settings.label))))
    if not first(record, _CALLS):
        return [said]
    return [said, Message("call", Turn(""))] if text else [Message("call", Turn(""))]


def _own_labels(entry: dict[str, Any], record: Record, label: str | None) -> dict[str, str]:
    """A whole number is a label only under "act" or the key that was asked for."""
    taken = ("text", "speaker", "weight", "refusal", *(() if "speaker" in record else ("role", "from")))
    return {
        key: name
        for key, value in entry.items()
        if plain(key) not in taken
        and (isinstance(value, str) or (isinstance(value, int) and plain(key) in ("act", plain(label or ""))))
        and (name := scalar(value))
    }
