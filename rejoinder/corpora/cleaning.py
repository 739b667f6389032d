"""From a reader's dialogues to tokenised ones: markup out, empty turns out, folded and cut."""

import html
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise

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
_ENTITY = re.compile(r"&(?:amp|quot|apos|lt|gt|nbsp|#\d{1,6}|#x[0-9a-fA-F]{1,5});")


@dataclass(slots=True)
class CleanTurn:
    text: str
    tokens: list[str]
    speaker: str
    labels: Mapping[str, str]
    trainable: bool


@dataclass(frozen=True, slots=True)
class CleanDialogue:
    id: str
    turns: list[CleanTurn]
    source: str | None
    origin: Dialogue


def strip_markup(text: str) -> str:
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if "<" in text:
        text = _STYLE_TAG.sub("", _LINE_BREAK.sub(" ", text))
    return _ENTITY.sub(lambda match: html.unescape(match[0]), text) if "&" in text else text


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
            report.note("cleaned", "utterances", "HTML styling, entities or colour codes", place)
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


def _fold(turns: list[CleanTurn]) -> list[CleanTurn]:
    folded = []
    for _, run in groupby(turns, lambda turn: (turn.speaker, turn.labels, turn.trainable)):
        first, *rest = pieces = list(run)
        if rest:
            first.text = " ".join(piece.text for piece in pieces)
            if any(may_contract(a.tokens[-1], b.tokens[0]) for a, b in pairwise(pieces)):
                first.tokens = tokenise(first.text)
            else:
                first.tokens = [token for piece in pieces for token in piece.tokens]
        folded.append(first)
    return folded


def _cut(turns: list[CleanTurn], limit: int) -> list[list[CleanTurn]]:
    if not limit or len(turns) <= limit:
        return [turns]
    starts = list(range(0, len(turns), limit))
    if starts[-1] == len(turns) - 1 and limit > 2:
        # The last turn would be left alone and lost, so it takes the one before it along.
        starts[-1] -= 1
    return [turns[start:end] for start, end in pairwise([*starts, len(turns)])]
