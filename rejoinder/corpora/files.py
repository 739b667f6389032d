"""A user's file as text, lines or JSON values, with errors that name the place."""

import bz2
import gzip
import io
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

import chardet

from rejoinder.errors import RejoinderError

MAX_FILE_BYTES = 1 << 30

# Offered DOS, Mac and mainframe code pages too, the detector picks them for short Windows files.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1257))),
    *("gb18030", "big5", "euc-jp", "koi8-r"),
)
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# zipfile raises RuntimeError for a password, and its subclass for a compression method it lacks.
READ_ERRORS = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass
class File:
    """A file on disk or in an archive, decompressed as it is read."""

    name: str
    """Its path within the corpus, which stays the same when the corpus moves."""
    place: str
    """Its full path, for messages."""
    opener: Callable[[], IO[bytes]]
    encoding: str | None = None
    was_read: bool = False
    guessed_encoding: str | None = None
    """Set once the file has been read in a code page that was detected, not named."""

    @classmethod
    def at(cls, path: str | Path, name: str | None = None, encoding: str | None = None) -> "File":
        found = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for "~nobody")
        return cls(name or found.name, str(path), lambda: found.open("rb"), encoding)

    @cached_property
    def path(self) -> PurePosixPath:
        """The name in lower case, without a compression suffix."""
        path = PurePosixPath(self.name.lower())
        return path.with_suffix("") if path.suffix in _DECOMPRESSORS else path

    def line(self, number: int) -> str:
        return f"{self.place}, line {number}"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        decompress = _DECOMPRESSORS.get(PurePosixPath(self.name.lower()).suffix)
        try:
            with self.opener() as raw:
                yield decompress(raw) if decompress else raw
        except READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise RejoinderError(f"{self.place}: cannot be read: {cause}.") from error

    def data(self) -> bytes:
        self.was_read = True
        content = io.BytesIO()
        with self.open() as stream:
            while block := stream.read(1 << 20):
                content.write(block)
                if content.tell() > MAX_FILE_BYTES:
                    raise RejoinderError(
                        f"{self.place}: is larger than the limit of {MAX_FILE_BYTES:,} bytes a file. "
                        "Divide it into several files in one folder."
                    )
        return content.getvalue()

    def head(self) -> str:
        """The opening text, to recognise the format by."""
        with self.open() as stream:
            return self._decoder(stream.read(1 << 14), "replace").read()

    def text(self) -> str:
        return "".join(line for _, line in self.lines())

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines; any line end becomes a newline."""
        stream = self._decoder(self.data(), "strict")
        if not (self.encoding or stream.encoding.lower().startswith(("utf", "ascii"))):
            self.guessed_encoding = stream.encoding
        number = 0
        try:
            for number, line in enumerate(stream, 1):
                # Files joined end to end keep a byte-order mark at each join.
                yield number, line.removeprefix("\ufeff")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                number += error.object.count(b"\n", 0, error.start)
            raise RejoinderError(
                f"{self.line(number + 1)}: is not {stream.encoding} text. "
                "Save it as UTF-8, or name a corpus's encoding with --encoding."
            ) from error

    def _decoder(self, data: bytes, errors: str) -> io.TextIOWrapper:
        encoding = (
            self.encoding
            or (chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"])
        )
        return io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8", errors)


def parse_json(text: str, file: File, line: int = 1) -> Any:
    """The value of JSON text that starts on the given line of a file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = file.line(line + error.lineno - 1)
        raise RejoinderError(f"{place}: is not valid JSON: {error.msg} (column {error.colno}).") from error
    except RecursionError as error:
        raise RejoinderError(f"{file.line(line)}: the JSON is nested too deeply.") from error
    except ValueError as error:
        raise RejoinderError(f"{file.line(line)}: holds a number that is too long.") from error


def json_lines(file: File, lines: Iterable[tuple[int, str]] | None = None) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines() if lines is None else lines:
        if line.strip():
            yield number, parse_json(line.rstrip(), file, number)


def read_json_lines(path: str | Path) -> Iterator[tuple[int, Any]]:
    """The line number and value of every line that is not blank."""
    return json_lines(File.at(path))


def read_lines(path: str | Path) -> list[str]:
    """The lines of a text file that are not blank, stripped."""
    return [text for _, line in File.at(path).lines() if (text := line.strip())]
