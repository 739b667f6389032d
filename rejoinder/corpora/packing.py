"""Lays cleaned dialogues end to end in flat arrays, and gathers the splits from them."""

import hashlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from rejoinder.corpora.cleaning import CleanDialogue, label_key
from rejoinder.corpora.corpus import Corpus, Split
from rejoinder.corpora.dialogue import SPLITS
from rejoinder.corpora.readers.dailydialog import ACTS, EMOTIONS
from rejoinder.corpora.report import Report
from rejoinder.corpora.splitting import Layout, Part, assign_splits, bare_spellings
from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.corpus import CorpusSettings

MAX_LABEL_SETS = 64
_Labels = dict[int, str]
"""One set's label in each of the labellings that has one."""
_USUAL_ORDER = {name: rank for rank, name in enumerate(ACTS + EMOTIONS)}


def pack(name: str, dialogues: Iterable[CleanDialogue], settings: CorpusSettings, report: Report) -> Corpus:
    packer = _Packer()
    for dialogue in dialogues:
        packer.add(dialogue)
    if not packer.ids:
        raise RejoinderError(f"{name}: holds no dialogue of two or more turns. {report.summary()}".strip())
    words = list(packer.words)
    labels = {
        key: packer.label_column(found) for key, found in _label_sets(name, packer, settings, report).items()
    }
    whole = packer.whole({key: column for key, (_, column) in labels.items()})
    layout = Layout(
        tokens=whole.tokens,
        turn_offsets=whole.turn_offsets,
        dialogue_offsets=whole.dialogue_offsets,
        letters=bare_spellings(words),
        ids=packer.ids,
        given=packer.given,
        sources=packer.sources,
        documents=packer.documents,
    )
    parts = assign_splits(layout, settings, report)
    splits = {split: _gather(whole, parts[split]) for split in SPLITS}
    for split in SPLITS if packer.games else ():
        games = [packer.games.get((part.start, part.end), {}) for part in parts[split]]
        splits[split] = replace(splits[split], games=games)
    report.note("kept", "briefs", "from system messages, personas or tasks", count=len(packer.briefs) - 1)
    report.note("kept", "utterances", "as context, never as replies", count=len(packer.context_only))
    label_names = {key: names for key, (names, _) in labels.items()}
    marked = set(map(label_key, packer.model_labelled))
    return Corpus(
        name=name,
        fingerprint=_fingerprint(words, label_names, splits),
        words=words,
        label_names=label_names,
        splits=splits,
        speaker_names=whole.speaker_table,
        model_labelled=tuple(key for key in label_names if label_key(key) in marked),
        report=report,
    )


def _numbering() -> defaultdict[Any, int]:
    return defaultdict(count().__next__)


class _Packer:
    """Typed arrays take 4 bytes a token, where lists of strings would take ten times as much."""

    def __init__(self) -> None:
        self.words = _numbering()
        self.speakers = _numbering()
        self.tokens = array("i")
        self.text = bytearray()
        self.text_offsets = array("q", [0])
        self.speaker_ids = array("i")
        self.briefs = _numbering()
        self.briefs[""]  # Number 0 is for speakers without a brief.
        self.briefed = array("i")
        """Alternating turn numbers and brief numbers."""
        self.context_only = array("i")
        self.turn_offsets = array("q", [0])
        self.dialogue_offsets = array("q", [0])
        self.labellings = _numbering()
        """Each distinct set of labels that a turn has, as a tuple of pairs."""
        self.labelling_ids = array("i")
        self.ids: list[str] = []
        self.given: list[str | None] = []
        self.sources: list[str | None] = []
        self.documents: list[str | None] = []
        self.model_labelled: set[str] = set()
        self.games: dict[tuple[int, int], Mapping[str, Any]] = {}
        """By a whole dialogue's range of turns. A piece of one has no choices and no outcome."""

    def add(self, dialogue: CleanDialogue) -> None:
        briefs, start = dialogue.origin.briefs, len(self.tokens)
        tokens: list[str] = []
        for number, turn in enumerate(dialogue.turns, len(self.speaker_ids)):
            self.labelling_ids.append(self.labellings[tuple(turn.labels.items())])
            tokens += turn.tokens
            self.turn_offsets.append(start + len(tokens))
            self.text += turn.text.encode()
            self.text_offsets.append(len(self.text))
            self.speaker_ids.append(self.speakers[turn.speaker])
            if turn.speaker in briefs:
                self.briefed.fromlist([number, self.briefs[briefs[turn.speaker]]])
            if not turn.trainable:
                self.context_only.append(number)
        self.tokens.fromlist(list(map(self.words.__getitem__, tokens)))
        if dialogue.origin.game and dialogue.id == dialogue.origin.id:
            self.games[self.dialogue_offsets[-1], len(self.speaker_ids)] = dialogue.origin.game
        self.dialogue_offsets.append(len(self.speaker_ids))
        self.ids.append(dialogue.id)
        self.given.append(dialogue.origin.split)
        self.sources.append(dialogue.source)
        self.documents.append(dialogue.origin.document)
        self.model_labelled.update(dialogue.origin.model_labelled)

    def whole(self, labels: Mapping[str, np.ndarray]) -> Split:
        """Every dialogue in one split, whose speakers are numbered through the whole corpus."""
        brief_ids, trainable = np.zeros(len(self.speaker_ids), np.int32), np.ones(len(self.speaker_ids), bool)
        brief_ids[self.briefed[::2]] = self.briefed[1::2]
        trainable[self.context_only] = False
        return Split(
            tokens=np.frombuffer(self.tokens, np.int32),
            turn_offsets=np.frombuffer(self.turn_offsets, np.int64),
            dialogue_offsets=np.frombuffer(self.dialogue_offsets, np.int64),
            speakers=np.frombuffer(self.speaker_ids, np.int32),
            labels=labels,
            text=np.frombuffer(self.text, np.uint8),
            text_offsets=np.frombuffer(self.text_offsets, np.int64),
            speaker_table=list(self.speakers),
            brief_ids=brief_ids,
            brief_table=list(self.briefs),
            trainable=trainable,
        )

    def label_sets(self) -> dict[str, _Labels]:
        """By each spelling of a label set's name."""
        sets: dict[str, _Labels] = defaultdict(dict)
        for labelling, number in self.labellings.items():
            for key, name in labelling:
                sets[key][number] = name
        return sets

    def label_column(self, labels: _Labels) -> tuple[tuple[str, ...], np.ndarray]:
        """The names in an order that does not depend on the order of the dialogues, and each turn's index."""
        spellings = _spellings(labels.values())
        names = tuple(sorted(spellings, key=lambda name: (_USUAL_ORDER.get(name, len(_USUAL_ORDER)), name)))
        ranks = {spelling: rank for rank, name in enumerate(names) for spelling in spellings[name]}
        indices = np.full(len(self.labellings), -1, np.int32)
        indices[list(labels)] = [ranks[name] for name in labels.values()]
        return names, indices[self.labelling_ids]


def _spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """Names that differ only in case or spacing, under the usual one among them or else the first."""
    groups = defaultdict(list)
    for name in names:
        groups[label_key(name)].append(name)
    return {key if key in _USUAL_ORDER and key in group else group[0]: group for key, group in groups.items()}


def _label_sets(name: str, packer: _Packer, settings: CorpusSettings, report: Report) -> dict[str, _Labels]:
    """The label sets to keep, by their names in the corpus."""
    spelled = packer.label_sets()
    found = {
        "act" if label_key(key) == "act" else key: {n: label for k in keys for n, label in spelled[k].items()}
        for key, keys in _spellings(spelled).items()
    }
    if settings.label is None:
        # Each set takes a column as long as the corpus, however few turns have it.
        counts = np.bincount(packer.labelling_ids)
        uses = {key: counts[list(labels)].sum() for key, labels in found.items()}
        kept = sorted(found, key=lambda key: (key != "act", -uses[key]))[:MAX_LABEL_SETS]
        reason = f"rarer than the {MAX_LABEL_SETS} that are kept; --label chooses any"
        report.skip("label sets", reason, count=len(found) - len(kept))
        return {key: found[key] for key in sorted(kept)}
    for key, labels in found.items():
        if label_key(key) == label_key(settings.label):
            return {settings.label: labels}
    raise RejoinderError(f"{name}: {unknown('label set', settings.label, sorted(found)[:MAX_LABEL_SETS])}")


def _gather(whole: Split, parts: Sequence[Part]) -> Split:
    """Takes the parts, and the gaps between them, as the dialogues of one split, and selects the parts."""
    speakers = whole.speakers.data
    bounds = [0, *(turn for part in parts for turn in (part.start, part.end)), len(speakers)]
    split = replace(whole, dialogue_offsets=np.array(bounds)).select(np.arange(1, 2 * len(parts), 2))
    local = array("i")
    for part in parts:
        seen: dict[int, int] = {}
        local.fromlist([seen.setdefault(who, len(seen)) for who in speakers[part.start : part.end]])
    ids = [part.id for part in parts]
    return replace(split, speakers=np.array(local, np.int32), speaker_ids=split.speakers, ids=ids)


def _fingerprint(
    words: list[str], label_names: Mapping[str, tuple[str, ...]], splits: Mapping[str, Split]
) -> str:
    digest = hashlib.sha256(json.dumps([words, label_names]).encode())
    for split in splits.values():
        layout = (split.tokens, split.turn_offsets, split.dialogue_offsets, split.speakers)
        for values in (*layout, *split.labels.values()):
            digest.update(len(values).to_bytes(8))
            digest.update(values.data)
        # Briefs, choices and context-only turns count only where there are some, as stored models expect.
        if split.brief_ids is not None and split.brief_ids.any():
            digest.update(json.dumps(split.brief_table).encode() + split.brief_ids.tobytes())
        if split.trainable is not None and not split.trainable.all():
            digest.update(split.trainable.tobytes())
        if any(game.get("chosen") for game in split.games):
            digest.update(json.dumps(split.games).encode())
    return digest.hexdigest()[:32]
