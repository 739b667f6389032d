"""Who may write where. A command replaces only what rejoinder wrote for the same purpose, and knows that by
its contents, never by its name alone."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rejoinder.errors import RejoinderError
from rejoinder.runtime.files import read_record, replacing

JOB, CARD, HELPER, RUN, SWEEP = "job.json", "model.json", "helper.json", "run.json", "sweep.json"
_RESULT_OF = {"pretrain": CARD, "train": CARD, "sweep": SWEEP}
_EVENTS = re.compile(r"events\.out\.tfevents\.\d{10,}\.(training|model|evaluation)")
HEAD = 1 << 24
"""A file is recognised by this many of its first characters."""


def purpose(directory: Path) -> str | None:
    """CARD, HELPER, SWEEP or RUN if rejoinder made this folder for such a result, finished or not."""
    jobs = [read_record(directory / name).get("job") for name in (CARD, HELPER, SWEEP)]
    if found := next(filter(None, map(_result_of, [*jobs, read_record(directory / JOB)])), None):
        return found
    run = read_record(directory / RUN)
    if run == {"recipe": "sweep"}:
        return SWEEP
    if run.keys() == {"recipe", "stages"}:
        return RUN
    # The records may be damaged or emptied, but nobody else names event files as we do.
    if event_files(directory):
        return HELPER if directory.parent.name == "helpers" else CARD
    return (
        RUN
        if (directory / RUN).is_file() and not run and any(map(event_files, directory.iterdir()))
        else None
    )


def _result_of(job: Any) -> str | None:
    if not isinstance(job, dict) or "corpus" not in job:
        return None
    if {"helper", "architecture", "schedule"} <= job.keys():
        return HELPER
    return _RESULT_OF.get(str(job.get("command"))) if isinstance(job.get("settings"), dict) else None


def event_files(directory: Path) -> list[Path]:
    """Our TensorBoard logs there, oldest first."""
    return sorted(path for path in directory.glob("events.*") if _EVENTS.fullmatch(path.name))


def refuse_foreign(directory: Path, result: str) -> None:
    """A folder that holds something else is never written, even with --overwrite."""
    if directory.exists() and not directory.is_dir():
        raise RejoinderError(f"{directory} is a file; --out needs a folder.")
    if any(directory.glob("[!.]*")) and purpose(directory) != result:
        raise RejoinderError(f"{directory} holds other files. Choose a new or empty folder for --out.")


def refuse_inside(out: Path, inputs: Iterable[object]) -> None:
    """`inputs` are what the command reads. Any that is not a path on disk is passed over."""
    for path in (Path(each).expanduser() for each in inputs if isinstance(each, str | Path) and each):
        if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise RejoinderError(
                f"{out} is inside the corpus {path}, and would change it. Choose another --out."
            )
        if path.is_file() and out.exists() and out.samefile(path):
            raise RejoinderError(f"{out} is read by this command, or by its model. Choose another --out.")


@contextmanager
def new_file(path: Path, overwrite: bool, is_ours: Callable[[str], object]) -> Iterator[TextIO]:
    """A UTF-8 handle whose contents appear at `path` only when complete. `is_ours` tells, from its start,
    whether a file that is there already came from this command."""
    if (path := path.expanduser()).is_dir():
        raise RejoinderError(f"{path} is a folder; name a file.")

    def refuse_existing() -> None:
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as handle:
                if (head := handle.read(HEAD)) and not is_ours(head):
                    raise RejoinderError(
                        f"{path} already exists, and is not this command's output, so even --overwrite "
                        "leaves it alone. Choose another name."
                    )
        if path.exists() and not overwrite:
            raise RejoinderError(f"{path} already exists. Choose another name, or pass --overwrite.")

    refuse_existing()
    if path.exists() and not path.is_file():
        # Renaming over a pipe or a device, such as /dev/stdout, would destroy it.
        with path.open("w", encoding="utf-8", newline="") as handle:
            yield handle
        return
    with replacing(path.resolve()) as scratch, scratch.open("w", encoding="utf-8", newline="") as handle:
        yield handle
        refuse_existing()  # another command may have finished first
