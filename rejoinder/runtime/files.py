"""Writing that never leaves half a file, and never replaces a result unasked."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rejoinder.errors import RejoinderError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path. The file or new folder made there becomes `path` if nothing raises."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        scratch.replace(path)
    except OSError as error:
        raise RejoinderError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        remove(scratch)


@contextmanager
def new_file(path: Path, overwrite: bool = False) -> Iterator[TextIO]:
    """A UTF-8 handle whose contents appear at `path` only when complete."""
    if path.is_dir():
        raise RejoinderError(f"{path} is a folder; name a file.")
    if path.exists() and not overwrite:
        raise RejoinderError(f"{path} already exists. Choose another name, or pass --overwrite.")
    if path.exists() and not path.is_file():
        # Renaming over a pipe or a device, such as /dev/stdout, would destroy it.
        with path.open("w", encoding="utf-8", newline="") as handle:
            yield handle
        return
    with replacing(path.resolve()) as scratch, scratch.open("w", encoding="utf-8", newline="") as handle:
        yield handle


def write_json(path: Path, value: Any) -> None:
    with new_file(path, overwrite=True) as handle:
        json.dump(value, handle, indent=1, ensure_ascii=False)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise RejoinderError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise RejoinderError(f"{path} is damaged or truncated: {error}.") from None


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def digest(value: Any) -> str:
    """A short name for a JSON value, for caches."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
