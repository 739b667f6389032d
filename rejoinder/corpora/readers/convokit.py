"""ConvoKit folders, whose conversations are reply trees with lines in any order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue, Turn
from rejoinder.corpora.files import File, parse_json
from rejoinder.corpora.readers.fields import is_bad, record_of, requested_labels, scalar
from rejoinder.corpora.readers.json_files import json_table
from rejoinder.corpora.readers.trees import Post, branches
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

NAMES = ("utterances.jsonl", "utterances.json")


class _Line(NamedTuple):
    time: float
    post: Post
    film: str | None


def read(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    by_path = {file.path: file for file in files}
    for file in [file for file in files if file.path.name in NAMES] or files:
        splits = _given_splits(by_path.get(file.path.with_name("conversations.json")))
        for name, by_id in _conversations(file, settings, report).items():
            lines = list(by_id.values())
            source = f"{file.name}/{lines[0].film or name}"
            is_tree = any(line.post.parent for line in lines)
            lines.sort(key=lambda line: (line.time, line.post.id if is_tree else ""))
            posts = [line.post for line in lines]
            threads = (branch for _, branch in branches(posts, report)) if is_tree else [posts]
            for number, thread in enumerate(threads):
                turns = tuple(post.turn for post in thread)
                yield Dialogue(turns, f"{name}/{number}" if number else name, splits.get(name), source)


def _given_splits(file: File | None) -> dict[str, str | None]:
    conversations = _object(parse_json(file.text(), file)) if file else {}
    metadata = {name: _object(_object(entry).get("meta", entry)) for name, entry in conversations.items()}
    return {name: SPLIT_SPELLINGS.get(str(meta.get("split")).lower()) for name, meta in metadata.items()}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _conversations(file: File, settings: CorpusSettings, report: Report) -> dict[str, dict[str, _Line]]:
    conversations: dict[str, dict[str, _Line]] = defaultdict(dict)
    table = json_table(file)
    for number, record in table.records:
        fields, place = _object(record), f"{table.place} {number}"
        name, conversation = (
            scalar(fields.get("id")),
            scalar(fields.get("conversation_id", fields.get("root"))),
        )
        if name is None or conversation is None or "text" not in fields:
            raise RejoinderError(f'{place}: an utterance needs "id", "conversation_id" and "text".')
        if name in conversations[conversation]:
            raise RejoinderError(f"{place}: the id {name!r} is used twice.")
        meta, time = record_of(_object(fields.get("meta"))), fields.get("timestamp")
        speaker = scalar(fields.get("speaker", fields.get("user")))
        trainable = not is_bad(record_of(fields), settings.label)
        turn = Turn(scalar(fields["text"]) or "", speaker, requested_labels(meta, settings.label), trainable)
        post = Post(name, scalar(fields.get("reply-to")) or scalar(fields.get("reply_to")), turn, place)
        time = time if isinstance(time, int | float) else 0
        conversations[conversation][name] = _Line(time, post, scalar(meta.get("movieid")))
        report.count("lines")
    return conversations
