"""Chat logs: `messages` of role and content, or ShareGPT `conversations` of from and value."""

from collections.abc import Iterator

from rejoinder.corpora.dialogue import Dialogue, Turn, split_named
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.records import records, requested_labels, scalar
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_LISTS = ("messages", "conversations", "conversation")
_NOT_SPEAKERS = frozenset(["system", "developer", "tool", "function", "function_call", "observation"])


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    for place, number, record in records(file):
        fields = record if isinstance(record, dict) else {"messages": record}
        messages = next((fields[key] for key in _LISTS if key in fields), None)
        if not isinstance(messages, list):
            raise RejoinderError(f'{place}: a chat log needs a "messages" or "conversations" list.')
        turns = []
        for index, message in enumerate(messages, 1):
            if not isinstance(message, dict) or not message.keys() & {
                "content",
                "value",
                "text",
                "tool_calls",
            }:
                raise RejoinderError(f'{place}: message {index} must be an object with "content" or "value".')
            role = (scalar(message.get("role", message.get("from"))) or "").lower()
            if role in _NOT_SPEAKERS:
                report.count("utterances")
                report.skip("utterances", "a system or tool message", f"dialogue {number}")
                continue
            content = message.get("content", message.get("value", message.get("text")))
            text = _text(content, f"{place}: message {index}", report)
            speaker = scalar(message.get("name")) or role or None
            turns.append(Turn(text, speaker, requested_labels(message, settings.label)))
        split = split_named(fields.get("split"), place)
        yield Dialogue(tuple(turns), scalar(fields.get("id")) or number, split, foldable=True)


def _text(content: object, place: str, report: Report) -> str:
    if content is None or isinstance(content, str | int | float):
        return scalar(content) or ""
    if not isinstance(content, list):
        raise RejoinderError(f"{place} must hold a string or a list of parts.")
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    texts = [part for part in parts if isinstance(part, str)]
    report.skip("message parts", "not text", count=len(parts) - len(texts))
    return " ".join(texts)
