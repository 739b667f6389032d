"""WhatsApp exports from Android and iOS. Dates are only recognised, so their order never matters."""

from collections.abc import Iterator

import regex

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_MONTH = r"[\p{L}\p{M}]{3,12}\.?"
_DATE = (
    r"(?:\p{L}{2,9}\.?,? )?(?:\d{1,4}[./\-年년] ?\d{1,2}[./\-月월] ?\d{1,4}|\d\d?/\d\d?"
    rf"|\d\d?\.?[ /-](?:de )?{_MONTH},?[ /-](?:de )?\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
)
_TIME = r"\d\d?(?:[:.]| ?h ?)\d\d(?:[:.]\d\d)?"
# The words around the time are "PM", "klo", "午後", "in the morning" and the like.
_STAMP = rf"(?:{_DATE}\D{{1,14}}{_TIME}|{_TIME}\D{{1,14}}{_DATE})[^\d\[\]:]{{0,20}}?"
_OPENING = regex.compile(rf"\[{_STAMP}\]:? ?|{_STAMP}(?: [-–] |: )")
_SENT = regex.compile(r'([^:"“„«]{1,80}?) ?[:：](?: |$)(.*)')
_DIRECTION = regex.compile(r"[\u200f\u202a-\u202e\u2066-\u2069\u061c]")
_MARK = "\u200e"
"""iOS puts it before whatever the app wrote, in every language."""
_BY_THE_APP = regex.compile(
    rf"{_MARK}?<(?:\p{{L}}[^<>]{{0,60}} [^<>]{{0,200}}|\p{{Lo}}+)>$"
    rf"|^[^\n]*{_MARK}document omitted$|{_MARK}[\p{{L}} ]+ omitted$"
    r"|^(?:\S+\.\w{2,4} \([^()]+\)|.+\.\w{2,4} \(file attached\)|null|location: https?://\S+"
    r"|(?:image|video|audio|sticker|GIF|document|Contact card) omitted|live location shared"
    r"|Missed (?:group )?(?:voice|video) call|Waiting for this message"
    r"|This message was deleted|You deleted this message|Diese Nachricht wurde gelöscht"
    r"|Du hast diese Nachricht gelöscht|Se eliminó este mensaje|Eliminaste este mensaje"
    r"|Ce message a été supprimé|Vous avez supprimé ce message|Mensagem apagada"
    r"|Questo messaggio è stato eliminato|Dit bericht is verwijderd)\.?$"
    r"|^OPTION: .* \(\d+ votes?\)$|^Messages and calls are end-to-end encrypted.*"
)


def _after_stamp(line: str) -> str | None:
    line = _DIRECTION.sub("", line).strip().lstrip(_MARK)
    # The stamp is found in a copy of the same length, as the text needs its marks.
    match = _OPENING.match(regex.sub(r"[\u202f\xa0\u200e]", " ", line[:80]))
    return line[match.end() :] if match else None


def is_export(head: str) -> bool:
    return _after_stamp(head.partition("\n")[0]) is not None


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    messages: list[tuple[str | None, list[str]]] = []
    for number, line in file.lines():
        if (rest := _after_stamp(line)) is not None:
            sent = _SENT.fullmatch(rest)
            messages.append((sent[1].strip(f"{_MARK}~ \u202f"), [sent[2]]) if sent else (None, []))
        elif messages:
            messages[-1][1].append(line.strip())
        elif line.strip():
            raise RejoinderError(f"{file.line(number)}: a WhatsApp message starts with its date and time.")
    turns = []
    for sender, lines in messages:
        by_the_app = not sender or lines[0].startswith((_MARK, "POLL:"))
        text = "" if by_the_app else "\n".join(_BY_THE_APP.sub("", line).strip() for line in lines)
        if text.strip():
            turns.append(Turn(text.strip(), sender))
    report.count("utterances", len(messages) - len(turns))
    report.skip("utterances", "a notice, an attachment or deleted", file.name, len(messages) - len(turns))
    yield Dialogue(tuple(turns), file.path.stem, source=file.name, foldable=True)
