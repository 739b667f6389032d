"""Tokenised corpora on disk: a folder of .npy arrays and one JSON file each, memory-mapped when opened.

An entry is written under a temporary name and renamed, so other processes see all of it or none.
"""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from rejoinder.corpora.corpus import Corpus, Split
from rejoinder.corpora.files import READ_ERRORS, File
from rejoinder.corpora.report import Note, Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

_ARRAYS = (
    *("tokens", "turn_offsets", "dialogue_offsets", "text", "text_offsets"),
    *("speakers", "speaker_ids", "brief_ids", "trainable"),
)
logger = logging.getLogger("rejoinder")


def cache_folder() -> Path:
    return Path(os.environ.get("REJOINDER_CACHE") or platformdirs.user_cache_dir("rejoinder")).expanduser()


def cache_key(files: Iterable[File], settings: CorpusSettings) -> str:
    """A hash of the content, the settings, and the code that reads them, so that no entry goes stale."""
    code = [File.at(path) for path in sorted(Path(__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(json.dumps(asdict(settings)).encode())
    for file in (*code, *files):
        try:
            with file.opener() as stream:
                content = hashlib.sha256()
                while block := stream.read(1 << 20):
                    content.update(block)
        except READ_ERRORS as error:
            raise RejoinderError(f"{file.place}: cannot be read: {error}.") from error
        digest.update(json.dumps([file.name, content.hexdigest()]).encode())
    return digest.hexdigest()[:32]


def cached(name: str, key: str, prepare: Callable[[], Corpus]) -> Corpus:
    """The entry for a key, prepared by one process while any others wait."""
    entry = cache_folder() / "corpora" / key
    if corpus := _open(name, entry):
        return corpus
    lock = FileLock(entry.with_suffix(".lock"))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        _warn_uncached(error)
        return prepare()
    try:
        if corpus := _open(name, entry):
            return corpus
        corpus = prepare()
        try:
            _write(corpus, entry)
        except OSError as error:
            _warn_uncached(error)
        return _open(name, entry) or corpus
    finally:
        lock.release()


def _warn_uncached(error: OSError) -> None:
    logger.warning("The corpus is not cached (%s). Set REJOINDER_CACHE to a writable folder.", error)


def _write(corpus: Corpus, entry: Path) -> None:
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix="writing-") as temporary:
        folder = Path(temporary, "entry")
        folder.mkdir()
        for name, split in corpus.splits.items():
            for field in _ARRAYS:
                np.save(folder / f"{name}.{field}.npy", getattr(split, field), allow_pickle=False)
            for index, key in enumerate(corpus.label_names):
                np.save(folder / f"{name}.labels{index}.npy", split.labels[key], allow_pickle=False)
        description = {
            "fingerprint": corpus.fingerprint,
            "words": corpus.words,
            "label_names": corpus.label_names,
            "speaker_names": corpus.speaker_names,
            "briefs": corpus.splits["train"].brief_table,
            "model_labelled": corpus.model_labelled,
            "ids": {name: split.ids for name, split in corpus.splits.items()},
            "games": {name: split.games for name, split in corpus.splits.items()},
            "report": asdict(corpus.report),
        }
        (folder / "corpus.json").write_text(json.dumps(description), encoding="ascii")
        shutil.rmtree(entry, ignore_errors=True)
        folder.rename(entry)


def _open(name: str, entry: Path) -> Corpus | None:
    """None if the entry is missing or damaged; either way it is prepared again."""

    def mapped(stem: str) -> np.ndarray:
        # Copy-on-write: torch.from_numpy warns about read-only arrays, and the file is never changed.
        return np.asarray(np.load(entry / f"{stem}.npy", mmap_mode="c", allow_pickle=False))

    try:
        saved = json.loads((entry / "corpus.json").read_bytes())
        label_names = {key: tuple(names) for key, names in saved["label_names"].items()}
        splits = {
            split: Split(
                **{field: mapped(f"{split}.{field}") for field in _ARRAYS},
                labels={key: mapped(f"{split}.labels{index}") for index, key in enumerate(label_names)},
                ids=ids,
                games=saved["games"][split],
                speaker_table=saved["speaker_names"],
                brief_table=saved["briefs"],
            )
            for split, ids in saved["ids"].items()
        }
        report = Report(**{**saved["report"], "notes": [Note(**note) for note in saved["report"]["notes"]]})
        return Corpus(
            name=name,
            fingerprint=saved["fingerprint"],
            words=saved["words"],
            label_names=label_names,
            splits=splits,
            speaker_names=saved["speaker_names"],
            model_labelled=tuple(saved["model_labelled"]),
            report=report,
        )
    except (OSError, EOFError, ValueError, KeyError, TypeError):
        return None
