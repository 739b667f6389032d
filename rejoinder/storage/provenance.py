"""What a model was trained on, and the corpus to use with it now."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rejoinder.corpora import loading
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.download import DOWNLOADS, is_fetched
from rejoinder.corpora.encoded import EncodedCorpus, open_corpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.loading import CorpusNotFound
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.errors import RejoinderError
from rejoinder.runtime.tensors import load_tensors
from rejoinder.runtime.terminal import log
from rejoinder.settings.base import checked, non_defaults
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.storage.model import TRAINED, Model, Origin, verified

CorpusSource = Corpus | loading.CorpusSource
Reading = CorpusSettings | Mapping[str, Any] | None
"""Options in place of the recorded ones: all of a mapping, or those that differ from the defaults."""

HELPERS_WORDS = 25_000
_OF_THE_FILE = {"format": None, "encoding": None}
_OF_THE_TABLE: dict[str, Any] = {
    field.name: None for field in fields(CorpusSettings) if field.name.endswith("_column")
}


class ModelCorpus:
    """The corpus given or else the recorded one, under the recorded options. It is read on first use."""

    def __init__(
        self,
        model: Model,
        corpus: CorpusSource | None = None,
        reading: Reading = None,
        role: str | None = None,
    ) -> None:
        """`role` is the speaker whose turns are the examples, if not the model's own."""
        self.model, self.given, self.recorded = model, corpus, model.card.corpus
        self.role = role or model.card.role
        self.overrides = non_defaults(reading) if isinstance(reading, CorpusSettings) else dict(reading or {})
        checked(CorpusSettings, self.overrides)
        if corpus is not None and not model.words.words and model.card.base:
            # Its helper models read words, and it has brought none of its own.
            self.model = replace(model, words=WordVocabulary.fit(self.corpus, HELPERS_WORDS))

    @cached_property
    def corpus(self) -> Corpus:
        if self.given is not None:
            return self._other(self.given)
        if not self.recorded.name:
            raise CorpusNotFound(
                f"This needs a corpus, and {self.model.directory} has none. Give one with --corpus."
            )
        try:
            corpus = open_corpus(self.recorded.name, replace(self.recorded.reading, **self.overrides))
        except CorpusNotFound:
            raise CorpusNotFound(
                f"This needs the corpus that the model was trained on, {self.recorded.name}, which is no "
                "longer there. Say where it is with --corpus."
            ) from None
        if corpus.fingerprint != self.recorded.fingerprint and not self.overrides:
            log.warning(
                "%s has changed since this model was trained on it: %s. %s",
                corpus.name,
                self._change(corpus),
                corpus.report.summary(),
            )
        return corpus

    def _other(self, given: CorpusSource) -> Corpus:
        """The options that only suit one file give way, if this is not that file and they do not fit it."""
        source, recorded, overrides, loaded = given, self.recorded.reading, self.overrides, False
        if isinstance(given, Corpus):
            if given.fingerprint == self.recorded.fingerprint or not _is_here(given.name):
                return open_corpus(given, recorded)
            # It may be the recorded corpus, loaded without the recorded options.
            source, overrides, loaded = given.name, non_defaults(given.reading) | overrides, True
        with suppress(RejoinderError):
            corpus = open_corpus(source, replace(recorded, **overrides))
            namesake = not loaded and Path(corpus.name).name == Path(self.recorded.name).name
            if corpus.fingerprint == self.recorded.fingerprint or namesake:
                return corpus
        # The model's label column is sought in another corpus only if the model has a use for it.
        general: dict[str, Any] = _OF_THE_FILE | ({} if self.model.labels else {"label": None})
        with suppress(RejoinderError):
            return open_corpus(given, replace(recorded, **general | overrides))
        return open_corpus(given, replace(recorded, **general | _OF_THE_TABLE | overrides))

    def _change(self, corpus: Corpus) -> str:
        known, now = self.model.words.words, set(corpus.words)
        if gone := [word for word in known if word not in now]:
            return f"{len(gone):,} of the model's words no longer occur in it, such as {' '.join(gone[:5])}"
        sizes = (f"{len(split.dialogue_offsets) - 1:,} {name}" for name, split in corpus.splits.items())
        return f"its dialogues, labels or splits differ, and it now has {', '.join(sizes)}"

    @property
    def is_named(self) -> bool:
        """False for a pretrained model that has met no corpus, and was given none."""
        return self.given is not None or bool(self.recorded.name)

    @cached_property
    def is_here(self) -> bool:
        return self.given is not None or _is_here(self.recorded.name)

    @property
    def label_set(self) -> str | None:
        return self.overrides.get("label") or self.model.card.label_set

    @cached_property
    def data(self) -> EncodedCorpus:
        """In the policy's ids."""
        model, others = self.model, trained_elsewhere(self.model, self.corpus)
        return EncodedCorpus(
            self.corpus,
            model.vocabulary,
            self.label_set,
            model.labels,
            model.policy.device,
            others,
            self.role,
        )

    @cached_property
    def origin(self) -> Origin:
        """Of the corpus in use; as recorded, if that is gone, so that cached helpers still serve."""
        return origin_of(self.data) if self.is_here or "corpus" in vars(self) else self.recorded

    @property
    def path(self) -> str | Path | None:
        """Where its files are, without reading them."""
        name = self.recorded.name if self.given is None else getattr(self.given, "name", self.given)
        return self.given if isinstance(self.given, Path) else corpus_path(name)


def corpus_path(name: object) -> str | None:
    return name if isinstance(name, str) and name and loading.is_local(name) else None


def _is_here(name: str) -> bool:
    """False if the corpus is gone, or would first have to be downloaded."""
    return name in loading.SYNTHETIC or (
        is_fetched(name) if name in DOWNLOADS else bool(name) and Path(name).exists()
    )


def origin_of(data: EncodedCorpus) -> Origin:
    return Origin(data.corpus.name, data.corpus.fingerprint, data.corpus.reading, data.median_words)


def corpora_of(model: Model) -> set[str]:
    """The fingerprints of all that any stage of its training read."""
    return {job["corpus"] for job in (*model.card.earlier_jobs, model.card.job) if job.get("corpus")}


def trained_on(model: Model | None, train: Examples | None = None) -> dict[str, np.ndarray]:
    """By corpus, the pairs of turns that `model` was trained on, and those of `train`. Formats 1 and 2 did
    not store them, so there only the last corpus is known, and only while it is unchanged."""
    found = {} if train is None else {train.corpus.fingerprint: np.unique(train.pairs[train.replies])}
    if model is None:
        return found
    if TRAINED in model.card.files:
        stored = load_tensors(verified(model.directory, model.card, TRAINED))[0]
        return {corpus: pairs.numpy() for corpus, pairs in stored.items()} | found
    origin = model.card.corpus
    if origin.fingerprint not in found and _is_here(origin.name):
        with suppress(RejoinderError):
            if (corpus := open_corpus(origin.name, origin.reading)).fingerprint == origin.fingerprint:
                return trained_on(None, Examples(corpus, "train", model.words)) | found
    return found


def trained_elsewhere(model: Model, corpus: Corpus) -> list[np.ndarray]:
    """The pairs that it learnt from anything but the training split of this very corpus."""
    if corpora_of(model) <= {corpus.fingerprint}:
        return []
    return [pairs for name, pairs in trained_on(model).items() if name != corpus.fingerprint]


def check_traceable(model: Model, corpus: Corpus, assume_held_out: bool) -> None:
    """Refuses to score a model on dialogues that it may, for all that is known, have been trained on."""
    others = corpora_of(model) - {corpus.fingerprint}
    if not others or not (unknown := others - trained_on(model).keys()):
        return
    why = f"{model.directory} does not record its training dialogues, and their corpus has changed or gone"
    if model.card.corpus.fingerprint in unknown and not assume_held_out:
        raise RejoinderError(
            f"{why}, so these may be among them. Give the corpus as it was with --corpus, or, if they are "
            "certainly new to it, pass --assume-held-out."
        )
    log.warning("%s. These figures hold only if the dialogues are new to it.", why)
