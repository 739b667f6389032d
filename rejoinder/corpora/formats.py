"""Recognises each file's format and hands it to its reader."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue
from rejoinder.corpora.files import File
from rejoinder.corpora.readers import (
    callhome,
    chat,
    convokit,
    cornell,
    dailydialog,
    dealornodeal,
    opus,
    parlai,
    subtitles,
    tables,
    text,
    whatsapp,
)
from rejoinder.corpora.readers.fields import header_score
from rejoinder.corpora.readers.sheets import best_delimiter
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.corpus import CorpusSettings

FILE_READERS: dict[str, Callable[[File, CorpusSettings, Report], Iterator[Dialogue]]] = {
    "dialogues": tables.read_json,
    "messages": tables.read_json,
    "table": tables.read,
    "text": text.read,
    "parlai": parlai.read,
    "whatsapp": whatsapp.read,
    "subtitles": subtitles.read,
    "opus": opus.read,
    "callhome": callhome.read,
    "chat": chat.read,
}
FOLDER_READERS: dict[str, Callable[[Sequence[File], CorpusSettings, Report], Iterator[Dialogue]]] = {
    "convokit": convokit.read,
    "cornell": cornell.read,
    "dailydialog": dailydialog.read,
    "dealornodeal": dealornodeal.read,
}
"""Formats whose files only make sense together."""
FORMATS = (*FILE_READERS, *FOLDER_READERS)
DOCUMENTATION = "documentation"
"""Why a readme or a licence is skipped, which nobody needs to be told on every load."""

_SUFFIXES = {
    **dict.fromkeys([".csv", ".tsv", ".xlsx", ".xlsm", ".parquet"], "table"),
    **dict.fromkeys([".srt", ".vtt", ".ass", ".ssa"], "subtitles"),
    ".xml": "opus",
    ".cha": "chat",
}
_ALIASES = {
    **{suffix[1:]: name for suffix, name in _SUFFIXES.items()},
    **{"jsonl": "dialogues", "sharegpt": "messages", "txt": "text", "opensubtitles": "opus"},
    **{"json": "dialogues", "personachat": "parlai"},
}
_UNREAD_SUFFIXES = (".xls", ".ods", ".numbers", ".arrow", ".doc", ".docx", ".pdf", ".7z", ".rar")
_MARKUP_SUFFIXES = (".yml", ".yaml", ".toml", ".html", ".htm", ".rtf", ".aiml", ".eaf", ".textgrid", ".ttml")
_PAPERWORK = re.compile(
    r"(?:0*readme|licen[cs]e|copying|changelog|citation|info|requirements|0metadata|0types)(?:[._-].*)?"
)
_JSON_KEYS = {
    "dialogues": re.compile(r'"turns"\s*:\s*\['),
    "messages": re.compile(r'"(?:messages|conversations?)"\s*:\s*\[|"role"\s*:'),
    "convokit": re.compile(r'(?s)\A(?=.*"reply[-_]to"\s*:)(?=.*"(?:conversation_id|root)")(?=.*"id")'),
    "dailydialog": re.compile(r'\A\{[^\n]*"dialogue": ?\[\{"(?:emotion|act)"|\A\{"fold"'),
}
_JSON_OPENING = re.compile(r'(?:\[\s*)*\{\s*"')
_JSON_RECORDS = re.compile(r'\[|\{[^\n]*\}\s*\n\{|\{\s*"[^"]*"\s*:\s*(?:\[|\{\s*"goal")')
_OPENINGS = {
    "dailydialog": re.compile(r"[^\n]*__eou__"),
    "dealornodeal": dealornodeal.OPENING,
    "subtitles": re.compile(r"WEBVTT|\[Script Info\]|(?:\d+\s+)?\d+:\d\d:\d\d[,.]\d+ *-->"),
    "opus": re.compile(r"<\?xml|<document\b"),
    "chat": re.compile(r"@(?:UTF8|Begin)\b"),
    "parlai": parlai.OPENING,
    "callhome": re.compile(rf"(?:#.*\s++)*+{callhome.TIMED_LINE.pattern}"),
}


def format_named(name: str) -> str:
    chosen = _ALIASES.get(name.lower(), name.lower())
    if chosen not in FORMATS:
        raise unknown("format", name, FORMATS)
    return chosen


def companions(path: Path) -> list[Path]:
    """The files beside a single named file that it cannot be read without."""
    names: Sequence[str] = ()
    if path.name in cornell.NAMES:
        names = cornell.NAMES
    elif path.name in convokit.NAMES:
        names = ["conversations.json"]
    elif dailydialog.TEXT_NAME.fullmatch(path.name):
        names = list(dailydialog.label_file_names(path.name).values())
    return [other for name in names if (other := path.with_name(name)) != path and other.is_file()]


def read_dialogues(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    forced = format_named(settings.format) if settings.format else None
    together = forced or _by_names(files)
    if together is not None and together in FOLDER_READERS:
        chosen = [(file, together) for file in files]
    else:
        alone = len(files) == 1
        chosen = [(file, name) for file in files if (name := _recognise(file, forced, alone, settings))]
    for name, read_together in FOLDER_READERS.items():
        if group := [file for file, its_format in chosen if its_format == name]:
            yield from read_together(group, settings, report)
    separate = [(file, name) for file, name in chosen if name in FILE_READERS]
    splits = _splits_by_name([file for file, _ in separate])
    for (file, name), split in zip(separate, splits, strict=True):
        for dialogue in FILE_READERS[name](file, settings, report):
            if len(separate) > 1:
                whole_file = dialogue.id == file.path.stem
                name_in_corpus = file.name if whole_file else f"{file.name}:{dialogue.id}"
                dialogue = replace(dialogue, id=name_in_corpus, split=dialogue.split or split)
            yield dialogue
    _account_for(files, {file.name: name for file, name in chosen}, report)


def _account_for(files: Sequence[File], formats: dict[str, str], report: Report) -> None:
    for file in files:
        name = formats.get(file.name)
        if name and file.was_read:
            report.formats[name] = report.formats.get(name, 0) + 1
        elif _PAPERWORK.fullmatch(file.path.stem) and file.path.suffix in ("", ".txt", ".md", ".rst", ".cdc"):
            report.skip("files", DOCUMENTATION, file.name)
        else:
            reason = f"not needed to read the {name} format" if name else "not in a dialogue format"
            report.skip("files", reason, file.name)
        if file.guessed_encoding:
            report.note("decoded", "files", f"as {file.guessed_encoding}; --encoding overrides", file.name)


def _by_names(files: Sequence[File]) -> str | None:
    for file in files:
        if dailydialog.TEXT_NAME.fullmatch(file.path.name):
            return "dailydialog"
        if file.path.name in cornell.NAMES:
            return "cornell"
        if file.path.name in convokit.NAMES and _by_json_keys(file.head()) in (None, "convokit"):
            return "convokit"
        if file.path.name == "val.txt" and dealornodeal.holds_it(file):
            return "dealornodeal"
    return None


def _recognise(file: File, forced: str | None, alone: bool, settings: CorpusSettings) -> str | None:
    """None for a file among others that is evidently not dialogue."""
    suffix = file.path.suffix
    if not alone and _PAPERWORK.fullmatch(file.path.name):
        return None
    if forced or suffix in _SUFFIXES:
        return forced or _SUFFIXES[suffix]
    if suffix in _UNREAD_SUFFIXES and alone:
        raise RejoinderError(f"{file.place}: {suffix} files are not read. Save it as xlsx, CSV, text or zip.")
    if suffix in _MARKUP_SUFFIXES and alone:
        raise RejoinderError(
            f"{file.place}: {suffix[1:].upper()} is not read, as its markup would be learnt as speech. "
            "Save it as JSON Lines or a table, or pass --format text to read every line as an utterance."
        )
    head = file.head().lstrip("\ufeff").lstrip()
    if suffix in tables.JSON_SUFFIXES or _JSON_OPENING.match(head):
        # Among other files, a .json that names no field of dialogue is a schema or a configuration.
        named = header_score(re.findall(r'"([^"\\]{1,40})"\s*:', head), settings) > 1
        is_records = alone or suffix in (".jsonl", ".ndjson") or (named and _JSON_RECORDS.match(head))
        return _by_json_keys(head) or ("dialogues" if is_records else None)
    if name := next((name for name, opening in _OPENINGS.items() if opening.match(head)), None):
        return name
    if not (alone or suffix == ".txt"):
        return None
    if whatsapp.is_export(head):
        return "whatsapp"
    score, delimiter = best_delimiter(head.splitlines()[:5], settings)
    # "Name, message" could be something said; a tab or a third column name could hardly be.
    is_table = settings.text_column or score >= (3 if delimiter == "," else 2)
    return "table" if is_table else "text"


def _by_json_keys(head: str) -> str | None:
    return next((name for name, key in _JSON_KEYS.items() if key.search(head)), None)


def _splits_by_name(files: Sequence[File]) -> list[str | None]:
    """From names such as train.csv, if all have one: a film called "The Test" must not count."""
    splits: list[str | None] = []
    for file in files:
        words = reversed(re.findall("[a-z]+", str(file.path)))
        splits.append(next((SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS), None))
    return splits if all(splits) and len(set(splits)) > 1 else [None] * len(files)
