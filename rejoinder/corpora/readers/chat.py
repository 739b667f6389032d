"""TalkBank CHAT transcripts, parsed by pylangacq."""

import re
from collections.abc import Iterator

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.transcripts import transcript
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

MAX_BRACKETS = 500
_SPEAKER_LINE = re.compile(r"\*([^\s:]*):(.*)")
_UNINTELLIGIBLE = frozenset(["xxx", "yyy", "www", "xx", "yy"])
_EVENT = re.compile(
    r"&[=*{}][^\s<>]+|[\x15•·](?:%\w+:[^\x15•·]*|\d+_\d+-?)[\x15•·]|(?<!\S)\d+_\d+(?=\n)|[⌈⌉⌊⌋][2-9]?"
)
"""A laugh or gesture, another speaker's interjection, a media bullet, or an overlap mark."""
_PROSODY = re.compile(
    r"(?<!\S)[∙.]h+\b|(?<=\w):+|[↑↓↕↻⇗↗→↘⇘∞≡∙•∆∇°▔▁☺♋⁎⁑⁇◉§∮∬∾⤇⤆≈≋‡„=<>]|Ϋ(?![Ά-ώ])|(?<![Ά-ώ])Ἡ"
)
"""The marks of conversation analysis: breath, lengthening, pitch, pace and voice quality."""


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    import pylangacq

    # A line without a speaker holds a pause.
    tiers = "".join(f"*{speaker}:\t{' '.join(lines)}\n" for speaker, lines in _main_tiers(file) if speaker)
    tiers = _EVENT.sub("", tiers)
    try:
        # Strict parsing refuses real TalkBank files.
        utterances = pylangacq.CHAT.from_strs([tiers], strict=False, parallel=False).utterances()
    except ValueError as error:
        raise RejoinderError(f"{file.place}: is not valid CHAT: {error}") from error
    yield transcript(
        file, [Turn(_speech(line.audible or ""), line.participant) for line in utterances], report
    )


def _main_tiers(file: File) -> list[tuple[str, list[str]]]:
    """Checked here because the parser's errors do not give the line."""
    tiers: list[tuple[str, list[str]]] = []
    current: list[str] = []
    brackets = 0
    for number, line in file.lines():
        if match := _SPEAKER_LINE.match(line):
            current, brackets = [match[2].strip()], 0
            tiers.append((match[1], current))
        elif line.startswith(("@", "%")):
            current, brackets = [], 0
        elif line[:1].isspace() or not line:
            current.append(line.strip())
        else:
            raise RejoinderError(f"{file.line(number)}: a CHAT line starts with @, %, a tab or `*SPEAKER:`.")
        brackets += line.count("<")
        if brackets > MAX_BRACKETS:
            raise RejoinderError(f"{file.line(number)}: has more than the limit of {MAX_BRACKETS} <groups>.")
    return tiers


def _speech(audible: str) -> str:
    """The parser leaves in `xxx`, marks of intonation, and the plus signs of compounds and terminators."""
    words = re.sub(r'\+[/"]*', " ", _PROSODY.sub("", audible)).split()
    return " ".join(word for word in words if word not in _UNINTELLIGIBLE)
