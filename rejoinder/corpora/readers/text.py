"""Text of one utterance a line with blank lines between dialogues, and `Human:`/`Assistant:` transcripts."""

import re
from collections.abc import Iterator
from itertools import groupby

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.cues import SESSION_TURNS, without_lead, without_symbols
from rejoinder.corpora.readers.messages import transcript
from rejoinder.corpora.readers.roles import conversation, role_of
from rejoinder.corpora.readers.transcripts import NAMED, ROLE_MARK, named_turns
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_CAPTION = re.compile(r"\[[^\[\]]*\]|[♪♫♬]")
_RULE = re.compile(
    r"^(?:[-=*_]{3,}|<\|endoftext\|>|[-=#* ]*(?:Conversation|Dialogue|Chat) #?\d+[-=:* ]*)$", re.MULTILINE
)
_CLOCK = r"\d\d?:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?"
_STRUCTURES = {
    "timestamps": (
        rf"\W{{0,2}}(?:\d\d?:\d\d|\d{{1,4}}[./-]\d\d?[./-]\d)|\d+\.\d+\s+\d+\.\d+\s|\{{\d+\}}\{{\d*\}}"
        rf"|[^:]{{1,40}}(?:\s\s|[\[(][^\[(]{{0,24}}| [-–—] [\w/., ]{{0,24}}){_CLOCK}[\])]?(?::|$)",
        1 / 3,
    ),
    "JSON or Python values": (r"""[\[{(]\s*["'{\[]|"[^"]+"\s*:""", 1 / 2),
    "markup tags or <names>": (r"<(?!/?(?:[ibus]|em|strong|font|span)\b)[^\s<>]+(?: [^<>]*)?>", 1 / 2),
    "fields between tabs": (r"(?![^\t]{1,40}: ?\t[^\t]*$)[^\t]+\t", 2 / 3),
    "fields between bars": (r"[^|]*\||.* \+\+\+\$\+\+\+ ", 2 / 3),
    "fields between commas or semicolons": (
        r'"?[A-Za-z0-9_-]{1,20}"?(?:;\S|,"|,\S.*,\S)|\d+,\D|".*"[,;]"',
        2 / 3,
    ),
    "numbers": (r"\d+[.):]?\s", 2 / 3),
    "YAML or named fields": (
        r"- - |- [a-z_]+: |[a-z_]+:$|[\w.]+ ?=|(?i:speaker|role|text|content|id|label):",
        1 / 3,
    ),
}
"""What lines can hold besides speech: its pattern, and the share of lines that must open with it."""
_SAMPLE_LINES = 200
_TITLE_LINES = 2


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    lines = list(_lines(file))
    top = [index for index, line in enumerate(lines[:_SAMPLE_LINES]) if line]
    start = next((index for index in top[: _TITLE_LINES + 1] if ROLE_MARK.search(lines[index])), None)
    if start is not None and _is_chat(lines[start : start + _SAMPLE_LINES]):
        report.skip("lines", "above the first speaker", file.name, top.index(start))
        return _chats("\n".join(lines[start:]), report)
    if settings.format is None:
        _refuse_structure(file, lines)
    return _plain(file, lines, report)


def _lines(file: File) -> Iterator[str]:
    for number, line in file.lines():
        if "\0" in line:
            raise RejoinderError(f"{file.line(number)}: holds binary data, not text.")
        yield line.strip()


def _is_chat(lines: list[str]) -> bool:
    said = transcript("\n".join(lines))
    names = [match[1] if (match := NAMED.fullmatch(line)) else None for line in lines if line]
    # Where every line names its speaker, plain text reads it, and keeps any further speakers too.
    if (
        all(names)
        and not ("Assistant" in names and all(map(role_of, names)))
        and "system" not in map(role_of, names)
    ):
        return False
    return {"user", "assistant"} <= {role for role, _ in said}


def _refuse_structure(file: File, lines: list[str]) -> None:
    sample = [(number, line[:500]) for number, line in enumerate(lines[:_SAMPLE_LINES], 1) if line]
    for name, (pattern, share) in _STRUCTURES.items():
        found = [(number, line) for number, line in sample if re.match(pattern, line)]
        if len(found) >= max(2, share * len(sample)):
            raise RejoinderError(
                f"{file.line(found[0][0])}: the lines hold {name}, as in {found[0][1][:60]!r}, which would "
                "be learnt as speech. Save the file as a table with a header row, or pass --format text to "
                "read every line as an utterance."
            )


def _chats(text: str, report: Report) -> Iterator[Dialogue]:
    """A ruled line ends a chat. So does a wider gap before the user speaks than the gaps within one."""
    spaced = len(re.findall(r"\n\n(?:### ?)?(?:assistant|ai|bot) ?:", text, re.IGNORECASE))
    tight = len(re.findall(r"[^\n]\n(?:### ?)?(?:assistant|ai|bot) ?:", text, re.IGNORECASE))
    gap = re.compile(rf"\n{{{3 if spaced > tight else 2},}}(?!\n)")
    chats: list[list[str]] = []
    answered = False
    for section in filter(str.strip, _RULE.split(text)):
        for block in gap.split(section.strip()):
            said = transcript(block)
            if not chats or (said and said[0].role != "assistant" and answered):
                chats.append([])
                answered = False
            chats[-1].append(block)
            answered = answered or any(role == "assistant" for role, _ in said)
    for number, blocks in enumerate(chats, 1):
        turns, briefs = conversation(transcript("\n\n".join(blocks)), True, "", f"dialogue {number}", report)
        yield Dialogue(turns, str(number), foldable=True, briefs=briefs)


def _plain(file: File, lines: list[str], report: Report) -> Iterator[Dialogue]:
    blocks = [list(block) for filled, block in groupby(lines, bool) if filled]
    if all(len(block) == 1 for block in blocks):
        # Double-spaced text: its blank lines separate nothing.
        blocks = [[line for (line,) in blocks]] if blocks else []
    for number, block in enumerate(blocks, 1):
        said = named_turns("\n".join(block))
        if not said and len(block) > 2 and (said := named_turns("\n".join(block[1:]))):
            report.skip("lines", "above the first speaker", file.name)
        said = said or [("", without_lead(without_symbols(line).strip())) for line in block]
        turns = []
        for speaker, text in said:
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
