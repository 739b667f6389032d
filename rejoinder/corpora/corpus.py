"""A tokenised corpus, held as flat arrays so that it can be memory-mapped and batched by indexing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rejoinder.corpora.report import Report


@dataclass(frozen=True)
class Split:
    """Dialogues laid end to end. No turn is empty, and every dialogue has at least two turns."""

    tokens: np.ndarray
    """[tokens] int32 indices into `Corpus.words`."""
    turn_offsets: np.ndarray
    """[turns + 1] int64: turn i is tokens[turn_offsets[i]:turn_offsets[i + 1]]."""
    dialogue_offsets: np.ndarray
    """[dialogues + 1] int64: dialogue d is turns dialogue_offsets[d] to dialogue_offsets[d + 1]."""
    speakers: np.ndarray
    """[turns] integers, numbered within each dialogue in order of first appearance."""
    labels: Mapping[str, np.ndarray]
    """By label set, [turns] indices into `Corpus.label_names`; -1 for a turn without one."""
    ids: Sequence[str] = ()
    """[dialogues] the names that the source gave them."""
    speaker_ids: np.ndarray | None = None
    """[turns] indices into `Corpus.speaker_names`."""

    def part(self, start: int, end: int) -> "Split":
        """Dialogues `start` to `end`."""
        first, last = self.dialogue_offsets[[start, end]]
        return Split(
            self.tokens[self.turn_offsets[first] : self.turn_offsets[last]],
            self.turn_offsets[first : last + 1] - self.turn_offsets[first],
            self.dialogue_offsets[start : end + 1] - first,
            self.speakers[first:last],
            {name: column[first:last] for name, column in self.labels.items()},
            self.ids[start:end],
            None if self.speaker_ids is None else self.speaker_ids[first:last],
        )


@dataclass(frozen=True)
class Corpus:
    name: str
    """What loads it again: "starter", "dailydialog" or an absolute path."""
    fingerprint: str
    """Changes whenever the tokens, labels or splits do, and not when the files only move."""
    words: Sequence[str]
    """Every distinct token of every split."""
    label_names: Mapping[str, tuple[str, ...]]
    splits: Mapping[str, Split]
    """Always "train", "validation" and "test"; a tiny corpus may leave some empty."""
    speaker_names: Sequence[str] = ()
    model_labelled: tuple[str, ...] = ()
    """The label sets that a model assigned, in some dialogues or all."""
    report: Report = field(default_factory=Report)
    """What was read, and what was left out or changed."""
