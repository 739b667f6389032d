"""Writing to TensorBoard, and reading its curves back."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard import SummaryWriter

from rejoinder.runtime import ranks
from rejoinder.runtime.files import remove
from rejoinder.runtime.terminal import plain
from rejoinder.runtime.workspace import EVENTS

LAYOUT = {
    "Is it learning?": {
        "Reward in training and on validation": ["^reward/total$", "^validation/reward$"],
        "What each term adds": ["^reward_weighted/"],
        "Each term before weighting": ["^reward_raw/"],
    },
    "Is it still healthy?": {
        "Validation perplexity": ["^validation/perplexity$"],
        "Distinct-2 of greedy replies": ["^validation/distinct_2$"],
        "Share of the commonest reply": ["^(validation|replies)/commonest_share$"],
        "KL from the starting model": ["^policy/kl$"],
        "Entropy": ["^policy/entropy$"],
        "Tokens a reply": ["^length/tokens$"],
    },
    "How is it running?": {
        "Why episodes end": ["^stop/"],
        "Discriminator accuracy": ["^accuracy/"],
        "Supervised loss": ["^loss/supervised$", "^validation/loss$"],
        "Tokens a second": ["^speed/"],
    },
}
"""The Custom Scalars tab: by section and chart, patterns of the tags that are drawn together."""

Curves = dict[str, dict[int, float]]
"""By tag, the value at each step."""


class Board:
    """Writes nothing without a directory, or on any rank but the first."""

    def __init__(self, directory: Path | None, first_step: int = 0) -> None:
        """Whatever an interrupted run logged from `first_step` on is dropped."""
        self.writer = None
        if directory is not None and ranks.rank() == 0:
            self.writer = SummaryWriter(str(directory), purge_step=first_step, flush_secs=10, max_queue=1000)
            if first_step == 0:
                self.writer.add_custom_scalars(
                    {
                        section: {title: ["Multiline", tags] for title, tags in charts.items()}
                        for section, charts in LAYOUT.items()
                    }
                )

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if self.writer:
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, step)

    def text(self, tag: str, text: str, step: int) -> None:
        if self.writer:
            self.writer.add_text(tag, literal(text), step)

    def flush(self) -> None:
        if self.writer:
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def literal(text: str) -> str:
    """TensorBoard renders Markdown; an indented block stays as it is."""
    return "\n".join("    " + line for line in plain(text).splitlines())


@contextmanager
def postscript(directory: Path, name: str) -> Iterator[SummaryWriter]:
    """Adds to a finished run's events, purging none. It replaces an earlier postscript of the same name."""
    for path in directory.glob(f"{EVENTS}.{name}"):
        remove(path)
    with closing(SummaryWriter(str(directory), filename_suffix=f".{name}")) as writer:
        yield writer


def read_curves(directory: Path) -> Curves:
    """The scalars as TensorBoard shows them: without the steps that a resumed run went back on."""
    curves: Curves = defaultdict(dict)
    for path in sorted(directory.glob(EVENTS)):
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
