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
from rejoinder.runtime.files import checksum, read_record, remove, write_json
from rejoinder.runtime.outputs import JOB, event_files, refuse_foreign
from rejoinder.runtime.tensors import is_whole

CHECKPOINT = "checkpoint.safetensors"
NEW_EVENTS = ".unfinished"
"""The folder that a job logs to while it overwrites a result, whose own curves stay until it is replaced."""
LOCK = ".lock"
_AGAIN = "Pass --overwrite to start again."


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
        _tidy(directory)
        running, finished = read_record(directory / JOB), read_record(directory / result)
        saved = (directory / CHECKPOINT).exists()
        if saved and not (running and is_whole(directory / CHECKPOINT)):
            refuse(f"{directory / (CHECKPOINT if running else JOB)} is damaged or truncated.", _AGAIN)
        elif running and not _changes(running, job):
            return True
        elif (directory / result).exists() and (damaged := _damaged(directory, result, finished)):
            refuse(f"{directory / damaged} is damaged or missing.", _AGAIN)
        elif reuse and finished and not _changes(finished["job"], job):
            return False
        elif finished:
            changes = _changes(finished["job"], job)
            why = f", made with other settings ({changes})" if changes else ""
            refuse(f"{directory} already holds a result{why}.", "Choose another --out, or pass --overwrite.")
        elif saved:
            refuse(
                f"{directory} holds an interrupted run with other settings ({_changes(running, job)}).",
                "Repeat the original command to continue it, or pass --overwrite to start again.",
            )
        for path in [
            directory / CHECKPOINT,
            directory / NEW_EVENTS,
            *([] if finished else event_files(directory)),
        ]:
            remove(path)
        if finished and event_files(directory):
            (directory / NEW_EVENTS).mkdir()
        write_json(directory / JOB, job)
        return True

    def refuse(why: str, advice: str) -> None:
        if not overwrite:
            raise RejoinderError(f"{why} {advice}")

    def end() -> None:
        remove(directory / JOB)
        _tidy(directory)

    ranks.first_only(lambda: refuse_foreign(directory, result))
    with locked(directory, wait):
        needed = ranks.first_only(begin)
        yield needed
        if needed:
            ranks.first_only(end)


def adopt_new_events(directory: Path) -> None:
    """Once a result has been overwritten, the new one's curves take the place of the old one's."""
    if (staged := directory / NEW_EVENTS).is_dir():
        for path in event_files(directory):
            remove(path)
        for path in event_files(staged):
            path.replace(directory / path.name)
        remove(staged)


def _tidy(directory: Path) -> None:
    """Removes half-written files, and the checkpoint of a job that has ended."""
    ended = [] if (directory / JOB).exists() else [directory / CHECKPOINT]
    for path in [*ended, *directory.glob(".*.[0-9]*.partial")]:
        remove(path)


def _damaged(directory: Path, result: str, record: Mapping[str, Any]) -> str | None:
    """The result's own file, or one of those that it lists under "files", if that is not as written."""
    files = record.get("files", {})
    if not (isinstance(record.get("job"), dict) and isinstance(files, dict)):
        return result
    return next((name for name in files if checksum(directory / Path(name).name) != files[name]), None)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changes = []
    for key in dict.fromkeys([*old, *new]):
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            changes.append(_changes(was, now))
        elif key == "source" and was != now:
            # Format 2 kept no digest of a Python object.
            changes.append("the code or options of a reward have changed" if was else "")
        elif was != now:
            changes.append(f"{key} was {was}, now {now}")
    return "; ".join(list(filter(None, changes))[:6])
