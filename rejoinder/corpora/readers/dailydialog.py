"""DailyDialog (Li et al. 2017): the authors' `__eou__` text files, or ParlAI's JSON Lines."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import repeat
from pathlib import PurePosixPath

from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue, Turn, split_named
from rejoinder.corpora.files import File, json_lines
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

ACTS = ("inform", "question", "directive", "commissive")
EMOTIONS = ("none", "anger", "disgust", "fear", "happiness", "sadness", "surprise")
_CODES = {
    "act": {str(code): name for code, name in enumerate(ACTS, 1)},
    "emotion": {str(code): name for code, name in enumerate(EMOTIONS)},
}
_JSON_SUFFIXES = (".json", ".jsonl")
TEXT_NAME = re.compile(r"dialogues_(train|validation|test|text)\.txt")
# Both open with a literal, which `re` finds several times faster than a look-behind.
_TOKENISERS_SPACE = re.compile(r" (?=[,.?!;:](?: (?![.,?!])|$))(?<=\w )")
_SPACED_CONTRACTION = re.compile(
    r" ’ (?:(?<=\w...)(?=(?:s|d|ll|re|ve)\b)|(?<=n...)(?=t\b)|(?<=\bI...)(?=m\b))"
)


def read(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    by_path = {file.path: file for file in files}
    texts = [file for file in files if TEXT_NAME.fullmatch(file.path.name)]
    # The authors' archive holds every dialogue twice: once in a split, and once in dialogues_text.txt.
    texts = [file for file in texts if file.path.name != "dialogues_text.txt"] or texts
    # A zip and the folder that it was unpacked to are one copy.
    texts = list({file.path.name: file for file in texts}.values())
    texts = texts or [file for file in files if file.path.suffix in _JSON_SUFFIXES] or list(files)
    # Words are numbered as they are met, so a fixed order gives every form of the corpus the same arrays.
    for file in sorted(texts, key=lambda file: (_split_of(file) or "", file.name)):
        if file.path.suffix in _JSON_SUFFIXES:
            yield from _read_parlai(file)
            continue
        paths = {key: file.path.with_name(name) for key, name in label_file_names(file.path.name).items()}
        label_files = {key: by_path[path] for key, path in paths.items() if path in by_path}
        yield from _read_text(file, label_files, _split_of(file), report)


def label_file_names(text_name: str) -> dict[str, str]:
    part = PurePosixPath(text_name).stem.removeprefix("dialogues").removesuffix("_text")
    return {key: f"dialogues_{key}{part}.txt" for key in _CODES}


def _split_of(file: File) -> str | None:
    return SPLIT_SPELLINGS.get(file.path.stem.removeprefix("dialogues_"))


def _read_text(
    file: File, label_files: dict[str, File], split: str | None, report: Report
) -> Iterator[Dialogue]:
    lines = _filled_lines(file)
    codes = {name: _filled_lines(labels) for name, labels in label_files.items()}
    for name, rows in codes.items():
        if len(rows) != len(lines):
            raise RejoinderError(
                f"{label_files[name].place}: has {len(rows)} lines, but {file.name} has {len(lines)}."
            )
    for index, (number, line) in enumerate(lines):
        if "__eou__" not in line:
            raise RejoinderError(f"{file.line(number)}: has no __eou__ to end its utterances.")
        # The Ubuntu corpus ends a speaker's run of utterances with a mark of its own.
        mark = "__eot__" if "__eot__" in line else "__eou__"
        texts = _respaced(line).removesuffix(mark).split(mark)
        labels = {name: _decode(name, label_files[name], *rows[index]) for name, rows in codes.items()}
        for name in [name for name, values in labels.items() if len(values) != len(texts)]:
            # The text is still good, so only this dialogue's labels are lost.
            report.skip("labels", "not one for each utterance", file.line(number), len(labels.pop(name)))
        kinds = zip(*labels.values(), strict=True) if labels else [()] * len(texts)
        turns = map(Turn, texts, repeat(None), map(_labels, repeat(tuple(labels)), kinds))
        yield Dialogue(tuple(turns), f"{split or 'dialogue'}-{index + 1}", split)


@cache
def _labels(sets: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str]:
    """Turns with the same labels share one mapping."""
    return dict(zip(sets, names, strict=True))


def _respaced(text: str) -> str:
    """The authors set punctuation apart with spaces, which a model that reads text would learn to copy."""
    return _TOKENISERS_SPACE.sub("", _SPACED_CONTRACTION.sub("'", text) if "’" in text else text)


def _filled_lines(file: File) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in file.lines() if line.strip()]


def _decode(name: str, file: File, number: int, line: str) -> list[str]:
    try:
        return [_CODES[name][code] for code in line.split()]
    except KeyError as error:
        raise RejoinderError(
            f"{file.line(number)}: {error} is not an {name} code; they are {', '.join(_CODES[name])}."
        ) from error


def _read_parlai(file: File) -> Iterator[Dialogue]:
    for index, (number, record) in enumerate(json_lines(file), 1):
        entries = record.get("dialogue") if isinstance(record, dict) else None
        if not isinstance(entries, list) or not all(
            isinstance(entry, dict) and isinstance(entry.get("text"), str) for entry in entries
        ):
            raise RejoinderError(f'{file.line(number)}: needs a "dialogue" list of objects with "text".')
        split = _split_of(file) or split_named(record.get("fold"), file.line(number))
        turns = []
        for entry in entries:
            labels = {name: str(entry[name]) for name in _CODES if entry.get(name)}
            if labels.get("emotion") in ("no_emotion", "no emotion"):
                labels["emotion"] = "none"
            turns.append(Turn(_respaced(entry["text"]), None, labels))
        yield Dialogue(tuple(turns), f"{split or 'dialogue'}-{index}", split)
