"""A corpus's text and word tokens, in flat arrays that can be memory-mapped and batched by indexing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from rejoinder.corpora.report import Report
from rejoinder.settings.corpus import CorpusSettings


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
    text: np.ndarray
    """[bytes] uint8: every turn's cleaned text in UTF-8, with its own case and spacing."""
    text_offsets: np.ndarray
    """[turns + 1] int64: turn i is text[text_offsets[i]:text_offsets[i + 1]]."""
    ids: Sequence[str] = ()
    """[dialogues] the names that the source gave them."""
    speaker_ids: np.ndarray | None = None
    """[turns] indices into `speaker_table`."""
    speaker_table: Sequence[str] = ()
    brief_ids: np.ndarray | None = None
    """[turns] indices into `brief_table`."""
    brief_table: Sequence[str] = ()
    trainable: np.ndarray | None = None
    """[turns] bool: false for a turn that is only context. None means that all are true."""
    games: Sequence[Mapping[str, Any]] = ()
    """[dialogues] each one's `Dialogue.game`; empty where the corpus has none."""

    def replies(self) -> np.ndarray:
        """The turns to learn and to score: all but the openers and those that are only context."""
        chosen = np.ones(len(self.speakers), bool) if self.trainable is None else self.trainable.copy()
        chosen[self.dialogue_offsets[:-1]] = False
        return np.flatnonzero(chosen)

    def speaker_names(self, turns: np.ndarray) -> list[str]:
        """Who said these turns."""
        if self.speaker_ids is None:
            return [str(number) for number in self.speakers[turns].tolist()]
        return [self.speaker_table[index] for index in self.speaker_ids[turns].tolist()]

    def briefs(self, turns: np.ndarray) -> list[str]:
        """The brief of each turn's speaker, or "" for a speaker without one."""
        if self.brief_ids is None:
            return [""] * len(turns)
        return [self.brief_table[index] for index in self.brief_ids[turns].tolist()]

    def texts(self, turns: np.ndarray) -> list[str]:
        """What was said in these turns. Tokenising a text gives the turn's tokens."""
        text = self.text.data
        bounds = zip(
            self.text_offsets[:-1][turns].tolist(), self.text_offsets[1:][turns].tolist(), strict=True
        )
        return [str(text[start:end], "utf-8") for start, end in bounds]

    def select(self, dialogues: np.ndarray) -> "Split":
        """A copy that holds only these dialogues, whose indices must ascend."""
        if (np.diff(dialogues) <= 0).any():
            raise ValueError("The dialogues to select must be in ascending order.")
        chosen = np.zeros(len(self.dialogue_offsets) - 1, bool)
        chosen[np.asarray(dialogues, np.int64)] = True
        turns, dialogue_offsets = _members(self.dialogue_offsets, chosen)
        tokens, turn_offsets = _members(self.turn_offsets, turns)
        text, text_offsets = _members(self.text_offsets, turns)
        return replace(
            self,
            tokens=self.tokens[tokens],
            turn_offsets=turn_offsets,
            dialogue_offsets=dialogue_offsets,
            speakers=self.speakers[turns],
            labels={name: column[turns] for name, column in self.labels.items()},
            text=self.text[text],
            text_offsets=text_offsets,
            ids=list(compress(self.ids, chosen)),
            games=list(compress(self.games, chosen)),
            speaker_ids=None if self.speaker_ids is None else self.speaker_ids[turns],
            brief_ids=None if self.brief_ids is None else self.brief_ids[turns],
            trainable=None if self.trainable is None else self.trainable[turns],
        )


def _members(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the members of the chosen ranges, and those ranges' offsets once the rest are gone."""
    lengths = np.diff(offsets)
    return np.repeat(chosen, lengths), np.concatenate([[0], np.cumsum(lengths[chosen])]).astype(np.int64)


@dataclass(frozen=True)
class Corpus:
    name: str
    """What loads it again: a built-in name, "hf:NAME" or an absolute path. Data that was passed
    from Python has a description in angle brackets."""
    fingerprint: str
    """Changes with the tokens, labels, briefs, choices, replies and splits, but not when the files move."""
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
    reading: CorpusSettings = field(default_factory=CorpusSettings)
    """The settings that it was loaded with."""
    files: tuple[Path, ...] = ()
    """The files on disk that it was read from."""
