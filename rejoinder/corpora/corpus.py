"""A tokenised corpus, held as flat arrays so that it can be memory-mapped and batched by indexing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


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
