"""The loop that every trainer runs in: progress, logs, reviews, checkpoints and interruption.

All randomness derives from the seed and the step, so a resumed run repeats an uninterrupted one exactly.
"""

import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from rejoinder.errors import Interrupted, RejoinderError, ServerError
from rejoinder.runtime import ranks
from rejoinder.runtime.board import Board
from rejoinder.runtime.checkpoint import load_checkpoint, save_checkpoint
from rejoinder.runtime.migrations import current_checkpoint
from rejoinder.runtime.progress import at_step
from rejoinder.runtime.seeds import seed_for
from rejoinder.runtime.terminal import log, progress
from rejoinder.runtime.workspace import CHECKPOINT

CHECKPOINT_SECONDS = 45.0
LOGGED_POINTS = 500
REVIEWS = 8
DRAWN_FIRST = ("prompts",)
"""The parts that move on before an update asks any server. They replace their state, and never edit it."""


@dataclass
class Review:
    """What a trainer finds when it looks at held-out data."""

    scalars: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    stop: bool = False


class Trainer(ABC):
    steps: int
    seed: int
    device: torch.device
    shown: tuple[str, ...] = ()
    """The tags to show beside the progress bar."""

    def begin(self) -> None:  # noqa: B027
        """Called before the first update, but not on resuming."""

    @abstractmethod
    def update(self, step: int) -> dict[str, float]:
        """One update; returns figures to log. Its "tokens" are logged as a rate.

        It must be done with servers before it changes any part but those in `DRAWN_FIRST`, so that their
        failure leaves a state from which the update can be repeated. The same goes for `review`.
        """

    @abstractmethod
    def review(self, step: int) -> Review:
        """Called before the first update, a few times along the way, and after the last."""

    @abstractmethod
    def finish(self) -> None:
        """Leaves the network as it should be handed over."""

    @abstractmethod
    def parts(self) -> dict[str, Any]:
        """All that changes in training, each with `state_dict` and `load_state_dict`."""

    def train(self, directory: Path | None = None, name: str = "training") -> None:
        """Runs to the end. With a directory, logs there, and resumes from the checkpoint in it."""
        step, review_due = self._resume(directory, name)
        if not step:
            self.begin()
        every, review_every = max(1, self.steps // LOGGED_POINTS), max(10, -(-self.steps // REVIEWS))
        pending: dict[str, list[float]] = defaultdict(list)
        with (
            closing(Board(directory, step + 1 if step else 0)) as board,
            progress(name, self.steps, step) as bar,
            stop_requests() as stop_requested,
        ):
            stopped = review_due and self._review(step, board, directory)
            saved = logged = time.monotonic()
            while step < self.steps and not stopped:
                _seed_torch(self.device, seed_for(self.seed, step, ranks.rank()))
                with at_step(step, self.steps), self._saving_if_a_server_fails(directory, step, board):
                    figures = self.update(step)
                for tag, value in figures.items():
                    pending[tag].append(value)
                step += 1
                if step % every == 0:
                    rate = sum(pending.pop("tokens", [])) / max(time.monotonic() - logged, 1e-9)
                    means = {tag: fmean(values) for tag, values in pending.items()}
                    board.scalars(means | {"speed/tokens_per_second": rate}, step)
                    shown = {
                        tag.rpartition("/")[2]: f"{means[tag]:.3f}" for tag in self.shown if tag in means
                    }
                    bar.set_postfix(shown, refresh=False)
                    pending.clear()
                    logged = time.monotonic()
                bar.update()
                if step % review_every == 0 or step == self.steps:
                    stopped = self._review(step, board, directory)
                flags = [stop_requested.is_set(), time.monotonic() - saved > CHECKPOINT_SECONDS]
                interrupted, due = ranks.total(torch.tensor(flags, device=self.device).long()).tolist()
                if (interrupted or due) and not stopped:
                    ranks.first_only(partial(self._save, directory, step, board))
                    saved = time.monotonic()
                    if interrupted:
                        raise Interrupted(f"Stopped at step {step}. Repeat the command to continue.")
        self.finish()

    def _review(self, step: int, board: Board, directory: Path | None) -> bool:
        with (
            at_step(step, self.steps),
            self._saving_if_a_server_fails(directory, step, board, review_due=True),
        ):
            review = self.review(step)
        board.scalars(review.scalars, step)
        for tag, text in review.texts.items():
            board.text(tag, text, step)
        return review.stop

    @contextmanager
    def _saving_if_a_server_fails(
        self, directory: Path | None, step: int, board: Board, review_due: bool = False
    ) -> Iterator[None]:
        earlier = {name: part.state_dict() for name, part in self.parts().items() if name in DRAWN_FIRST}
        try:
            yield
        except ServerError as error:
            if directory is None or not step:
                raise
            # Whichever rank met the failure saves: all hold the same state, and the others may be waiting.
            self._save(directory, step, board, review_due, **earlier)
            raise ServerError(f"{error} Stopped at step {step}. Repeat the command to continue.") from None

    def _save(
        self, directory: Path | None, step: int, board: Board, review_due: bool = False, **earlier: Any
    ) -> None:
        if directory is not None:
            board.flush()
            parts = {name: part.state_dict() for name, part in self.parts().items()} | earlier
            state = {"format": 3, "step": step, "parts": parts, "review_due": review_due}
            save_checkpoint(directory / CHECKPOINT, state)

    def _resume(self, directory: Path | None, name: str) -> tuple[int, bool]:
        """The step to go on from, and whether a review comes first."""
        if directory is None or not (directory / CHECKPOINT).exists():
            return 0, True
        try:
            state = current_checkpoint(load_checkpoint(directory / CHECKPOINT))
            for key, part in self.parts().items():
                part.load_state_dict(state["parts"][key])
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise RejoinderError(
                f"{directory / CHECKPOINT} is not a checkpoint of this job. Delete it to start again."
            ) from error
        log.info("Resuming %s at step %d of %d.", name, state["step"], self.steps)
        return int(state["step"]), state.get("review_due", False)


def _seed_torch(device: torch.device, seed: int) -> None:
    # torch.manual_seed records a stack trace for every kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    if device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag, so that the update in progress ends cleanly."""
    requested = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
