"""What a user waits for at the terminal. Each launch is a fresh process, after one that fills the caches."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.workload import Workload

REJOINDER = (sys.executable, "-m", "rejoinder")
LINES = 21


def launch(*arguments: object, stdin: str = "") -> float:
    """The seconds that one command takes."""
    start = time.perf_counter()
    done = subprocess.run([*REJOINDER, *map(str, arguments)], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"rejoinder {arguments[0]} failed: {done.stderr.strip()[-400:]}")
    return time.perf_counter() - start


def _chat(model: Path, device: str, lines: Sequence[str]) -> list[float]:
    """The wait for each reply: from the launch for the first, and for the rest from the line's sending."""
    command, waits = [*REJOINDER, "chat", str(model), "--seed", "1", "--device", device], []
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8") as chat:
        for line in lines:
            print(line.lstrip("/ ") or "hello", file=chat.stdin, flush=True)
            if not chat.stdout.readline():
                raise RuntimeError(f"rejoinder chat failed: {chat.stderr.read()}")
            waits.append(time.perf_counter() - start)
            start = time.perf_counter()
        chat.communicate()
    return waits


def startup(load: Workload) -> None:
    report, launches = load.report, 1 + load.clock.rounds
    for words in (["--help"], ["train", "--help"]):
        seconds = [launch(*words) for _ in range(launches)]
        report.figure(f"rejoinder {' '.join(words)}", median(seconds[1:]), "s", 0.3)
    lines = load.data.vocabulary.texts(load.prompts(LINES, 0).replies)
    with TemporaryDirectory() as folder:
        model = load.stored(Path(folder))
        first, *chats = [_chat(model, str(load.device), lines) for _ in range(min(launches, 4))]
    later = [1e3 * wait for waits in chats for wait in waits[1:]]
    report.note(f"the warm-up's first reply took {first[0]:.2f} s; the slowest later one {max(later):.0f} ms")
    report.figure("chat, from launch to the first reply", median(waits[0] for waits in chats), "s", 3)
    report.figure("chat, a later reply", median(later), "ms", 50)
