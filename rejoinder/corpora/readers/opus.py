"""OpenSubtitles as OPUS publishes it: XML sentences, tokenised or raw, in one folder for each film."""

import io
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from rejoinder.corpora.dialogue import Dialogue
from rejoinder.corpora.files import File
from rejoinder.corpora.readers.cues import Cue, scenes
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

MAX_DEPTH = 32
_TIME = re.compile(r"(\d{1,3}):(\d\d):(\d\d)(?:[,.](\d{1,3}))?")
_SPACED_TAG = re.compile(r"< ?/? ?[ibu] ?>")


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    cues = []
    depth = 0
    try:
        for event, element in iterparse(io.StringIO(file.text()), ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise RejoinderError(f"{file.place}: elements are nested past the limit of {MAX_DEPTH}.")
            if event == "end" and element.tag.rpartition("}")[2] == "s":
                cues.append(_sentence(element))
                element.clear()
    except ParseError as error:
        cause = str(error).partition(":")[0]
        raise RejoinderError(f"{file.line(error.position[0])}: is not valid XML: {cause}.") from error
    except DefusedXmlException as error:
        raise RejoinderError(f"{file.place}: declares XML entities, which are not read.") from error
    if not cues:
        report.skip("files", "XML without <s> sentences", file.name)
    film = str(PurePosixPath(file.name).parent)
    yield from scenes(cues, file, film, settings.silence_seconds, "sentences", report)


def _sentence(element: Element) -> Cue:
    """A sentence has no start or end time where it shares a cue with its neighbour."""
    times = [(time.get("id", ""), _seconds(time)) for time in element.iterfind(".//{*}time")]
    start = times[0][1] if times and not times[0][0].endswith("E") else None
    end = times[-1][1] if times and not times[-1][0].endswith("S") else None
    return Cue(start, end, _SPACED_TAG.sub("", " ".join(" ".join(element.itertext()).split())))


def _seconds(time: Element) -> float | None:
    if match := _TIME.match(time.get("value", "")):
        hours, minutes, seconds, fraction = match.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")
    return None
