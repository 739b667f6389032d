"""A corpus in one model's ids and labels, with its splits put to their uses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.loading import load_corpus
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError
from rejoinder.runtime import ranks
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import log
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.pretrain import Size

HELD_OUT = 3000
LENT_PART = 10
MOST_LABELS = 1000
TINY_TOKENS = 400_000


class EncodedCorpus:
    def __init__(
        self,
        corpus: Corpus,
        vocabulary: Vocabulary,
        label_set: str | None,
        labels: Sequence[str],
        device: torch.device,
    ) -> None:
        self.corpus, self.vocabulary, self.device = corpus, vocabulary, device
        self.label_set, self.labels = label_set, tuple(labels)
        self._splits: dict[str, Examples] = {}

    def split(self, name: str) -> Examples:
        if name not in self._splits:
            examples = Examples(self.corpus, name, self.vocabulary, self.label_set, self.labels, self.device)
            if not len(examples.replies):
                counts = ", ".join(
                    f"{len(s.dialogue_offsets) - 1} {key}" for key, s in self.corpus.splits.items()
                )
                given = name == "test" and len(self.corpus.splits["validation"].speakers)
                advice = "It is too small to split, or its splits are incomplete."
                if given:
                    advice = "Use --split validation, or with `run`, --set evaluate.split=validation."
                raise RejoinderError(f"{self.corpus.name} has no {name} dialogues ({counts}). {advice}")
            self._splits[name] = examples
        return self._splits[name]

    @cached_property
    def held_out(self) -> tuple[Examples, np.ndarray]:
        """What checkpoints are chosen on: validation replies that, where there are any, are not in train."""
        validation = self.split("validation")
        unseen = validation.unseen_replies(self.split("train"))
        return validation, at_most(validation, unseen if len(unseen) else validation.replies, HELD_OUT)

    @property
    def median_words(self) -> int:
        train = self.split("train")
        return max(1, round(float(np.median(train.word_counts[train.replies]))))


def at_most(examples: Examples, turns: np.ndarray, count: int) -> np.ndarray:
    """A fixed sample of `turns`, in order."""
    return np.sort(examples.shuffled(turns, random_for("sample"))[:count])


def open_corpus(corpus: Corpus | str | Path, reading: CorpusSettings) -> Corpus:
    """Under torchrun, rank 0 reads the files and the others find its cache."""
    if isinstance(corpus, Corpus):
        return _with_validation(corpus)
    if ranks.count() > 1:
        ranks.first_only(lambda: load_corpus(corpus, reading).fingerprint)
    return _with_validation(load_corpus(corpus, reading))


def _with_validation(corpus: Corpus) -> Corpus:
    """Checkpoints are never chosen on test, so a corpus with no validation split lends some of train."""
    train = corpus.splits["train"]
    count = len(train.dialogue_offsets) - 1
    if len(corpus.splits["validation"].speakers) or count < LENT_PART:
        return corpus
    kept = count - count // LENT_PART
    log.info(
        "The corpus has no validation split, so its last %d training dialogues serve as one.", count - kept
    )
    parts = {"train": train.select(np.arange(kept)), "validation": train.select(np.arange(kept, count))}
    return replace(corpus, splits={**corpus.splits, **parts})


def natural_size(corpus: Corpus) -> Size:
    return "tiny" if len(corpus.splits["train"].tokens) < TINY_TOKENS else "small"


def training_labels(corpus: Corpus, wanted: str | None) -> tuple[str | None, tuple[str, ...]]:
    """The label set to condition on, and those of its labels that occur in train."""
    name = wanted or "act"
    if name not in corpus.label_names:
        return None, ()
    present = np.unique(corpus.splits["train"].labels[name])
    if len(present) > MOST_LABELS:
        raise RejoinderError(f"{name!r} has {len(present):,} distinct labels; the limit is {MOST_LABELS:,}.")
    labels = tuple(corpus.label_names[name][index] for index in present if index >= 0)
    return (name, labels) if labels else (None, ())


def no_labels(corpus: Corpus, what: str) -> RejoinderError:
    others = (
        f"Choose a label set with --label ({', '.join(corpus.label_names)})" if corpus.label_names else ""
    )
    advice = others or "Name a label column with --label, or add acts with `rejoinder corpus label`"
    return RejoinderError(f"{what} needs labels, and {corpus.name} has no acts. {advice}.")
