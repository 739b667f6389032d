"""Lays cleaned dialogues end to end in flat arrays, and gathers the splits from them."""

import hashlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from rejoinder.corpora.cleaning import CleanDialogue
from rejoinder.corpora.corpus import Corpus, Split
from rejoinder.corpora.dialogue import SPLITS
from rejoinder.corpora.readers.dailydialog import ACTS, EMOTIONS
from rejoinder.corpora.report import Report
from rejoinder.corpora.splitting import Layout, Part, assign_splits, bare_spellings
from rejoinder.errors import RejoinderError, unknown
from rejoinder.settings.corpus import CorpusSettings

_USUAL_ORDER = {name: rank for rank, name in enumerate(ACTS + EMOTIONS)}


def pack(name: str, dialogues: Iterable[CleanDialogue], settings: CorpusSettings, report: Report) -> Corpus:
    packer = _Packer()
    for dialogue in dialogues:
        packer.add(dialogue)
    if not packer.ids:
        skipped = "".join(
            f" Skipped {note.unit}: {note.count:,} ({note.reason})."
            for note in report.notes
            if note.action == "skipped"
        )
        raise RejoinderError(f"{name}: holds no dialogue of two or more turns.{skipped}")
    words = list(packer.words)
    layout = Layout(
        tokens=np.frombuffer(packer.tokens, np.int32),
        turn_offsets=np.frombuffer(packer.turn_offsets, np.int64),
        dialogue_offsets=np.frombuffer(packer.dialogue_offsets, np.int64),
        letters=bare_spellings(words),
        ids=packer.ids,
        given=packer.given,
        sources=packer.sources,
        documents=packer.documents,
    )
    labels = {key: packer.label_column(source) for key, source in _label_sets(name, packer, settings).items()}
    columns = {key: column for key, (_, column) in labels.items()}
    parts = assign_splits(layout, settings, report)
    splits = {split: _gather(packer, parts[split], columns) for split in SPLITS}
    label_names = {key: names for key, (names, _) in labels.items()}
    marked = {name.lower() for name in packer.model_labelled}
    return Corpus(
        name=name,
        fingerprint=_fingerprint(words, label_names, splits),
        words=words,
        label_names=label_names,
        splits=splits,
        speaker_names=list(packer.speakers),
        model_labelled=tuple(key for key in label_names if key.lower() in marked),
        report=report,
    )


def _numbering() -> defaultdict[str, int]:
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
        self.turn_offsets = array("q", [0])
        self.dialogue_offsets = array("q", [0])
        self.label_values: defaultdict[str, defaultdict[str, int]] = defaultdict(_numbering)
        self.labelled: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
        """By label set, alternating turn numbers and value numbers."""
        self.ids: list[str] = []
        self.given: list[str | None] = []
        self.sources: list[str | None] = []
        self.documents: list[str | None] = []
        self.model_labelled: set[str] = set()

    def add(self, dialogue: CleanDialogue) -> None:
        for turn in dialogue.turns:
            for key, value in turn.labels.items():
                self.labelled[key].extend((len(self.speaker_ids), self.label_values[key][value]))
            self.tokens.extend(map(self.words.__getitem__, turn.tokens))
            self.turn_offsets.append(len(self.tokens))
            self.text += turn.text.encode()
            self.text_offsets.append(len(self.text))
            self.speaker_ids.append(self.speakers[turn.speaker])
        self.dialogue_offsets.append(len(self.speaker_ids))
        self.ids.append(dialogue.id)
        self.given.append(dialogue.origin.split)
        self.sources.append(dialogue.source)
        self.documents.append(dialogue.origin.document)
        self.model_labelled.update(dialogue.origin.model_labelled)

    def label_column(self, key: str) -> tuple[tuple[str, ...], np.ndarray]:
        """The names in an order that does not depend on the order of the dialogues, and each turn's index."""
        values = self.label_values[key]
        names = tuple(sorted(values, key=lambda name: (_USUAL_ORDER.get(name, len(_USUAL_ORDER)), name)))
        rank = np.argsort([values[name] for name in names])
        turns, numbers = np.frombuffer(self.labelled[key], np.int32).reshape(-1, 2).T
        column = np.full(len(self.speaker_ids), -1, np.int32)
        column[turns] = rank[numbers]
        return names, column


def _label_sets(name: str, packer: _Packer, settings: CorpusSettings) -> dict[str, str]:
    """The label sets to keep: each one's name in the corpus, and in the files."""
    found = sorted(packer.label_values)
    if settings.label is None:
        return {key: key for key in found}
    for key in [settings.label, *found]:
        if key in found and key.lower() == settings.label.lower():
            return {settings.label: key}
    raise RejoinderError(f"{name}: {unknown('label set', settings.label, found)}")


def _gather(packer: _Packer, parts: Sequence[Part], labels: Mapping[str, np.ndarray]) -> Split:
    """Takes the parts, and the gaps between them, as the dialogues of one split, and selects the parts."""
    speakers = np.frombuffer(packer.speaker_ids, np.int32)
    bounds = [0, *(turn for part in parts for turn in (part.start, part.end)), len(speakers)]
    split = Split(
        tokens=np.frombuffer(packer.tokens, np.int32),
        turn_offsets=np.frombuffer(packer.turn_offsets, np.int64),
        dialogue_offsets=np.array(bounds, np.int64),
        speakers=speakers,
        labels=labels,
        text=np.frombuffer(packer.text, np.uint8),
        text_offsets=np.frombuffer(packer.text_offsets, np.int64),
    ).select(np.arange(1, 2 * len(parts), 2))
    local = array("i")
    for part in parts:
        seen: dict[int, int] = {}
        local.extend([seen.setdefault(who, len(seen)) for who in packer.speaker_ids[part.start : part.end]])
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
    return digest.hexdigest()[:32]
