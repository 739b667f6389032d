"""Reply trees as dialogues, one for each branch.

A branch repeats only a few turns from above its fork: whole paths from the root would train on the top
of a busy thread once for every leaf.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rejoinder.corpora.cleaning import strip_markup
from rejoinder.corpora.dialogue import Turn
from rejoinder.corpora.report import Report
from rejoinder.errors import RejoinderError

MAX_REPETITION = 100
"""Repeated text, as a multiple of the posts' own. A long post with many replies would fill the memory."""
_REPEATED_TURNS = 3


@dataclass(frozen=True, slots=True)
class Post:
    id: str
    parent: str | None
    turn: Turn
    place: str


def branches(posts: Iterable[Post], report: Report) -> Iterator[tuple[Post, list[Post]]]:
    """Each branch with the root of its tree. Replies to one post keep the order that they come in."""
    unreached = {}
    for post in posts:
        # What answers a deleted post must not seem to answer the post above that.
        if post.turn.text.strip() and not strip_markup(post.turn.text).strip():
            report.skip("lines", "deleted", f"utterance {post.id}")
        else:
            unreached[post.id] = post
    replies: dict[str | None, list[Post]] = defaultdict(list)
    for post in unreached.values():
        if post.parent and post.parent not in unreached:
            report.note("cut", "lines", "replies to a line that is missing", f"utterance {post.id}")
        replies[post.parent if post.parent in unreached else None].append(post)
    room = MAX_REPETITION * sum(len(post.turn.text) for post in unreached.values())
    waiting = [(root, [root]) for root in reversed(replies[None])]
    while waiting:
        root, branch = waiting.pop()
        room -= sum(len(post.turn.text) for post in branch[:-1])
        if room < 0 and len(branch) > 1:
            reason = f"from above a fork, past the limit of {MAX_REPETITION} times the thread's text"
            report.skip("lines", reason, f"utterance {branch[-1].id}", len(branch) - 1)
            branch = branch[-1:]
        report.note("repeated", "lines", "opens a branch of a thread", count=len(branch) - 1)
        del unreached[branch[-1].id]
        while children := replies.get(branch[-1].id):
            waiting += [(root, [*branch[-_REPEATED_TURNS:], child]) for child in reversed(children[1:])]
            branch.append(unreached.pop(children[0].id))
        yield root, branch
    for post in unreached.values():
        raise RejoinderError(f"{post.place}: the replies above utterance {post.id!r} run in a circle.")
