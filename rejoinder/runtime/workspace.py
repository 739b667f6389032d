"""The directory that a job writes: who may write it, and whether the job is new, resumed or done.

While a job runs, `job.json` says what it is. When it ends, its result holds the same description, and
`job.json` goes. A result being overwritten stays whole until its replacement is ready.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rejoinder.errors import RejoinderError
from rejoinder.runtime import ranks
from rejoinder.runtime.files import read_json, remove, write_json

CHECKPOINT = "checkpoint.safetensors"
EVENTS = "events.out.tfevents.*"
JOB = "job.json"
LOCK = ".lock"


@contextmanager
def locked(directory: Path, wait: bool = False) -> Iterator[None]:
    """Keeps other commands from writing `directory`. The lock dies with its process."""

    def acquire() -> None:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory / LOCK, timeout=-1 if wait else 0))
        except Timeout:
            raise RejoinderError(f"Another command is writing {directory}. Choose another --out.") from None
        except OSError as error:
            raise RejoinderError(f"Cannot write {directory}: {error.strerror}.") from None

    with ExitStack() as stack:
        ranks.first_only(acquire)
        yield


def refuse_foreign(directory: Path, *marks: str) -> None:
    """A folder that holds something else is never written, even with --overwrite."""
    if directory.exists() and not directory.is_dir():
        raise RejoinderError(f"{directory} is a file; --out needs a folder.")
    names = {path.name for path in directory.glob("[!.]*")}
    if names and not names & set(marks):
        raise RejoinderError(f"{directory} holds other files. Choose a new or empty folder for --out.")


@contextmanager
def workspace(
    directory: Path,
    result: str,
    job: Mapping[str, Any],
    overwrite: bool = False,
    reuse: bool = False,
    wait: bool = False,
) -> Iterator[bool]:
    """Claims `directory` for `job`, and yields whether there is work to do.

    The work must end by writing the JSON file `result`, with `job` under the key "job". With `reuse`, the
    finished result of the same job is kept; otherwise any result is an error unless `overwrite` is set.
    """

    def begin() -> bool:
        running = read_json(directory / JOB) if (directory / JOB).exists() else None
        finished = read_json(directory / result).get("job", {}) if (directory / result).exists() else None
        if running == job:
            return True
        if reuse and finished == job:
            return False
        if finished is not None and not overwrite:
            why = f", made with other settings ({_changes(finished, job)})" if finished != job else ""
            raise RejoinderError(
                f"{directory} already holds a result{why}. Choose another --out, or pass --overwrite."
            )
        if running is not None and (directory / CHECKPOINT).exists() and not overwrite:
            raise RejoinderError(
                f"{directory} holds an interrupted run with other settings ({_changes(running, job)}). "
                "Repeat the original command to continue it, or pass --overwrite to start again."
            )
        for path in [directory / CHECKPOINT, *directory.glob(EVENTS)]:
            remove(path)
        write_json(directory / JOB, job)
        return True

    def end() -> None:
        for path in [directory / JOB, directory / CHECKPOINT, *directory.glob(".*.partial")]:
            remove(path)

    ranks.first_only(lambda: refuse_foreign(directory, JOB, result))
    with locked(directory, wait):
        needed = ranks.first_only(begin)
        yield needed
        if needed:
            ranks.first_only(end)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changes = []
    for key in dict.fromkeys([*old, *new]):
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict) and was != now:
            changes.append(_changes(was, now))
        elif was != now:
            changes.append(f"{key} was {was}, now {now}")
    return "; ".join(changes[:6])
