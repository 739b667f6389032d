"""What the fields of a record mean, from their names and the user's options."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.corpus import CorpusSettings

Record = dict[str, Any]
"""A row or a JSON object, by `plain` field names and without its empty values."""

_TALKS = ("dialogue", "dialog", "conversation", "conv", "convo", "session", "chat", "thread", "call")
_TURNS = ("turn", "utterance", "utt", "line", "message")
_SPEAKERS = ("speaker", "speakerid", "speakeridx", "role", "caller", "character", "author", "sender")
_NUMBERED = ("id", "no", "number", "num", "nr", "index", "idx", "")
# Each list is in order of preference, and spelled as `plain` spells a name.
CHATS = ("messages", "conversations", "conversation", "chat", "contents")
DIALOGUES = ("turns", *CHATS, "dialogue", "dialog", "utterances", "log")
TEXT = ("text", "utterance", "utterancetext", "message", "content", "sentence", "transcript", "body", "line")
CHOSEN = ("chosen", "chosenresponse", "responsechosen", "preferredoutput")
RESPONSE = (*CHOSEN, "response", "reply", "answer", "output", "target", "completion", "groundtruthutterance")
QUESTION = ("prompt", "question", "input", "query")
HISTORY = ("history", "chathistory")
BRIEF = ("systemprompt", "systemmessage", "systeminstruction", "system", "persona")
ASKERS, ANSWERERS = ("user", "human"), ("assistant", "bot", "gpt")
_CONTEXT = ("context", *QUESTION, "instruction", *HISTORY)
_ABOVE = ("parent", "parentmessage", "replyto", "inreplyto", "replytomessage", "inresponsetotweet")
PARENTS = (*(f"{name}id" for name in _ABOVE), *_ABOVE)
_IDS = ("id", *(f"{unit}id" for unit in ("message", "comment", "post", "tweet", "node", *_TURNS)), "turn")
USUAL = {
    "dialogue": (*(talk + suffix for suffix in _NUMBERED for talk in _TALKS), "messagetreeid"),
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
_OPTIONS = ("text", "context", *USUAL)

_BAD = frozenset(["false", "falsch", "faux", "falso", "bad", "undesirable", "thumbsdown", "dislike"])
_GOOD = frozenset(["true", "wahr", "vrai", "verdadero", "good", "desirable", "thumbsup", "like"])
_NO, _YES = _BAD | {"0", "-1", "no", "rejected"}, _GOOD | {"1", "yes", "chosen", "accepted"}
VERDICTS: Mapping[str, Collection[str]] = {
    **dict.fromkeys(["weight", "trainable", "ktotag", "desirable", "isgood", "iscorrect"], _NO),
    **dict.fromkeys(["label", "rating", "feedback", "reviewresult"], _BAD),
    **dict.fromkeys(["deleted", "isbad", "isrejected"], _YES),
}
"""The fields that can mark a reply as not to be learnt, and the values that do."""


@lru_cache(maxsize=1 << 12)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower()) or name


def record_of(fields: Mapping[str, Any]) -> Record:
    return {plain(name): value for name, value in fields.items() if name and value not in (None, "")}


def first(record: Record, names: Iterable[str]) -> Any:
    for name in names:
        if name in record:
            return record[name]
    return None


def first_key(record: Record, names: Iterable[str]) -> str:
    return next((name for name in names if name in record), "")


def scalar(value: object) -> str | None:
    """An id or name that a file may spell as a string or a number."""
    if isinstance(value, str):
        return (value if value.isascii() else unicodedata.normalize("NFC", value)).strip() or None
    if isinstance(value, float):
        return None if math.isnan(value) else str(value).removesuffix(".0")
    return str(value) if isinstance(value, int) else None


def requested_labels(record: Record, label: str | None) -> dict[str, str]:
    """The usual label sets and the one asked for. Other metadata, such as ids and dates, is not labels."""
    wanted = ("act", "emotion", label) if label else ("act", "emotion")
    return {key: name for key in wanted if (name := scalar(record.get(plain(key))))}


def _word(value: object) -> str:
    return re.sub(r"[ _]|[.,]0+$", "", (scalar(value) or "").lower())


def refusal(record: Record) -> str:
    """The text of a refusal, where the field holds more than yes or no."""
    return "" if _word(value := record.get("refusal")) in _NO | _YES else scalar(value) or ""


def is_bad(record: Record, label: str | None, verdicts: Mapping[str, Collection[str]] = VERDICTS) -> bool:
    """Whether a field, other than the label set that was asked for, says not to learn this reply."""
    if "refusal" in record and _word(record["refusal"]) not in _NO:
        return True
    keys = record.keys() & verdicts.keys()
    return bool(keys) and any(_word(record[key]) in verdicts[key] for key in keys - {plain(label or "")})


def header_score(row: Sequence[str], settings: CorpusSettings) -> int:
    """How many cells are column names; 0 unless one of them could hold the text."""
    names = set(map(plain, row))
    texts = {*TEXT, *RESPONSE, *DIALOGUES, *(() if names.isdisjoint(ASKERS) else ANSWERERS)}
    if settings.text_column:
        texts = {plain(settings.text_column)}
    if names.isdisjoint(texts):
        return 0
    given = [plain(name) for role in _OPTIONS if (name := getattr(settings, f"{role}_column"))]
    return len(names & texts.union(_CONTEXT, given, *USUAL.values(), *_LABELS.values()))


def no_text_column(header: Sequence[str], settings: CorpusSettings, place: str) -> RejoinderError:
    names = [cell[:40] for cell in header[:30] if cell]
    if not names:
        return RejoinderError(f"{place}: the table is empty.")
    if settings.text_column:
        return RejoinderError(f"{place}: {unknown('column', settings.text_column, names)}")
    return RejoinderError(
        f'{place}: found no "turns" or "messages" list, and no column that is named like an utterance '
        "(text, utterance, response...). A table needs a header row; name the column with --text-column. "
        f"Found: {', '.join(names)}."
    )


@dataclass(frozen=True)
class Columns:
    """Keys into a record; "" for a column that the table lacks."""

    text: tuple[str, ...]
    """The first that a record has counts."""
    context: str | None
    """None unless each record is a pair, whose response `text` then is."""
    dialogue: str
    speaker: str
    order: str
    split: str
    source: str
    parent: str
    id: str
    labels: dict[str, str]
    verdicts: dict[str, Collection[str]]


def find_columns(
    header: Sequence[str], records: Sequence[Record], settings: CorpusSettings, place: str
) -> Columns:
    names = Counter(map(plain, header))

    def named(name: str) -> str:
        if plain(name) not in names:
            raise RejoinderError(f"{place}: {unknown('column', name, filter(None, header[:100]))}")
        return plain(name)

    def present(choices: Iterable[str]) -> list[str]:
        return [name for name in choices if name in names and name not in found.values()]

    def usual(choices: Iterable[str]) -> str:
        name = next(iter(present(choices)), "")
        if name and names[name] > 1:
            raise RejoinderError(f"{place}: two columns are named {name!r}; rename one.")
        return name

    def fill(role: str, choices: Iterable[str]) -> None:
        found[role] = found.get(role) or usual(choices)

    def holds_only(name: str, words: Collection[str], numbers: bool = False) -> bool:
        values = (_word(record[name]) for record in records if name in record)
        return all(word in words or (numbers and re.fullmatch(r"[-+\d.,e%]+", word)) for word in values)

    found = {role: named(name) for role in _OPTIONS if (name := getattr(settings, f"{role}_column"))}
    fill("dialogue", USUAL["dialogue"])
    fill("parent", PARENTS)
    spoken = bool(present(TEXT) and (found["dialogue"] or present(_SPEAKERS)))
    # Numbers answer a sum, but under "target" or beside other text they are a class, a count or an id.
    responses = [name for name in present(RESPONSE) if not holds_only(name, _BAD | _GOOD, numbers=True)]
    if not (responses or spoken):
        responses = [name for name in present(RESPONSE) if name != "target"]
    if spoken and present(_SPEAKERS) and responses == ["target"]:
        responses = []  # Who is spoken to.
    if not (responses or present(TEXT)):
        responses = present(ANSWERERS)
    if "context" in found or present((*_CONTEXT, *TEXT)):
        fill("text", responses)
    fill("text", (*TEXT, *responses))
    if not (text := found["text"]):
        raise no_text_column(header, settings, place)
    # Beside a dialogue column, "context" describes the scene unless the text is called a response.
    if text in (*RESPONSE, *ANSWERERS):
        fill("context", (*_CONTEXT, *TEXT, *(ASKERS if text in ANSWERERS else ())))
    elif not (found["dialogue"] or found["parent"]):
        fill("context", _CONTEXT)
    pairs = bool(found.get("context") or text in CHOSEN)
    row_id = usual(_IDS if found["parent"] else ["id"])
    for role, choices in USUAL.items():
        fill(role, choices)
    verdicts = {name: VERDICTS[name] for name in present(VERDICTS)}
    # In a table of pairs, a column of 0 and 1 tells wrong responses from right ones.
    for name in present(["label", "flag", "chosen", "correct"] if pairs else ["label"]):
        if name != plain(settings.label or "") and holds_only(name, _NO | _YES if pairs else _BAD | _GOOD):
            verdicts[name], found[name] = _NO, name
    labels = {key: name for key, choices in _LABELS.items() if (name := usual(choices))}
    if label := settings.label:
        labels = {label: labels[label] if label in labels and plain(label) not in names else named(label)}
    return Columns(
        text=(text, *(responses if pairs and not settings.text_column else ())),
        context=found.get("context", "") if pairs else None,
        id=row_id,
        labels=labels,
        verdicts=verdicts,
        **{role: found[role] for role in ("parent", *USUAL)},
    )
