"""Decides train, validation and test, so that nothing held out was also trained on.

Given splits stand. The rest is divided by source, in an order drawn from the seed and the sources' own
text; sources that mostly repeat each other count as one. Joining sources over any shared dialogue would
chain a whole film collection together through its "yes / no" exchanges, so those stray copies are left
out of the held-out side instead.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex

from rejoinder.corpora.corpus import Split
from rejoinder.corpora.dialogue import SPLITS
from rejoinder.corpora.report import Report
from rejoinder.settings.corpus import CorpusSettings

TRAIN, VALIDATION, TEST = range(3)
_FEWEST_SOURCES = 3
_LONG_TURNS = 40
"""A shorter source or dialogue is never divided between splits."""
_TELLING_BYTES = 25
"""An utterance this long that two uploads share is the same line of the film, not a coincidence."""
_PUNCTUATION = regex.compile(r"[^\p{L}\p{M}\p{N}\p{So}]+")


@dataclass(frozen=True)
class Layout:
    """All dialogues end to end, as in `Split`, with what is known of each."""

    tokens: np.ndarray
    turn_offsets: np.ndarray
    dialogue_offsets: np.ndarray
    letters: Sequence[bytes]
    """[words] as `bare_spellings` gives them."""
    ids: Sequence[str]
    given: Sequence[str | None]
    sources: Sequence[str | None]
    documents: Sequence[str | None]

    def said(self, start: int, end: int) -> bytes:
        """The letters of a range of turns."""
        offsets = self.turn_offsets.data
        return b"".join(map(self.letters.__getitem__, self.tokens.data[offsets[start] : offsets[end]]))

    def key(self, start: int, end: int) -> bytes:
        return hashlib.blake2b(self.said(start, end), digest_size=12).digest()


def bare_spellings(words: Sequence[str]) -> list[bytes]:
    """Each token without punctuation. Texts whose tokens join to the same bytes are duplicates."""
    return [_PUNCTUATION.sub("", word).encode() for word in words]


def bare_dialogues(split: Split, letters: list[bytes]) -> Iterator[tuple[bytes, ...]]:
    """Each turn's letters, without case, spacing or punctuation."""
    for first, last in pairwise(split.dialogue_offsets.tolist()):
        bounds = pairwise(split.turn_offsets[first : last + 1].tolist())
        yield tuple(b"".join(map(letters.__getitem__, split.tokens[a:b].tolist())) for a, b in bounds)


class Part(NamedTuple):
    """A dialogue, or a stretch of a long one, as a range of turns."""

    start: int
    end: int
    dialogue: int
    id: str


def assign_splits(layout: Layout, settings: CorpusSettings, report: Report) -> dict[str, list[Part]]:
    """The parts of each split, in corpus order."""
    bounds = pairwise(layout.dialogue_offsets.tolist())
    parts = [Part(start, end, d, layout.ids[d]) for d, (start, end) in enumerate(bounds)]
    if all(layout.given):
        report.splitting = "given by the corpus"
        return {split: [part for part in parts if layout.given[part.dialogue] == split] for split in SPLITS}
    keys = [layout.key(part.start, part.end) for part in parts]
    placed: list[tuple[Part, int]] = []
    free = []
    for group in _groups(layout, parts, keys):
        given = [SPLITS.index(name) if (name := layout.given[part.dialogue]) else None for part in group]
        known = [side for side in given if side is not None]
        if known:
            default = min(known)
            placed += [(part, default if at is None else at) for part, at in zip(group, given, strict=True)]
        else:
            free.append(group)
    if len(free) >= _FEWEST_SOURCES:
        report.splitting = f"by source, with seed {settings.split_seed}"
        placed += _by_source(free, keys, settings)
    else:
        report.splitting = "in contiguous parts, as there are too few sources to hold one out"
        for group in free:
            placed += _contiguous(layout, group, settings.held_out_share, report)
    if any(layout.given):
        report.splitting = f"given by the corpus in part, and otherwise {report.splitting}"
    return _without_strays(layout, sorted(placed, key=lambda pair: pair[0].start), keys, report)


def _groups(layout: Layout, parts: list[Part], keys: list[bytes]) -> list[list[Part]]:
    """Dialogues by source, each source joined to a larger one that holds at least half of its dialogues."""
    numbers: dict[str, int] = {}
    source = [d if name is None else numbers.setdefault(name, d) for d, name in enumerate(layout.sources)]
    sizes = Counter(source)
    first: dict[bytes, int] = {}
    shared: Counter[tuple[int, int]] = Counter()
    for key, own in zip(keys, source, strict=True):
        other = first.setdefault(key, own)
        if other != own:
            small, large = sorted((own, other), key=lambda number: (sizes[number], -number))
            shared[small, large] += 1
    parent = {small: large for (small, large), copies in shared.items() if 2 * copies >= sizes[small]}
    groups = defaultdict(list)
    for part, root in zip(parts, source, strict=True):
        while root in parent:
            root = parent[root]
        groups[root].append(part)
    return list(groups.values())


def _turns(parts: list[Part]) -> int:
    return sum([part.end - part.start for part in parts])


def _by_source(
    groups: list[list[Part]], keys: list[bytes], settings: CorpusSettings
) -> list[tuple[Part, int]]:
    seed = str(settings.split_seed).encode()
    waiting = sorted(groups, key=lambda group: hashlib.blake2b(seed + keys[group[0].dialogue]).digest())
    sizes = list(map(_turns, waiting))
    target = settings.held_out_share * sum(sizes)
    sides: list[list[list[Part]]] = [[] for _ in SPLITS]
    largest = waiting[sizes.index(max(sizes))]
    room = {VALIDATION: target, TEST: target}
    for group, size in zip(waiting, sizes, strict=True):
        side = max(room, key=room.__getitem__)
        # A source is held out when that brings the split nearer its share.
        if group is not largest and size < 2 * room[side]:
            room[side] -= size
            sides[side].append(group)
        else:
            sides[TRAIN].append(group)
    for side in room:
        if target and not sides[side]:
            sides[TRAIN].sort(key=_turns, reverse=True)
            sides[side].append(sides[TRAIN].pop())
    return [(part, side) for side, members in enumerate(sides) for group in members for part in group]


def _contiguous(layout: Layout, group: list[Part], share: float, report: Report) -> list[tuple[Part, int]]:
    """The start of each file for training, then validation, then test."""
    documents = defaultdict(list)
    for part in group:
        # A dialogue that has no source is in this group as a copy of another, and must be cut like it.
        name = layout.sources[part.dialogue]
        documents[part.dialogue if name is None else (name, layout.documents[part.dialogue])].append(part)
    placed = []
    for parts in documents.values():
        total = _turns(parts)
        held = max(2, round(share * total)) if share and total >= _LONG_TURNS else 0
        borders = (total - 2 * held, total - held)
        position = 0
        for part in parts:
            shift = part.start - position
            cuts = [part.start]
            if part.end - part.start >= _LONG_TURNS:
                cuts += [at + shift for at in borders if part.start + 2 <= at + shift <= part.end - 2]
                report.note("added", "dialogues", "cut between splits", f"dialogue {part.id}", len(cuts) - 1)
            for number, (start, end) in enumerate(pairwise([*cuts, part.end]), 1):
                side = sum((start + end) / 2 - shift > border for border in borders)
                name = f"{part.id}#{number}" if len(cuts) > 1 else part.id
                placed.append((Part(start, end, part.dialogue, name), side))
            position += part.end - part.start
    return _without_retold(layout, placed, report) if len(documents) > 1 else placed


def _without_retold(layout: Layout, placed: list[tuple[Part, int]], report: Report) -> list[tuple[Part, int]]:
    """Uploads of one film reach a scene at different points, so it can fall either side of a border."""
    earliest: dict[bytes, int] = {}
    kept = []
    for part, side in sorted(placed, key=lambda pair: pair[1]):
        turns = (layout.said(turn, turn + 1) for turn in range(part.start, part.end))
        lines = [line for line in turns if len(line) >= _TELLING_BYTES]
        if any(earliest.get(line, side) < side for line in lines):
            _skip(part, "held out, but another copy of its source has it in another split", report)
        else:
            earliest.update(dict.fromkeys(lines, side))
            kept.append((part, side))
    return kept


def _without_strays(
    layout: Layout, placed: list[tuple[Part, int]], keys: list[bytes], report: Report
) -> dict[str, list[Part]]:
    def key(part: Part) -> bytes:
        whole = part.id == layout.ids[part.dialogue]
        return keys[part.dialogue] if whole else layout.key(part.start, part.end)

    # A copy whose split was given decides the side; otherwise train comes first.
    home: dict[bytes, int] = {}
    for part, side in sorted(placed, key=lambda pair: (not layout.given[pair[0].dialogue], pair[1])):
        home.setdefault(key(part), side)
    splits: dict[str, list[Part]] = {split: [] for split in SPLITS}
    for part, side in placed:
        if layout.given[part.dialogue] or home[key(part)] == side:
            splits[SPLITS[side]].append(part)
        else:
            _skip(part, "a copy of a dialogue in another split", report)
    return splits


def _skip(part: Part, reason: str, report: Report) -> None:
    report.skip("dialogues", reason, f"dialogue {part.id}")
    report.skip("utterances", reason, f"dialogue {part.id}", part.end - part.start)
