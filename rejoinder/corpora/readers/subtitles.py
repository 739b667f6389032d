"""SRT, WebVTT and ASS subtitles, parsed by pysubs2."""

import re
import warnings
from collections.abc import Iterator

from rejoinder.corpora.dialogue import Dialogue
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.cues import Cue, scenes
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_STAMPS = {"srt": r"\d{1,2}:\d{1,2}:\d{1,2}[.,]\d{1,3}", "vtt": r"(?:\d{1,4}:)?\d\d:\d\d\.\d{2,3}"}
_TIMING = {kind: re.compile(rf"{stamp} *--> *{stamp}") for kind, stamp in _STAMPS.items()}
_LOOKS_TIMED = re.compile(r"\d+:\d+.{0,20}->|.{0,20}--> *\d+:\d")
_VOICE = re.compile(r"<v[ .][^<>]*>")
_VTT_TAG = re.compile(r"</?(?:[cv]|lang|ruby)(?:[ .][^<>]*)?>|<[\d:.]+>|<rt>[^<>]*</rt>")
_OVERRIDE = re.compile(r"\{[^{}]*\}")


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    import pysubs2

    lines = [(number, line.strip()) for number, line in file.lines()]
    opening = next((line for _, line in lines if line), "").lower()
    if opening == "[script info]" or file.path.suffix in (".ass", ".ssa"):
        kind, text = "ass", _checked_events(file, lines)
    else:
        kind = "vtt" if opening.startswith("webvtt") or file.path.suffix == ".vtt" else "srt"
        text = _checked_cues(file, lines, kind)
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
        if event.is_comment or re.search(r"\\p[1-9]", event.text):
            report.count("cues")
            report.skip("cues", "a comment or a drawing", file.name)
            continue
        text = re.sub(r"\\[Nn]", "\n", _OVERRIDE.sub("", event.text)).replace(r"\h", " ")
        cues.append(Cue(event.start / 1000, event.end / 1000, _VTT_TAG.sub("", _VOICE.sub("\n- ", text))))
    yield from scenes(cues, file, file.name, settings.silence_seconds, "cues", report)


def _checked_cues(file: File, lines: list[tuple[int, str]], kind: str) -> str:
    """Timing and text lines only: pysubs2 would read a broken timing, a note or a cue's name as speech."""
    kept: list[str] = []
    in_cue = False
    for number, line in lines:
        if _TIMING[kind].match(line):
            in_cue = True
        elif _LOOKS_TIMED.match(line):
            raise RejoinderError(f"{file.line(number)}: {line[:60]!r} is not a valid {kind.upper()} timing.")
        elif not line and kind == "vtt":
            in_cue = False
        if in_cue and (line or kept[-1:] != [""]):
            kept.append(line)
    # pysubs2 takes a number that ends a cue for the next cue's; WebVTT has had those removed already.
    return "\n".join(f"{line} {{}}" if kind == "vtt" and line.isdigit() else line for line in kept)


def _checked_events(file: File, lines: list[tuple[int, str]]) -> str:
    events = [(number, line) for number, line in lines if line.startswith(("Dialogue:", "Comment:"))]
    for number, line in events:
        fields = line.split(",", 9)
        if len(fields) < 10 or not all(re.fullmatch(_STAMPS["srt"], time.strip()) for time in fields[1:3]):
            raise RejoinderError(f"{file.line(number)}: an event needs ten fields, with a start and an end.")
    return "\n".join(["[Events]", *(line for _, line in events)])
