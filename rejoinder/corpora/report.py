"""The account that loading keeps, so that nothing is dropped silently."""

from dataclasses import dataclass, field

_EXAMPLES = 3


@dataclass
class Note:
    action: str
    """What was done: "skipped", "folded", "cut", "joined", "removed" and so on."""
    unit: str
    """What is counted, in the plural: "files", "dialogues", "utterances", "cues"."""
    reason: str
    count: int = 0
    examples: list[str] = field(default_factory=list)
    """The first few places."""


@dataclass
class Report:
    formats: dict[str, int] = field(default_factory=dict)
    """Files read, by format."""
    read: dict[str, int] = field(default_factory=dict)
    """Dialogues and utterances before cleaning, and the format's own units, such as cues or rows."""
    notes: list[Note] = field(default_factory=list)
    splitting: str = ""
    """How the splits were decided."""

    def count(self, unit: str, count: int = 1) -> None:
        self.read[unit] = self.read.get(unit, 0) + count

    def note(self, action: str, unit: str, reason: str, place: str = "", count: int = 1) -> None:
        if not count:
            return
        note = next((n for n in self.notes if (n.reason, n.unit, n.action) == (reason, unit, action)), None)
        if note is None:
            note = Note(action, unit, reason)
            self.notes.append(note)
        note.count += count
        if place and len(note.examples) < _EXAMPLES and place not in note.examples:
            note.examples.append(place)

    def skip_row(self, reason: str, place: str) -> None:
        """Without the folders in `place`: a report is cached, and its corpus may move."""
        self.skip("rows", reason, place.rpartition("/")[2])

    def summary(self) -> str:
        """How the files were read and what was done to them, in a few sentences for a message."""
        formats = [f"Read as {', '.join(self.formats)}."] if self.formats else []
        notes = [f"{n.action.capitalize()} {n.unit}: {n.count:,} ({n.reason})." for n in self.notes]
        return " ".join(formats + notes)

    def skip(self, unit: str, reason: str, place: str = "", count: int = 1) -> None:
        self.note("skipped", unit, reason, place, count)
