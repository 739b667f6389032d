"""What the formats for recorded speech share."""

from collections.abc import Sequence

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report


def transcript(file: File, turns: Sequence[Turn], report: Report) -> Dialogue:
    """One recording as one dialogue, less the lines that held only a laugh or a noise and its full stop."""
    spoken = tuple(turn for turn in turns if any(map(str.isalnum, turn.text)))
    report.count("utterances", len(turns) - len(spoken))
    report.skip("utterances", "only noises or transcribers' marks", file.name, len(turns) - len(spoken))
    return Dialogue(spoken, file.path.stem, source=file.name, foldable=True)
