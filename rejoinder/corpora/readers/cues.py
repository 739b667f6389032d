"""From timed captions to dialogues, for every subtitle format.

Where subtitles do not say who speaks, each sentence is taken as a turn and speakers alternate.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import regex

from rejoinder.corpora.cleaning import strip_markup
from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report
from rejoinder.corpora.tokeniser import is_word

SESSION_TURNS = 4

_ADVERT = re.compile(
    r"opensubtitles|addic7ed|subscene|podnapisi|advertise your product|become vip member|rate this subtitle"
    r"|^\W{0,9}(?:subtitle[sd]?|subs|caption(?:s|ed|ing)|(?:re-?)?sync\w{0,8}|transcript|translation)\b"
    r"(?: ?(?:and|&|,|\w{1,12}ed|corrections?)){0,4} ?(?:by\b|:)"
    r"|^\W{0,9}(?:ripped|translated|corrected|encoded) by\b|^\W{0,9}(?:https?://|www\.)\S+$",
    re.IGNORECASE | re.MULTILINE,
)
_NOT_SPEECH = {
    "sound captions": re.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|［[^［］]*］|【[^【】]*】"),
    "song lyrics": re.compile(r"[♪♫♬]+[^♪♫♬\n]*(?:\n[^♪♫♬\n]*[♪♫♬]+|[♪♫♬]*)|^# .*", re.MULTILINE),
}
_DASH = re.compile(r"(?:[-‐–—－]+|>>+|ـ+(?= ))\s*")
_INNER_DASH = regex.compile(r"(?<=[\p{STerm}…][\"”]?) (?=[-–—] ?[\p{Lu}\p{Lo}])| (?=>> )")
_NAME = regex.compile(r"\p{Lu}[\p{Lu}\d .'#-]{0,24}:(?![\d/])\s*")
_CLOSED = r"[\s\"'\p{Pi}\p{Pf}\p{Pe}＞]{0,4}$"
_FINISHED = regex.compile(rf"(?:[\p{{STerm}}…⋯‥—\u037e-]|(?<=\p{{Greek}} ?);){_CLOSED}")
_FULL_STOP = regex.compile(rf"(?<!\.)(?![?!？！؟‼⁉])\p{{STerm}}{_CLOSED}")
_CASELESS = regex.compile(r"[\p{Lo}ー][^\p{L}]*$")
_TRAILS_OFF = ("...", "…")
_CARRIED_ON = re.compile(r"(?<![-–])\s*[-–]$|\s*[→➡⇒―]$")
"""Swedish and Finnish subtitles carry a sentence on with a dash, and Japanese ones with an arrow."""
_DIRECTION = dict.fromkeys([0x61C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A)])
_MIRRORED = regex.compile(r"^([.!،]|\.\.\.(?=.*-$))\s*([\p{Arabic}\p{Hebrew}].*?)\s*(-?)$", regex.MULTILINE)
"""For old players, right-to-left lines are typed with the closing stop first and the speaker's dash last."""


@dataclass(frozen=True, slots=True)
class Cue:
    start: float | None
    """In seconds, like `end`; None where the file does not say."""
    end: float | None
    text: str
    voice: str | None = None


def without_lead(line: str) -> str:
    """A line without the dash or `NAME:` that announces a speaker."""
    for mark in (_DASH, _NAME):
        if match := mark.match(line):
            line = line[match.end() :]
    return line


def without_symbols(text: str) -> str:
    # "¤" is what a music note becomes in a wrongly converted subtitle.
    return strip_markup(text).replace("¤", " ")


def scenes(
    cues: Sequence[Cue], file: File, source: str, silence: float, unit: str, report: Report
) -> Iterator[Dialogue]:
    """The stretches of talk between long silences."""
    report.count(unit, len(cues))
    spoken = [(cue, parts) for cue in cues if (parts := _speech(cue, file, unit, report))]
    # Where cues rarely end in a stop, as in Chinese or automatic captions, a missing one says nothing.
    punctuated = 4 * sum(bool(_FINISHED.search(parts[-1][1])) for _, parts in spoken) >= len(spoken)
    # Japanese and Arabic subtitles often mark questions and exclamations, but leave out full stops.
    stopped = 4 * sum(bool(_FULL_STOP.search(parts[-1][1])) for _, parts in spoken) >= len(spoken)
    dashed = any(
        _CARRIED_ON.search(before[-1][1]) and after[0][0] and after[0][1][0].islower()
        for (_, before), (_, after) in pairwise(spoken)
    )
    stretches: list[list[tuple[str | None, list[str]]]] = [[]]
    clock: float | None = None
    for cue, parts in spoken:
        if cue.start is not None and clock is not None and cue.start - clock > silence:
            stretches.append([])
        clock = cue.end
        turns = stretches[-1]
        for announced, text in parts:
            voice, pieces = turns[-1] if turns else (None, [""])
            last, same = pieces[-1], bool(turns) and cue.voice in (None, voice)
            carried = same and text is parts[0][1] and _CARRIED_ON.search(last)
            if carried and (text[0].islower() or (dashed and announced) or last[-1] not in "-–"):
                pieces[-1:] = last[: carried.start()], text
            elif same and not announced and _continues(last, text, punctuated, stopped):
                pieces.append(text.lstrip(".… ") if last.endswith(_TRAILS_OFF) else text)
            else:
                turns.append((cue.voice, [text]))
                continue
            report.note("joined", unit, "continues the sentence before", file.name)
    for number, turns in enumerate(filter(None, stretches), 1):
        yield Dialogue(
            tuple(Turn(" ".join(pieces), voice) for voice, pieces in turns),
            id=str(number),
            source=source,
            document=file.name,
            foldable=any(voice for voice, _ in turns),
            cut_turns=SESSION_TURNS,
        )


def _speech(cue: Cue, file: File, unit: str, report: Report) -> list[tuple[bool, str]]:
    """What each speaker in a cue says, and whether a dash or name announces them."""
    place = (
        file.name
        if cue.start is None
        else f"{file.name} at {cue.start // 60:.0f}:{cue.start % 60 // 1:02.0f}"
    )
    text = "\n".join(" ".join(line.split()) for line in without_symbols(cue.text).splitlines())
    if not text.isascii():
        text = _MIRRORED.sub(r"\3\2\1", text.translate(_DIRECTION))
    if _ADVERT.search(text):
        report.skip(unit, "an advert or a subtitler's credit", place)
        return []
    removed = []
    for kind, pattern in _NOT_SPEECH.items():
        text, found = pattern.subn(" ", text)
        removed += [kind] if found else []
    parts: list[tuple[bool, list[str]]] = []
    for line in _INNER_DASH.sub("\n", text).splitlines():
        words = without_lead(line.strip())
        if (announced := words != line.strip()) or not parts:
            parts.append((announced, []))
        parts[-1][1].append(words)
    speech = [(announced, said) for announced, lines in parts if is_word(said := " ".join(lines).strip())]
    if not speech:
        report.skip(unit, f"only {' and '.join(removed)}" if removed else "no words", place)
    elif removed:
        report.note("cleaned", unit, " and ".join(removed), place)
    return speech


def _continues(previous: str, text: str, punctuated: bool, stopped: bool) -> bool:
    if previous.endswith(_TRAILS_OFF):
        return text.startswith(_TRAILS_OFF) or text[0].islower()
    if previous.endswith((",", "，", "、", "،", "؛")):
        return True
    return not _FINISHED.search(previous) and (stopped if _CASELESS.search(previous) else punctuated)
