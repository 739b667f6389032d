"""Times several ways of doing one job, in turns, so that a machine's drift falls on all of them alike."""

import ctypes
import platform
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch

Work = Callable[[int], float]
"""Does the job on the batch with this number, and returns how many units, such as tokens, that was."""
Side = Work | Mapping[str, Work]
"""A mapping offers the same work in several precisions, of which the fastest is timed."""
Call = Callable[[Work, int], tuple[float, float]]
"""Gives the units and the seconds."""

SLOW = 3.0
"""A peer's call of this many seconds dwarfs its one-off costs, so its trial needs no warm-up."""


@dataclass
class Timing:
    rate: float = 0.0
    """The median of `rates`, in units a second."""
    seconds: float = 0.0
    """Of one call."""
    peak_mb: float | None = None
    """The most memory that one call adds to what is held between calls, such as weights."""
    precision: str = ""
    trials: dict[str, float] = field(default_factory=dict)
    """The rate in each precision during the warm-up."""
    refused: dict[str, str] = field(default_factory=dict)
    """The error of each precision that does not run."""
    rates: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Clock:
    device: torch.device
    rounds: int = 5
    """Down to 3 once a race has taken `patience` seconds."""
    patience: float = 10.0
    turn: float = 1.0
    """A quick side repeats its call for this many seconds, or it would only ever meet the cold caches and
    the trimmed heap that its peer leaves."""

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def race(
        self, sides: Mapping[str, Side], before: Callable[[int], object] = lambda step: None
    ) -> dict[str, Timing]:
        """In each round all sides get the same batch. `before` is called, untimed, ahead of every call."""

        def call(work: Work, step: int) -> tuple[float, float]:
            before(step)
            start = self.now()
            units = work(step)
            return units, self.now() - start

        timings = {name: Timing() for name in sides}
        works = {name: self._warm(side, timings[name], call) for name, side in sides.items()}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        start = self.now()
        for step in range(1, self.rounds + 1):
            last = step == self.rounds or (step >= 3 and self.now() - start > self.patience)
            before(step)
            for name, work in works.items():
                with self._watching(timings[name]) if last else nullcontext():
                    calls = self._repeat(call, work, step)
                timings[name].rates.append(median(units / taken for units, taken in calls))
                seconds[name].append(median(taken for _, taken in calls))
            if last:
                break
        for name, timing in timings.items():
            timing.rate, timing.seconds = median(timing.rates), median(seconds[name])
        return timings

    def _repeat(self, call: Call, work: Work, step: int) -> list[tuple[float, float]]:
        calls = [call(work, step)]
        while sum(taken for _, taken in calls) < self.turn:
            calls.append(call(work, step))
        return calls

    def _warm(self, side: Side, timing: Timing, call: Call) -> Work:
        if callable(side):
            self._repeat(call, side, 0)
            call(side, self.rounds + 1)
            return side
        slow = False
        for precision, work in side.items():
            try:
                calls = [call(work, 0)]
                if not timing.trials:  # on CUDA a slow first call is only the libraries loading
                    slow = self.device.type == "cpu" and calls[0][1] > SLOW
                if not slow:
                    # On a new batch, as in the rounds: bfloat16 pays for each shape that it has not met.
                    calls = self._repeat(call, work, self.rounds + 1)
                timing.trials[precision] = median(units / taken for units, taken in calls)
            except (RuntimeError, TypeError, ValueError) as error:
                if not timing.trials:  # the first precision is the peer's own, and must work
                    raise
                timing.refused[precision] = str(error).strip().splitlines()[-1][:100]
        timing.precision = max(timing.trials, key=timing.trials.__getitem__)
        return side[timing.precision]

    @contextmanager
    def _watching(self, timing: Timing) -> Iterator[None]:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            held = torch.cuda.memory_allocated(self.device)
            yield
            timing.peak_mb = (torch.cuda.max_memory_allocated(self.device) - held) / 1e6
            return
        resident = _reset_resident_peak()
        yield
        if resident is not None:
            timing.peak_mb = max(0.0, status_mb("VmHWM") - resident)

    def seconds(self, work: Callable[[], object], warm: bool = True) -> float:
        """The median time of `work` alone."""
        if warm:
            work()
        taken: list[float] = []
        while not taken or sum(taken) < self.turn / 5:  # it has no peer to recover from
            start = self.now()
            work()
            taken.append(self.now() - start)
        return median(taken)


def _reset_resident_peak() -> float | None:
    """The resident megabytes, from which the peak now counts; None except on Linux."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or one side would reuse, unseen, the pages that another freed
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            return status_mb("VmRSS")
    return None


def status_mb(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
