"""One trial of a sweep. It runs as a process of its own, so that not even a crash can end the sweep."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rejoinder.errors import Collapsed, RejoinderError
from rejoinder.jobs.evaluate import evaluate
from rejoinder.jobs.train import train
from rejoinder.reports.dashboard import log_evaluation
from rejoinder.runtime.files import read_record, write_json
from rejoinder.runtime.memory import keep_freed_memory
from rejoinder.runtime.outputs import CARD
from rejoinder.runtime.workspace import locked
from rejoinder.settings.base import Settings
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.model import WEIGHTS, read_card

START, EVALUATION = "start", "evaluation.json"


@dataclass(frozen=True)
class Trial(Settings):
    folder: str
    """Beside the sweep's copy of the starting model."""
    training: TrainSettings | None
    """None for the starting model itself, which is only measured."""
    measuring: EvaluateSettings
    corpus: str | None
    reading: dict[str, Any]
    sources: list[str | None]
    """Digests of the code of the rewards that it is measured by."""

    @property
    def directory(self) -> Path:
        return Path(self.folder)

    def run(self, device: str) -> None:
        data: dict[str, Any] = {"corpus": self.corpus, "reading": self.reading, "device": device}
        if self.training:
            # If the last sweep was killed outright, its trial may still be saving.
            with locked(self.directory, wait=True):
                pass
            with suppress(Collapsed):
                train(self.directory.with_name(START), self.directory, self.training, reuse=True, **data)
        if self.outcome() is None:
            results = evaluate(self.directory, self.measuring, **data)
            log_evaluation(results)
            write_json(self.directory / EVALUATION, results | self._measured())

    def _measured(self) -> dict[str, Any]:
        return {
            "settings": self.measuring.record(),
            "weights": read_card(self.directory).files[WEIGHTS],
            "sources": self.sources,
        }

    def outcome(self) -> dict[str, Any] | None:
        """What its folder says became of it, or None if there is work left."""
        if not (self.directory / CARD).exists():
            return None
        card, path = read_card(self.directory), self.directory / EVALUATION
        if self.training and card.collapse:
            return {"status": "collapsed", "cause": card.collapse}
        if self._measured().items() <= (results := read_record(path)).items():
            return {"status": "finished", "figures": results["models"][0]}
        return None


def _stop_when_told(pipe: int) -> None:
    """The pipe ends when the sweep closes it, or dies."""
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)


def _main(trial: str, device: str) -> None:
    # On Windows, loading a library hangs while a thread waits on standard input itself.
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_stop_when_told, args=(pipe,), daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rejoinder").setLevel(logging.INFO)
    keep_freed_memory()
    try:
        Trial.of(json.loads(trial)).run(device)
    except RejoinderError as error:
        sys.exit(" ".join(str(error).splitlines()))


if __name__ == "__main__":
    _main(*sys.argv[1:])
