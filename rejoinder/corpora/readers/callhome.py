"""CALLHOME transcripts in LDC's text form: `start end speaker: text`."""

import re
from collections.abc import Iterator

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.transcripts import transcript
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

TIMED_LINE = re.compile(r"\d+(?:\.\d+)?\s+\d+(?:\.\d+)?\s+([A-Za-z]\d*)\s*:(.*)")
_LOOKS_TIMED = re.compile(r"\d+\.\d+\s")
_HESITATIONS = "u+[hm]+|e+r+m?|a+h+|e+h+|o+h+|h+m+|m+h*m+|huh|uh-?huh"
# In order: marks nest, and the words that stay must be freed before their neighbours go.
_MARKS = [
    (re.compile(r"\[\[[^\[\]]*\]\]"), " "),
    (re.compile(r"\{\{([^{}]*)\}\}"), r"\1"),
    (re.compile(rf"\[%?({_HESITATIONS})\]", re.IGNORECASE), r"\1"),
    (re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]"), " "),
    (re.compile(r"<\s*(?:[A-Za-z]+|\?)[\s_]"), " "),
    (re.compile(r"\(\(|\)\)|\*\*|[%&@+#]"), ""),
    (re.compile(r"[<>]|//|--|(?<=\w)-(?!\w)|(?<!\w)-"), " "),
]


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    utterances: list[tuple[str, list[str]]] = []
    for number, raw in file.lines():
        line = raw.strip()
        if match := TIMED_LINE.fullmatch(line):
            utterances.append((match[1].upper(), [match[2]]))
        elif not line or (line.startswith("#") and not (utterances and _is_overlap(line, utterances[-1][1]))):
            continue
        elif utterances and not _LOOKS_TIMED.match(line):
            utterances[-1][1].append(line)
        else:
            raise RejoinderError(f"{file.line(number)}: expected `start end speaker: text`.")
    yield transcript(file, [Turn(speech(" ".join(lines)), speaker) for speaker, lines in utterances], report)


def speech(text: str) -> str:
    """The words that were said, without the transcribers' marks."""
    for pattern, replacement in _MARKS:
        text = pattern.sub(replacement, text)
    return text


def _is_overlap(line: str, earlier: list[str]) -> bool:
    """A wrapped line that opens with the `#` of overlapping speech, unlike a `# comment`."""
    return line[1:2] not in ("", " ", "#") and ("#" in line[1:] or earlier[-1].count("#") % 2 == 1)
