"""From a corpus's name or path to its tokenised splits."""

import gc
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tqdm import tqdm

from rejoinder.corpora import starter
from rejoinder.corpora.archives import files_on_disk, unpacked
from rejoinder.corpora.bargaining import synthetic
from rejoinder.corpora.cache import cache_key, cached
from rejoinder.corpora.cleaning import clean
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.dialogue import Dialogue
from rejoinder.corpora.download import DOWNLOADS, fetch
from rejoinder.corpora.files import File
from rejoinder.corpora.formats import DOCUMENTATION, companions, format_named, read_dialogues
from rejoinder.corpora.packing import pack
from rejoinder.corpora.readers import records
from rejoinder.corpora.readers.arrow import dataset_tables, open_dataset
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.runtime.terminal import plain
from rejoinder.settings.corpus import CorpusSettings


class HuggingFaceData(Protocol):
    """A `datasets.Dataset` or `DatasetDict`, named without importing that optional library."""

    @property
    def cache_files(self) -> Any: ...


CorpusSource: TypeAlias = str | Path | Sequence[Mapping[str, Any] | Sequence[Any]] | HuggingFaceData
SYNTHETIC = {"starter": starter.dialogues, "bargains": synthetic.dialogues}
BUILT_IN = (*SYNTHETIC, *DOWNLOADS)
logger = logging.getLogger("rejoinder")


class CorpusNotFound(RejoinderError):
    """The name is neither a built-in corpus nor a path that exists."""


def is_local(source: CorpusSource) -> bool:
    """Whether the source is a path on disk, as against a built-in name, `hf:NAME` or data in memory."""
    if isinstance(source, str):
        return source not in BUILT_IN and not source.startswith("hf:")
    return isinstance(source, os.PathLike)


def load_corpus(name: CorpusSource, settings: CorpusSettings = CorpusSettings()) -> Corpus:  # noqa: B008
    """Loads one of BUILT_IN, "hf:NAME", a file, folder or archive, a Hugging Face data set, or a
    list of dialogues. A `Path` is always taken as a path."""
    _check(settings)
    if not isinstance(name, str | os.PathLike):
        corpus = _load_data(name, settings)
    elif is_local(name):
        path = _existing(os.fspath(name))
        corpus = _load_path(str(path), path, settings)
    elif name in SYNTHETIC:
        corpus = _load_synthetic(str(name), settings)
    elif name in DOWNLOADS:
        corpus = _load_path(str(name), fetch(str(name)), settings)
    else:
        corpus = _load_named_dataset(str(name).removeprefix("hf:"), settings)
    _announce(corpus.report)
    return replace(corpus, reading=settings)


def _announce(report: Report) -> None:
    skipped: dict[str, int] = {}
    for note in report.notes:
        if note.action == "decoded":
            logger.info("Read %s %s.", plain(", ".join(note.examples)), note.reason)
        if note.action == "skipped" and note.reason != DOCUMENTATION:
            skipped[note.unit] = skipped.get(note.unit, 0) + note.count
    if skipped:
        counts = ", ".join(f"{unit}: {count:,}" for unit, count in skipped.items())
        logger.info("Skipped while reading the corpus: %s. `rejoinder corpus inspect` says why.", counts)


def _check(settings: CorpusSettings) -> None:
    if settings.format is not None:
        format_named(settings.format)
    if settings.encoding is not None:
        try:
            io.TextIOWrapper(io.BytesIO(), settings.encoding)
        except (LookupError, ValueError) as error:
            raise RejoinderError(f"Unknown encoding {settings.encoding!r}. Try utf-8 or cp1252.") from error
    if settings.dialogue_turns and settings.dialogue_turns < 2:
        raise RejoinderError("--dialogue-turns must be at least 2, or 0 to leave dialogues whole.")
    if not 0 <= settings.held_out_share <= 0.4:
        raise RejoinderError("--held-out-share must be between 0 and 0.4.")
    if not settings.silence_seconds > 0:
        raise RejoinderError("--silence-seconds must be above 0.")


def _existing(name: str) -> Path:
    try:
        path = Path(name).expanduser().absolute()
        if name and path.exists():
            return path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        beside = [str(Path(name).with_name(other.name)) for other in path.parent.glob("*")] if name else []
    except (OSError, RuntimeError, ValueError) as error:
        raise CorpusNotFound(f"The corpus {name!r} cannot be opened: {error}") from error
    close = get_close_matches(name, [*BUILT_IN, *beside], n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise CorpusNotFound(
        f"There is no corpus at {name!r}. {hint}"
        f"Give {', '.join(BUILT_IN)}, hf:NAME, or a file, folder or archive."
    )


def _load_synthetic(name: str, settings: CorpusSettings) -> Corpus:
    key = cache_key(map(File.at, starter.GRAMMAR_FILES), settings)
    return cached(name, f"{name}-{key}", lambda: _prepare(name, SYNTHETIC[name](), settings, Report()))


def _load_path(name: str, path: Path, settings: CorpusSettings) -> Corpus:
    if not (path.is_dir() or path.is_file()):
        raise RejoinderError(f"{path}: is a pipe or a device. A corpus is read twice, so save it to a file.")
    found = [file for root in (path, *companions(path)) for file in files_on_disk(root, settings.encoding)]

    def prepare() -> Corpus:
        report = Report()
        with unpacked(found, report) as files:
            return _prepare(name, read_dialogues(files, settings, report), settings, report)

    corpus = cached(name, cache_key(found, settings), prepare)
    return replace(corpus, files=tuple(Path(file.place) for file in found))


def _load_named_dataset(name: str, settings: CorpusSettings) -> Corpus:
    folder = Path(os.path.expanduser(name))  # noqa: PTH111
    on_disk = bool(name) and folder.is_dir()
    name = str(folder.resolve()) if on_disk else name
    parts = _parts(open_dataset(name))
    arrays = [
        File.at(file["filename"], f"{split}/{index}")
        for split, dataset in parts.items()
        for index, file in enumerate(dataset.cache_files)
    ]

    def prepare() -> Corpus:
        return _from_tables(f"hf:{name}", dataset_tables(f"hf:{name}", parts), settings)

    corpus = cached(f"hf:{name}", cache_key(arrays, settings), prepare) if arrays else prepare()
    return replace(corpus, files=tuple(Path(file.place) for file in files_on_disk(folder)) if on_disk else ())


def _parts(dataset: Any) -> Mapping[str, Any]:
    return dataset if isinstance(dataset, Mapping) else {"": dataset}


def _load_data(data: object, settings: CorpusSettings) -> Corpus:
    if isinstance(data, list | tuple):
        name = "<list of dialogues>"
        return _from_tables(name, [records.Table(f"{name}, item", _as_json(data, name))], settings)
    if not all(hasattr(part, "cache_files") for part in _parts(data).values()):
        raise RejoinderError(
            "A corpus is a name, a path, a list of dialogues, or a datasets.Dataset or DatasetDict, "
            f"not a {type(data).__name__}."
        )
    return _from_tables("<data set>", dataset_tables("<data set>", _parts(data)), settings)


def _as_json(items: Sequence[object], name: str) -> Iterator[tuple[int, Any]]:
    """Through JSON, so that tuples, NumPy's values and numbers as keys read as they would from a file."""
    for number, item in enumerate(items, 1):
        try:
            yield number, json.loads(json.dumps(item, default=lambda value: value.tolist()))
        except (AttributeError, TypeError, ValueError) as error:
            raise RejoinderError(f"{name}, item {number}: holds something other than JSON data.") from error


def _from_tables(name: str, tables: Iterable[records.Table], settings: CorpusSettings) -> Corpus:
    report = Report()
    dialogues = (dialogue for table in tables for dialogue in records.read(table, settings, report))
    return _prepare(name, dialogues, settings, report)


def _prepare(name: str, dialogues: Iterable[Dialogue], settings: CorpusSettings, report: Report) -> Corpus:
    # None leaves it to tqdm, which draws only on a terminal.
    disable = None if logger.isEnabledFor(logging.INFO) else True
    # Reading makes millions of small objects and hardly any cycles, so the collector can run rarely.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        with tqdm(dialogues, "Reading", unit=" dialogues", delay=1, leave=False, disable=disable) as progress:
            return pack(name, clean(progress, settings, report), settings, report)
    finally:
        gc.set_threshold(*thresholds)
