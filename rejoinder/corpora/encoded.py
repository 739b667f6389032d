"""A corpus in one model's ids and labels, with its splits put to their uses."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from rejoinder.corpora.cleaning import label_key
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.loading import CorpusSource, load_corpus
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError, unknown
from rejoinder.runtime import ranks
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
        trained: Iterable[np.ndarray] = (),
        role: str | None = None,
    ) -> None:
        """`trained` holds the `Examples.pairs` of other corpora that the models in use were trained on."""
        self.corpus, self.vocabulary, self.device = corpus, vocabulary, device
        self.label_set, self.labels = label_set, tuple(labels)
        self.trained = np.concatenate([np.zeros(0, np.int64), *trained])
        self.role = role and speaker_named(role, corpus)
        self._splits: dict[str, Examples] = {}

    def split(self, name: str) -> Examples:
        if name not in self._splits:
            check_split(self.corpus, name)
            self._splits[name] = Examples(
                self.corpus, name, self.vocabulary, self.label_set, self.labels, self.device, self.role
            )
            if not len(self._splits[name].replies):
                raise RejoinderError(
                    f"{self.role} replies to nobody in the {name} split of {self.corpus.name}."
                )
        return self._splits[name]

    def untrained(self, name: str) -> np.ndarray:
        """[turns of that split], false throughout any dialogue of which half the replies or more were trained
        on by way of another corpus. The training split is asked for on purpose, so all of it counts."""
        examples = self.split(name)
        if name == "train" or not len(self.trained):
            return np.ones(len(examples.sizes), bool)
        dialogue, seen = (
            examples.dialogue[examples.replies],
            np.isin(examples.pairs[examples.replies], self.trained),
        )
        count = len(examples.openers)
        kept = np.bincount(dialogue, seen, count) < np.bincount(dialogue, minlength=count).clip(min=1) / 2
        if not kept[dialogue].any():
            raise RejoinderError(
                f"Every {name} dialogue of {self.corpus.name} is one that a model was trained on. Give a "
                "corpus with dialogues that it has not seen."
            )
        return kept[examples.dialogue]

    def unseen(self, name: str) -> np.ndarray:
        """[turns of that split], true for a reply that follows the same turn in no training data."""
        examples, train = self.split(name), self.split("train")
        seen = np.concatenate([train.pairs[train.replies], self.trained])
        return np.isin(np.arange(len(examples.sizes)), examples.replies) & ~np.isin(examples.pairs, seen)

    @cached_property
    def held_out(self) -> tuple[Examples, np.ndarray]:
        """What checkpoints are chosen on: validation replies that, where there are any, are not in train."""
        validation, unseen = self.split("validation"), np.flatnonzero(self.unseen("validation"))
        return validation, validation.at_most(unseen if len(unseen) else validation.replies, HELD_OUT)

    @property
    def median_words(self) -> int:
        train = self.split("train")
        return max(1, round(float(np.median(train.word_counts[train.replies]))))


def speaker_named(role: str, corpus: Corpus) -> str:
    """As the corpus spells it."""
    names = [name for name in corpus.speaker_names if label_key(name) == label_key(role)]
    if not names:
        raise unknown(f"role in {corpus.name}:", role, corpus.speaker_names[:20])
    return role if role in names else names[0]


def check_split(corpus: Corpus, name: str) -> None:
    if not len(corpus.splits[name].replies()):
        counts = ", ".join(f"{len(split.dialogue_offsets) - 1} {key}" for key, split in corpus.splits.items())
        advice = "It is too small to split, or its splits are incomplete."
        if name == "test" and len(corpus.splits["validation"].speakers):
            advice = "Use --split validation, or with `run`, --set evaluate.split=validation."
        raise RejoinderError(f"{corpus.name} has no {name} dialogues ({counts}). {advice}")


def open_corpus(corpus: Corpus | CorpusSource, reading: CorpusSettings) -> Corpus:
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
