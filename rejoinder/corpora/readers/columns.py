"""Which column of a table holds what, from its header and the user's options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.corpus import CorpusSettings

_TALKS = ("dialogue", "dialog", "conversation", "conv", "convo", "session", "chat", "thread", "call")
_TURNS = ("turn", "utterance", "utt", "line", "message")
_SPEAKERS = ("speaker", "speakerid", "speakeridx", "role", "caller", "character", "author", "sender")
_NUMBERED = ("id", "no", "number", "num", "nr", "index", "idx", "")
# Each list is in order of preference, and spelled as `_plain` spells a header.
_TEXT = ("text", "utterance", "utterancetext", "message", "content", "sentence", "transcript", "body", "line")
_RESPONSE = ("response", "reply", "answer", "output", "target", "completion")
_CONTEXT = ("context", "prompt", "question", "input", "query", "instruction", "history")
_USUAL = {
    "dialogue": tuple(talk + suffix for suffix in _NUMBERED for talk in _TALKS),
    "speaker": (*_SPEAKERS, "participant", "from", "who", "user", "name"),
    "order": (*(unit + suffix for unit in _TURNS for suffix in _NUMBERED), "order", "position", "sequence"),
    "split": ("split", "partition"),
    "source": ("film", "filmid", "movie", "movieid", "episode"),
}
_LABELS = {
    "act": ("act", "dialogueact", "dialogact", "speechact", "acttag", "damslacttag", "da", "label"),
    "emotion": ("emotion",),
    "intent": ("intent",),
    "sentiment": ("sentiment",),
}
_OPTIONS = ("text", "context", *_USUAL)


@dataclass(frozen=True)
class Columns:
    """Indices into a row. A table of pairs has a `context`; `text` is then the response."""

    text: int
    context: int | None
    dialogue: int | None
    speaker: int | None
    order: int | None
    split: int | None
    source: int | None
    row_id: int | None
    labels: dict[str, int]


def header_score(row: Sequence[str], settings: CorpusSettings) -> int:
    """How many cells are column names; 0 unless one of them could hold the text."""
    names = {_plain(cell) for cell in row}
    texts = {_plain(settings.text_column)} if settings.text_column else {*_TEXT, *_RESPONSE}
    if names.isdisjoint(texts):
        return 0
    given = [_plain(name) for role in _OPTIONS if (name := getattr(settings, f"{role}_column"))]
    return len(names & texts.union(_CONTEXT, given, *_USUAL.values(), *_LABELS.values()))


def no_text_column(header: Sequence[str], settings: CorpusSettings, place: str) -> RejoinderError:
    names = [cell[:40] for cell in header[:30] if cell]
    if not names:
        return RejoinderError(f"{place}: the table is empty.")
    if settings.text_column:
        return RejoinderError(f"{place}: {unknown('column', settings.text_column, names)}")
    return RejoinderError(
        f"{place}: no column is named like an utterance (text, utterance, response...). The table needs a "
        f"header row; name the column with --text-column. Found: {', '.join(names)}."
    )


def find_columns(header: Sequence[str], settings: CorpusSettings, place: str) -> Columns:
    names = [_plain(cell) for cell in header]

    def named(name: str) -> int:
        if name in header:
            return header.index(name)
        if _plain(name) not in names:
            raise RejoinderError(f"{place}: {unknown('column', name, filter(None, header))}")
        return names.index(_plain(name))

    def usual(choices: Sequence[str]) -> int | None:
        for choice in choices:
            indices = [i for i, name in enumerate(names) if name == choice and i not in found.values()]
            if len(indices) > 1:
                raise RejoinderError(f"{place}: two columns are named {header[indices[0]]!r}; rename one.")
            if indices:
                return indices[0]
        return None

    def fill(role: str, choices: Sequence[str]) -> None:
        if role not in found and (index := usual(choices)) is not None:
            found[role] = index

    found = {role: named(name) for role in _OPTIONS if (name := getattr(settings, f"{role}_column"))}
    fill("dialogue", _USUAL["dialogue"])
    if "context" in found or not {*_CONTEXT, *_TEXT}.isdisjoint(names):
        fill("text", _RESPONSE)
    fill("text", _TEXT + _RESPONSE)
    if "text" not in found:
        raise no_text_column(header, settings, place)
    # Beside a dialogue column, "context" describes the scene unless the text is called a response.
    if names[found["text"]] in _RESPONSE:
        fill("context", _CONTEXT + _TEXT)
    elif "dialogue" not in found:
        fill("context", _CONTEXT)
    for role, choices in _USUAL.items():
        fill(role, choices)
    labels = {key: index for key, choices in _LABELS.items() if (index := usual(choices)) is not None}
    if label := settings.label:
        by_alias = label in labels and _plain(label) not in names
        labels = {label: labels[label] if by_alias else named(label)}
    others = {role: found.get(role) for role in ("context", *_USUAL)}
    return Columns(text=found["text"], row_id=usual(["id"]), labels=labels, **others)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower()) or name
