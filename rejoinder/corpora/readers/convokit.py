"""ConvoKit folders, whose conversations are reply trees with lines in any order.

Each branch of a tree becomes a dialogue. It repeats only a few turns from above its fork: whole paths
from the root would train on the top of a busy thread once for every leaf.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rejoinder.corpora.dialogue import SPLIT_SPELLINGS, Dialogue, Turn
from rejoinder.corpora.files import File, parse_json
from rejoinder.corpora.readers.records import records, requested_labels, scalar
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError
from rejoinder.settings.corpus import CorpusSettings

NAMES = ("utterances.jsonl", "utterances.json")
_REPEATED_TURNS = 3


@dataclass(frozen=True, slots=True)
class _Post:
    id: str
    parent: str | None
    turn: Turn
    time: float
    film: str | None
    place: str


def read(files: Sequence[File], settings: CorpusSettings, report: Report) -> Iterator[Dialogue]:
    by_path = {file.path: file for file in files}
    for file in [file for file in files if file.path.name in NAMES] or files:
        splits = _given_splits(by_path.get(file.path.with_name("conversations.json")))
        for name, posts in _conversations(file, settings, report).items():
            source = f"{file.name}/{next(iter(posts.values())).film or name}"
            for number, branch in enumerate(_branches(posts, report)):
                turns = tuple(post.turn for post in branch)
                yield Dialogue(turns, f"{name}/{number}" if number else name, splits.get(name), source)


def _given_splits(file: File | None) -> dict[str, str | None]:
    conversations = _object(parse_json(file.text(), file)) if file else {}
    metadata = {name: _object(_object(entry).get("meta", entry)) for name, entry in conversations.items()}
    return {name: SPLIT_SPELLINGS.get(str(meta.get("split")).lower()) for name, meta in metadata.items()}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _conversations(file: File, settings: CorpusSettings, report: Report) -> dict[str, dict[str, _Post]]:
    conversations: dict[str, dict[str, _Post]] = defaultdict(dict)
    for place, _, record in records(file):
        fields = _object(record)
        name, conversation = (
            scalar(fields.get("id")),
            scalar(fields.get("conversation_id", fields.get("root"))),
        )
        if name is None or conversation is None or "text" not in fields:
            raise RejoinderError(f'{place}: an utterance needs "id", "conversation_id" and "text".')
        if name in conversations[conversation]:
            raise RejoinderError(f"{place}: the id {name!r} is used twice.")
        meta, time = _object(fields.get("meta")), fields.get("timestamp")
        speaker = scalar(fields.get("speaker", fields.get("user")))
        conversations[conversation][name] = _Post(
            id=name,
            parent=scalar(fields.get("reply-to")) or scalar(fields.get("reply_to")),
            turn=Turn(scalar(fields["text"]) or "", speaker, requested_labels(meta, settings.label)),
            time=time if isinstance(time, int | float) else 0,
            film=scalar(meta.get("movie_id")),
            place=place,
        )
        report.count("lines")
    return conversations


def _branches(posts: dict[str, _Post], report: Report) -> Iterator[list[_Post]]:
    if not any(post.parent for post in posts.values()):
        yield sorted(posts.values(), key=lambda post: post.time)
        return
    replies: dict[str | None, list[_Post]] = defaultdict(list)
    for post in sorted(posts.values(), key=lambda post: (post.time, post.id)):
        if post.parent and post.parent not in posts:
            report.note("cut", "lines", "replies to a line that is missing", f"utterance {post.id}")
        replies[post.parent if post.parent in posts else None].append(post)
    unreached = dict(posts)
    waiting = [[root] for root in reversed(replies[None])]
    while waiting:
        branch = waiting.pop()
        report.note("repeated", "lines", "opens a branch of a thread", count=len(branch) - 1)
        del unreached[branch[-1].id]
        while children := replies.get(branch[-1].id):
            waiting += [[*branch[-_REPEATED_TURNS:], child] for child in reversed(children[1:])]
            branch.append(unreached.pop(children[0].id))
        yield branch
    for post in unreached.values():
        raise RejoinderError(f"{post.place}: the replies above utterance {post.id!r} run in a circle.")
