"""SRT, WebVTT and ASS subtitles.

pysubs2 parses them once they are in their plainest form. Given a file as it is, it reads a broken timing,
a note or a cue's name as speech, drops a number that ends a cue, and ignores an ASS file's `Format:` line.
"""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from rejoinder.corpora.dialogue import Dialogue
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.cues import Cue, scenes
from rejoinder.corpora.readers.transcripts import NAMED
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_STAMPS = {"srt": r"\d{1,2}:\d{1,2}:\d{1,2}[.,]\d{1,3}", "vtt": r"(?:\d{1,4}:)?\d\d:\d\d\.\d{2,3}"}
_TIMING = {kind: re.compile(rf"{stamp}\s*-->\s*{stamp}") for kind, stamp in _STAMPS.items()}
_LOOKS_TIMED = re.compile(r"\d+:\d+.{0,20}->|.{0,20}-->\s*\d+:\d")
_VTT_BLOCK = re.compile(r"NOTE(?:\s|$)|(?:STYLE|REGION)$")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]*)>")
_VTT_TAG = re.compile(
    r"<rt\b[^<>]*>[^<>]*|</?(?:[cv]|lang|ruby|rt)(?:[\s.][^<>]*)?>|<[ibu]\.[^<>]*>|<\d+:[\d:.]+>"
)
_OVERRIDE = re.compile(r"\{[^{}]*\}")
_VTT_OVERRIDE = re.compile(r"\{(?:\\[^{}]*)?\}")
_DRAWING = re.compile(r"\{[^{}]*\\p[1-9][^{}]*\}.*?(?:\{[^{}]*\\p0[^{}]*\}|$)")
_ASS_FIELDS = ["layer", "start", "end", "style", "name", "marginl", "marginr", "marginv", "effect", "text"]
_ROLLING_GAP = 1.0


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    import pysubs2

    lines = [(number, line.strip()) for number, line in file.lines()]
    opening = next((line for _, line in lines if line), "").lower()
    if opening == "[script info]" or file.path.suffix in (".ass", ".ssa"):
        kind, text = "ass", _plain_events(file, lines)
    else:
        kind = "vtt" if opening.startswith("webvtt") or file.path.suffix == ".vtt" else "srt"
        text = _plain_cues(file, lines, kind)
    try:
        # Its warnings are about margins and layers, which are not read.
        with warnings.catch_warnings(action="ignore"):
            events = pysubs2.SSAFile.from_string(text, format_=kind, keep_html_tags=True).events
    except (pysubs2.Pysubs2Error, ValueError) as error:
        raise RejoinderError(f"{file.place}: is not valid {kind.upper()}: {error}") from error
    if not events:
        raise RejoinderError(f"{file.line(1)}: holds no {kind.upper()} cues.")
    cues = []
    for event in sorted(events, key=lambda event: event.start):
        text = _DRAWING.sub("", event.text)
        if event.is_comment or (text != event.text and not _OVERRIDE.sub("", text).strip()):
            report.count("cues")
            report.skip("cues", "a comment or a drawing", file.name)
            continue
        text = re.sub(r"\\[Nn]", "\n", (_VTT_OVERRIDE if kind == "vtt" else _OVERRIDE).sub("", text)).replace(
            r"\h", " "
        )
        if kind == "vtt":
            # Entities are decoded here and again in cleaning, and these two must come through both.
            text = re.sub("&(lt|amp);", r"&amp;\1;", text)
        unvoiced, *voiced = _VOICE.split(text)
        for voice, said in [(None, unvoiced), *zip(voiced[::2], voiced[1::2], strict=True)]:
            said = "\n".join(filter(None, map(str.strip, _VTT_TAG.sub("", said).splitlines())))
            if said or not voiced:
                cues.append(Cue(event.start / 1000, event.end / 1000, said, voice and voice.strip()))
    if kind == "vtt" and all(NAMED.match(cue.text) and not cue.voice for cue in cues):
        # Meeting software writes the speaker's name into every cue.
        named = [cue.text.split(":", 1) for cue in cues]
        cues = [replace(cue, voice=who, text=said) for cue, (who, said) in zip(cues, named, strict=True)]
    yield from scenes(
        _unrolled(cues, file, report), file, file.name, settings.silence_seconds, "cues", report
    )


def _unrolled(cues: list[Cue], file: File, report: Report) -> list[Cue]:
    """Rolling captions show each line again above the next. In other files, a repeat was said twice."""
    fresh = [cues[0].text if cues else "", *(_new_text(before, cue) for before, cue in pairwise(cues))]
    rolled = sum(text not in ("", cue.text) for cue, text in zip(cues, fresh, strict=False))
    if not rolled or 4 * rolled < sum(map(bool, fresh)) - 1:
        return cues
    report.note("cleaned", "cues", "repeats the rolling caption before", file.name, rolled)
    return [replace(cue, text=text) for cue, text in zip(cues, fresh, strict=True)]


def _new_text(before: Cue, cue: Cue) -> str:
    if cue.voice != before.voice or (cue.start or 0) - (before.end or 0) > _ROLLING_GAP:
        return cue.text
    shown = before.text.splitlines()[-4:]
    for start in range(len(shown)):
        repeated = "\n".join(shown[start:])
        if cue.text.startswith(repeated) and not cue.text[len(repeated) :][:1].strip():
            return cue.text[len(repeated) :].strip()
    return cue.text


def _plain_cues(file: File, lines: list[tuple[int, str]], kind: str) -> str:
    """Each timing, followed by its text on one line."""
    cues: list[tuple[str, list[str]]] = []
    above: list[str] = []
    numbered = in_note = False
    for number, line in lines:
        if timing := _TIMING[kind].match(line):
            last = next((index for index in reversed(range(len(above))) if above[index]), None)
            if last is not None:
                numbered = numbered if cues else above[last].isdigit()
                alone, adjacent = last > 0 and not above[last - 1], last == len(above) - 1
                is_number = (
                    above[last].isdigit() and (alone or adjacent) and (numbered or (alone and adjacent))
                )
                if is_number or (kind == "vtt" and alone and adjacent):
                    del above[last]
            above, in_note = [], False
            cues.append((timing[0], above))
        elif kind == "vtt" and (in_note or (_VTT_BLOCK.match(line) and above[-1:] == [""])):
            in_note = bool(line)
        elif _LOOKS_TIMED.match(line):
            raise RejoinderError(f"{file.line(number)}: {line[:60]!r} is not a valid {kind.upper()} timing.")
        else:
            above.append(line)
    # The empty override tag keeps pysubs2 from taking a cue that is one number for the next cue's.
    return "".join(f"{timing}\n{{}}" + r"\N".join(filter(None, text)) + "\n\n" for timing, text in cues)


def _plain_events(file: File, lines: list[tuple[int, str]]) -> str:
    """The events with their fields in the usual order. One that is repeated on another layer counts once."""
    names = _ASS_FIELDS
    events: dict[str, None] = {}
    for number, line in lines:
        kind, _, rest = line.partition(":")
        if kind.lower() == "format" and "text" in (listed := rest.lower().replace(" ", "").split(",")):
            names = listed
        elif kind.lower() in ("dialogue", "comment") and (names is not _ASS_FIELDS or rest.count(",") > 1):
            # Only the text may hold commas.
            *before, rest = rest.split(",", names.index("text"))
            fields = [*before, *rest.rsplit(",", len(names) - len(before) - 1)]
            event = dict(zip(names, map(str.strip, fields), strict=False))
            start, end = (event.get(edge, "") for edge in ("start", "end"))
            if len(fields) < len(names) or not all(re.fullmatch(_STAMPS["srt"], at) for at in (start, end)):
                raise RejoinderError(
                    f"{file.line(number)}: an event needs {len(names)} fields, with a start and an end."
                )
            events[f"{kind.title()}: 0,{start},{end},Default,,0,0,0,,{event['text']}"] = None
    return "\n".join(["[Events]", *events])
