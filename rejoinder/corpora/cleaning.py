"""From a reader's dialogues to tokenised ones: markup out, empty turns out, folded and cut."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from html.entities import html5
from itertools import pairwise

from rejoinder.corpora.dialogue import Dialogue
from rejoinder.corpora.report import Report
from rejoinder.corpora.tokeniser import may_contract, tokenise, without_punctuation
from rejoinder.settings.corpus import CorpusSettings

# Only styling tags: other text in angle brackets, "<s>" included, is what somebody wrote.
_STYLE_TAG = re.compile(
    r"<(?:/ ?)?(?:[ibu]|em|strong|pre|html|(?:font|span)\b[^<>]{0,200}) ?>", re.IGNORECASE
)
_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character, which UTF-8 cannot hold.
_ENTITY = re.compile(r"&(?:([A-Za-z]{2,8};)|#\d{1,6};|#x[0-9a-fA-F]{1,5};)")
_PLACEHOLDER = re.compile(
    r" ?(?:__(?:eo[uts]|silence|unk|null|start|end)__|\[(?:deleted|removed)(?: by \w+)?\]"
    r"|<(?:silence|media omitted|end_of_turn)>|<\|(?:endoftext|im_end|eot_id|end)\|>)",
    re.IGNORECASE,
)


@dataclass(slots=True)
class CleanTurn:
    text: str
    tokens: list[str]
    speaker: str
    labels: Mapping[str, str]
    trainable: bool


@dataclass(slots=True)
class CleanDialogue:
    id: str
    turns: list[CleanTurn]
    source: str | None
    origin: Dialogue


def strip_markup(text: str) -> str:
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "_" in text or "[" in text or "<" in text:
        text = _PLACEHOLDER.sub(_gap, text).replace("_comma_", ",").replace("_pipe_", "|")
        text = _STYLE_TAG.sub("", _LINE_BREAK.sub(" ", text))
    return _ENTITY.sub(_character, text) if "&" in text else text


def _gap(placeholder: re.Match[str]) -> str:
    return " " if placeholder.string[placeholder.end() : placeholder.end() + 1].strip() else ""


def _character(entity: re.Match[str]) -> str:
    return html5.get(entity[1], entity[0]) if entity[1] else html.unescape(entity[0])


@lru_cache(maxsize=1 << 12)
def label_key(name: str) -> str:
    """The same for labels, and for the names of label sets, that differ only in case or spacing."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).lower()) or name


def clean(dialogues: Iterable[Dialogue], settings: CorpusSettings, report: Report) -> Iterator[CleanDialogue]:
    for dialogue in dialogues:
        report.count("dialogues")
        report.count("utterances", len(dialogue.turns))
        place = f"dialogue {dialogue.id}"
        turns = _tokenised(dialogue, settings, report, place)
        if dialogue.foldable and settings.fold_turns:
            folded = _fold(turns)
            report.note("folded", "utterances", "same speaker as the last", place, len(turns) - len(folded))
            turns = folded
        limit = dialogue.cut_turns if settings.dialogue_turns is None else settings.dialogue_turns
        pieces = _cut(turns, limit)
        source = dialogue.source
        if len(pieces) > 1:
            source = source or f"whole dialogue {report.read['dialogues']}"
            report.note("added", "dialogues", f"cut to at most {limit} turns", place, len(pieces) - 1)
        for number, piece in enumerate(pieces, 1):
            if len(piece) < 2:
                report.skip("dialogues", "fewer than two turns", place)
                report.skip("utterances", "alone in its dialogue", place, len(piece))
            else:
                name = f"{dialogue.id}#{number}" if len(pieces) > 1 else dialogue.id
                yield CleanDialogue(name, piece, source, dialogue)


def _tokenised(dialogue: Dialogue, settings: CorpusSettings, report: Report, place: str) -> list[CleanTurn]:
    turns = []
    for index, turn in enumerate(dialogue.turns):
        text = strip_markup(turn.text)
        if text != turn.text:
            report.note(
                "cleaned", "utterances", "HTML styling, entities, colour codes or placeholders", place
            )
        if settings.drop_punctuation:
            text = without_punctuation(text)
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        if tokens := tokenise(text):
            speaker = turn.speaker or "AB"[index % 2]
            turns.append(CleanTurn(text.strip(), tokens, speaker, turn.labels, turn.trainable))
        else:
            report.skip("utterances", "no words once cleaned" if turn.text.strip() else "empty", place)
    return turns


def _continues(before: CleanTurn, turn: CleanTurn) -> bool:
    if before.speaker != turn.speaker or before.trainable != turn.trainable:
        return False
    return before.labels == turn.labels or _keys(*before.labels.items()) == _keys(*turn.labels.items())


@lru_cache(maxsize=1 << 12)
def _keys(*labels: tuple[str, str]) -> dict[str, str]:
    return {label_key(key): label_key(name) for key, name in labels}


def _fold(turns: list[CleanTurn]) -> list[CleanTurn]:
    runs: list[list[CleanTurn]] = []
    for turn in turns:
        if runs and _continues(runs[-1][-1], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    for pieces in runs:
        first = pieces[0]
        if len(pieces) > 1:
            first.text = " ".join(piece.text for piece in pieces)
            if any(may_contract(a.tokens[-1], b.tokens[0]) for a, b in pairwise(pieces)):
                first.tokens = tokenise(first.text)
            else:
                first.tokens = [token for piece in pieces for token in piece.tokens]
    return [pieces[0] for pieces in runs]


def _cut(turns: list[CleanTurn], limit: int) -> list[list[CleanTurn]]:
    if not limit or len(turns) <= limit:
        return [turns]
    starts = list(range(0, len(turns), limit))
    if starts[-1] == len(turns) - 1 and limit > 2:
        # The last turn would be left alone and lost, so it takes the one before it along.
        starts[-1] -= 1
    return [turns[start:end] for start, end in pairwise([*starts, len(turns)])]
