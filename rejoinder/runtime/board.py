"""Writing to TensorBoard."""

from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from rejoinder.runtime import ranks


class Board:
    """Writes nothing without a directory, or on any rank but the first."""

    def __init__(self, directory: Path | None, first_step: int = 0) -> None:
        """Whatever an interrupted run logged from `first_step` on is dropped."""
        self.writer = None
        if directory is not None and ranks.rank() == 0:
            self.writer = SummaryWriter(str(directory), purge_step=first_step, flush_secs=10, max_queue=1000)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if self.writer:
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, step)

    def text(self, tag: str, text: str, step: int) -> None:
        if self.writer:
            # TensorBoard renders Markdown; an indented block stays literal.
            self.writer.add_text(tag, "\n".join("    " + line for line in text.splitlines()), step)

    def flush(self) -> None:
        if self.writer:
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
