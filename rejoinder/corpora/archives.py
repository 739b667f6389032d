"""The files of a corpus, found through folders and archives.

Zip members are read in place. Tar members and archives inside archives are copied to a temporary folder
under numbers, so a member's own name never decides where anything is written.
"""

import os
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from rejoinder.corpora import files
from rejoinder.corpora.cache import cache_folder
from rejoinder.corpora.files import READ_ERRORS, File
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.runtime.files import read_record

MAX_UNPACKED_BYTES = 8 << 30
MAX_MEMBERS = 500_000
MAX_NESTING = 3
_OUTPUT_MARKS = {
    **dict.fromkeys(["model.json", "helper.json", "sweep.json"], ("job",)),
    "run.json": ("recipe",),
    "job.json": ("command", "helper"),
}
"""The records that jobs leave, each with keys that tell it from a stranger's file of the same name."""


def files_on_disk(root: Path, encoding: str | None = None) -> list[File]:
    """The file itself, or the user's visible files under a folder, in a fixed order."""
    if not root.is_dir():
        return [File.at(root, encoding=encoding)]
    paths = []
    for parent, folders, names in os.walk(root, onerror=_unlistable):
        folders[:] = [name for name in folders if not (_is_hidden(name) or _is_output(Path(parent, name)))]
        paths += [Path(parent, name) for name in names if not _is_hidden(name)]
    named = sorted((path.relative_to(root).as_posix(), path) for path in paths if path.is_file())
    return [File.at(path, name, encoding) for name, path in named]


def _unlistable(error: OSError) -> None:
    raise RejoinderError(f"{error.filename}: cannot be read: {error.strerror}.") from error


def _is_output(folder: Path) -> bool:
    """Whether Rejoinder wrote this folder: its cache, or a model, run or sweep, finished or not."""
    return folder.resolve() == cache_folder().resolve() or any(
        (folder / name).is_file() and not read_record(folder / name).keys().isdisjoint(keys)
        for name, keys in _OUTPUT_MARKS.items()
    )


@contextmanager
def unpacked(found: list[File], report: Report) -> Iterator[list[File]]:
    """The same files with every archive replaced by its members, readable until the block ends."""
    with (
        tempfile.TemporaryDirectory(prefix="rejoinder-") as folder,
        closing(_Unpacker(Path(folder), report)) as unpacker,
    ):
        yield [member for file in found for member in unpacker.expand(file, 0)]


def _is_hidden(name: str) -> bool:
    """What macOS, version control and office programs leave beside a user's files."""
    return any(part.startswith((".", "__MACOSX", "~$")) for part in PurePosixPath(name).parts if part != "..")


class _Unpacker:
    def __init__(self, folder: Path, report: Report) -> None:
        self.report = report
        self.folder = folder
        self.current: zipfile.ZipFile | None = None
        self.members = 0
        self.size = 0

    def expand(self, file: File, depth: int) -> Iterator[File]:
        if file.path.suffix not in (".zip", ".tar", ".tgz"):
            yield file
            return
        if depth == MAX_NESTING:
            raise RejoinderError(f"{file.place}: archives are nested past the limit of {MAX_NESTING}.")
        try:
            members = list(self._zip(file, depth) if file.path.suffix == ".zip" else self._tar(file))
        except (*READ_ERRORS, tarfile.TarError, UnicodeError) as error:
            raise RejoinderError(f"{file.place}: is not a readable archive: {error}.") from error
        for member in members:
            yield from self.expand(member, depth + 1)

    def _zip(self, file: File, depth: int) -> Iterator[File]:
        with file.opener() as stream:
            path = self._copy(stream) if depth else Path(file.place)
        for entry in sorted(self._archive(path).infolist(), key=lambda entry: entry.filename):
            if not entry.is_dir() and self._admit(file, entry.filename, entry.file_size):
                name, place = f"{file.name}/{entry.filename}", f"{file.place}/{entry.filename}"
                yield File(name, place, partial(self._member, path, entry), file.encoding)

    def _member(self, path: Path, entry: zipfile.ZipInfo) -> IO[bytes]:
        return self._archive(path).open(entry)

    def _archive(self, path: Path) -> zipfile.ZipFile:
        """Only one is kept open: a folder may hold more zipped subtitles than a process has handles."""
        if self.current is None or self.current.filename != str(path):
            self.close()
            self.current = zipfile.ZipFile(path)
        return self.current

    def close(self) -> None:
        if self.current is not None:
            self.current.close()
        self.current = None

    def _tar(self, file: File) -> list[File]:
        members = []
        with file.opener() as stream, tarfile.open(fileobj=stream, mode="r|*") as archive:
            for entry in archive:
                name, place = f"{file.name}/{entry.name}", f"{file.place}/{entry.name}"
                if not self._admit(file, entry.name, entry.size) or entry.isdir():
                    continue
                if entry.isfile() and (content := archive.extractfile(entry)):
                    members.append(File(name, place, File.at(self._copy(content)).opener, file.encoding))
                else:
                    self.report.skip("files", "a link or device in an archive", name)
        return sorted(members, key=lambda member: member.name)

    def _admit(self, archive: File, name: str, size: int) -> bool:
        """Checks the declared size before anything is unpacked; neither library reads past it."""
        self.members += 1
        self.size += size
        for amount, limit, what in (
            (size, files.MAX_FILE_BYTES, "bytes a file"),
            (self.size, MAX_UNPACKED_BYTES, "bytes in all"),
            (self.members, MAX_MEMBERS, "files"),
        ):
            if amount > limit:
                raise RejoinderError(f"{archive.place}: unpacks to more than the limit of {limit:,} {what}.")
        return not _is_hidden(name)

    def _copy(self, content: IO[bytes]) -> Path:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as copy:
            while block := content.read(1 << 20):
                copy.write(block)
        return Path(copy.name)
