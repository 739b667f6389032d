"""Writing to TensorBoard, and reading its curves back.

Events are written here, not by `SummaryWriter`, whose thread dies with a traceback when the disk fills.
"""

import io
import re
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from rejoinder.runtime import ranks
from rejoinder.runtime.files import remove, writing
from rejoinder.runtime.outputs import event_files
from rejoinder.runtime.terminal import plain
from rejoinder.runtime.workspace import NEW_EVENTS

FLUSH_SECONDS = 5.0
LAYOUT = {
    "Is it learning?": [
        "reward/total",
        "validation/reward",
        "validation_role/",
        "validation_task/",
        "reward_weighted/",
        "reward_raw/",
        "validation/accuracy",
    ],
    "Is it still healthy?": [
        *("validation/perplexity", "validation/distinct_2", "validation/commonest_share"),
        *("policy/kl", "policy/entropy", "length/tokens", "phrase_share/", "label_distinct_2/"),
    ],
    "How is it running?": [
        "pretraining/",
        "validation/loss",
        "stop/",
        "accuracy/",
        "policy/clip_fraction",
        "policy/explained_variance",
        "speed/",
    ],
}
"""The Custom Scalars tab: by section, tags and families of tags. TensorBoard colours lines by their run, so
each tag has a chart of its own."""
MOST_CHARTS = 16
"""Of one family."""

Curves = dict[str, dict[int, float]]
"""By tag, the value at each step."""


class Board:
    """Writes nothing without a directory, or on any rank but the first."""

    def __init__(self, directory: Path | None, first_step: int | None = 0, name: str = "training") -> None:
        """Whatever an interrupted run logged from `first_step` on is dropped; with None, nothing is."""
        if directory is not None and name == "training" and (directory / NEW_EVENTS).is_dir():
            directory /= NEW_EVENTS
        self.path = _next_file(directory, name) if directory is not None and ranks.rank() == 0 else None
        self._unwritten, self._flushed = io.BytesIO(), time.monotonic()
        self._record(Event(file_version="brain.Event:2"))
        if first_step is not None:
            self._record(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))
        self._tags: dict[str, None] | None = None if first_step is None else {}
        self.flush()

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self.add(Summary(value=[Summary.Value(tag=tag, simple_value=values[tag]) for tag in values]), step)
        if self._tags is not None and not values.keys() <= self._tags.keys():
            self._tags |= dict.fromkeys(values)
            self.add(summary.custom_scalars(_layout(list(self._tags))), step)  # TensorBoard takes the latest

    def text(self, tag: str, text: str, step: int) -> None:
        self.add(summary.text(tag, literal(text)), step)

    def add(self, content: Summary, step: int = 0) -> None:
        self._record(Event(step=step, summary=content))
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def _record(self, event: Event) -> None:
        if self.path:
            event.wall_time = time.time()
            RecordWriter(self._unwritten).write(event.SerializeToString())

    def flush(self) -> None:
        records, self._unwritten, self._flushed = self._unwritten.getvalue(), io.BytesIO(), time.monotonic()
        if self.path and records:
            with writing(self.path), self.path.open("ab") as handle:
                handle.write(records)

    def close(self) -> None:
        self.flush()


def _layout(tags: list[str]) -> dict[str, dict[str, list[object]]]:
    def members(name: str) -> list[str]:
        return [tag for tag in tags if tag == name or (name.endswith("/") and tag.startswith(name))][
            :MOST_CHARTS
        ]

    # Its patterns are JavaScript's, which agree with Python's on a character given by its number.
    return {
        section: {
            tag: ["Multiline", ["^" + re.sub(r"[!-/:-@[-^`{-~]", lambda c: f"\\x{ord(c[0]):x}", tag) + "$"]]
            for name in names
            for tag in members(name)
        }
        for section, names in LAYOUT.items()
    }


def _next_file(directory: Path, name: str) -> Path:
    # Files are read in the order of their names, so a new one sorts last even if this clock is behind.
    stamps = [int(path.suffixes[-2][1:]) + 1 for path in event_files(directory)]
    return directory / f"events.out.tfevents.{max([int(time.time()), *stamps]):010}.{name}"


def literal(text: str) -> str:
    """TensorBoard renders Markdown; an indented block stays as it is."""
    return "\n".join("    " + line for line in plain(text).splitlines())


def postscript(directory: Path, name: str) -> AbstractContextManager[Board]:
    """Adds to a finished run's events, purging none. It replaces an earlier postscript of the same name."""
    earlier, board = (
        [path for path in event_files(directory) if path.suffix == f".{name}"],
        Board(directory, None, name),
    )
    for path in earlier:
        remove(path)
    return closing(board)


def read_curves(directory: Path) -> Curves:
    """The scalars as TensorBoard shows them: without the steps that a resumed run went back on."""
    curves: Curves = defaultdict(dict)
    for path in event_files(directory):
        for event in _events(path.read_bytes()):
            if event.session_log.status == SessionLog.START:
                for tag, curve in curves.items():
                    curves[tag] = {step: value for step, value in curve.items() if step < event.step}
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    curves[value.tag][event.step] = value.simple_value
    return {tag: curve for tag, curve in curves.items() if curve}


def _events(data: bytes) -> Iterator[Event]:
    # TensorBoard's own reader sums checksums in Python, which takes about a second for each model.
    # A record is a length (8 bytes), a checksum (4), the event, and a checksum (4).
    start = 12
    while start <= len(data):
        end = start + struct.unpack_from("<Q", data, start - 12)[0]
        if end + 4 > len(data):
            return  # a killed run leaves half a record
        try:
            yield Event.FromString(data[start:end])
        except DecodeError:
            return
        start = end + 16
