"""Plain text: one utterance a line, and blank lines between dialogues."""

import re
from collections.abc import Iterator
from itertools import groupby

import regex

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.cues import SESSION_TURNS, without_lead, without_symbols
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_NAMED = regex.compile(r"(\p{L}[\p{L}\d._-]{0,19}(?: [\p{Lu}\d][\p{L}\d]{0,19})?) ?:\s+(.*)")
_CAPTION = re.compile(r"\[[^\[\]]*\]|[♪♫♬]")


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    blocks = [list(lines) for filled, lines in groupby(_lines(file), bool) if filled]
    if all(len(block) == 1 for block in blocks):
        # Double-spaced text: its blank lines separate nothing.
        blocks = [[line for (line,) in blocks]] if blocks else []
    for number, block in enumerate(blocks, 1):
        named = [match for line in block if (match := _NAMED.fullmatch(line))]
        if len(named) == len(block):
            said = [(match[2], match[1]) for match in named]
        else:
            said = [(without_lead(without_symbols(line).strip()), "") for line in block]
        turns = []
        for text, speaker in said:
            speech, captions = _CAPTION.subn(" ", text)
            if captions:
                report.note("cleaned", "utterances", "sound captions or music notes", file.name)
            if speech.strip():
                turns.append(Turn(speech, speaker or None))
            else:
                # Left out here, so that the speakers of the lines around it still alternate.
                report.count("utterances")
                report.skip("utterances", "no words once cleaned", file.name)
        yield Dialogue(
            tuple(turns), str(number), foldable=True, cut_turns=SESSION_TURNS if len(blocks) == 1 else 0
        )


def _lines(file: File) -> Iterator[str]:
    for number, line in file.lines():
        if "\0" in line:
            raise RejoinderError(f"{file.line(number)}: holds binary data, not text.")
        yield line.strip()
