"""Writing that never leaves half a file."""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rejoinder.errors import RejoinderError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes the folder for `path`, and names `path` in any failure to write."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise RejoinderError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or new folder made there becomes `path` if nothing raises."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        for other in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            if _abandoned(other):
                remove(other)
        try:
            yield scratch
            for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            if scratch.is_dir():
                remove(path)  # a folder cannot be renamed over another
            scratch.replace(path)
        finally:
            remove(scratch)


def _abandoned(scratch: Path) -> bool:
    """Whether the process that it is named after is gone. Only POSIX lets one ask harmlessly."""
    try:
        if os.name == "posix":
            os.kill(int(scratch.suffixes[-2][1:]), 0)
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replaces the files in order, and none until all have found room on the disk."""
    with ExitStack() as stack:
        for path in reversed(list(contents)):
            stack.enter_context(replacing(path)).write_bytes(contents[path])


def copy_folder(source: Path, names: Iterable[str], target: Path) -> None:
    """Makes `target` a folder of just these files, or leaves no such folder."""
    with replacing(target) as scratch:
        scratch.mkdir(exist_ok=True)
        # The names may come from a model's card, so only those that really are in its folder count.
        for name in set(names) & {path.name for path in source.iterdir()}:
            shutil.copyfile(source / name, scratch / name)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode()


def write_json(path: Path, value: Any) -> None:
    write_together({path: json_bytes(value)})


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise RejoinderError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise RejoinderError(f"{path} is damaged or truncated: {error}.") from None


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Empty if there is none to be had, for what can be made again."""
    try:
        record = read_json(path)
    except (RejoinderError, OSError):
        return {}
    return record if isinstance(record, dict) else {}


def checksum(path: Path) -> str | None:
    """The SHA-256 of a file, if there is one."""
    if not path.is_file():
        return None
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def digest(value: Any) -> str:
    """A short name for a JSON value, for caches."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
