"""ParlAI's two text formats: `text:` and `labels:` fields, and the numbered lines of PersonaChat and bAbI."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rejoinder.corpora.dialogue import Dialogue, Turn
from rejoinder.corpora.files import File
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

OPENING = re.compile(
    r"1 (?:your|partner's) persona:|(?=1 )(?:\d+ [^\t\n]*\n){0,60}\d+ [^\t\n]+\t[^\t\n]"
    r"|(?=(?:\w+:[^\t\n]*\t)*text:)(?:[^\n]*\n)?(?:[^\t\n]*\t)*(?:labels|eval_labels|episode_done):"
)
_NUMBERED = re.compile(r"(\d+)[ \xa0](.*)")
_PERSONA = re.compile(r"(your|partner's|their) persona: ?(.*)")


@dataclass
class _Episode:
    turns: list[Turn] = field(default_factory=list)
    personas: dict[str, list[str]] = field(default_factory=dict)
    waiting: list[str] = field(default_factory=list)
    """Lines without a label, which ParlAI shows together with the next."""

    def add(self, text: str, labels: str, reward: str) -> None:
        for line in _unescaped(text).split("\n"):
            if match := _PERSONA.match(line):
                self.personas.setdefault("B" if match[1] == "your" else "A", []).append(match[2].strip())
            else:
                self.waiting.append(line)
        if labels.strip():
            self._ask()
            reply = _unescaped(labels.partition("|")[0])
            self.turns.append(Turn(reply, "B", trainable=not reward.strip().startswith("-")))

    def _ask(self) -> None:
        if self.waiting:
            self.turns.append(Turn("\n".join(self.waiting), "A"))
        self.waiting = []

    def dialogue(self, number: int) -> Dialogue:
        self._ask()
        briefs = {who: "\n".join(lines) for who, lines in self.personas.items()}
        return Dialogue(tuple(self.turns), str(number), briefs=briefs)


def read(file: File, settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    episode, count, done = _Episode(), 0, False
    for number, raw in file.lines():
        if not (line := raw.strip()):
            continue
        if match := _NUMBERED.fullmatch(line):
            text, labels, reward = f"{match[2]}\t\t".split("\t")[:3]
            starts, done = match[1] == "1", False
        else:
            fields = {
                key.strip(): value for key, _, value in (part.partition(":") for part in line.split("\t"))
            }
            text, labels = fields.get("text", ""), fields.get("labels", fields.get("eval_labels", ""))
            if "text" not in fields and not labels:
                raise RejoinderError(f"{file.line(number)}: a ParlAI line has a number, or a `text:` field.")
            reward = fields.get("reward", "")
            starts, done = done, fields.get("episode_done", "").strip().lower() in ("true", "1")
        if starts and episode != _Episode():
            yield episode.dialogue(count := count + 1)
            episode = _Episode()
        episode.add(text, labels, reward)
    yield episode.dialogue(count + 1)


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", " ").replace("__PIPE__", "|")
