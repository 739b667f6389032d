"""The models that evaluation trusts. They are trained on real dialogue alone, have their own vocabulary,
depend on no model under test, and are never offered to a reward."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.recurrent.classifiers import Classifier, Ranker
from rejoinder.corpora.context import Context
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.encoded import EncodedCorpus, natural_size, training_labels
from rejoinder.corpora.examples import Batch
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary, WordVocabulary
from rejoinder.metrics.match import context_match
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.helper_models import helper_plan
from rejoinder.storage.helper_cache import HelperCache, TrainingSet
from rejoinder.trainers.objectives import classification, ranking

WORDS = 25_000
ROWS = 512
READ_TURNS = 4
"""No judge reads further back than this."""


class Judges:
    def __init__(
        self, corpus: Corpus, label_set: str | None, models: Sequence[Path], device: torch.device
    ) -> None:
        self.vocabulary, self.cache, self.size = (
            WordVocabulary.fit(corpus, WORDS),
            HelperCache(models),
            natural_size(corpus),
        )
        label_set, self.labels = training_labels(corpus, label_set)
        self.data = EncodedCorpus(corpus, self.vocabulary, label_set, self.labels, device)

    @cached_property
    def judge(self) -> Classifier:
        plan, data = helper_plan("judge", self.size), self.data
        return self.cache.get(
            "judge",
            {"corpus": data.corpus.fingerprint, "label_set": data.label_set},
            plan,
            lambda: Classifier(plan[0], len(self.vocabulary), len(self.labels)).to(data.device),
            lambda _: TrainingSet(
                data.split("train"), data.split("train").turns, data.held_out, classification
            ),
        )

    @cached_property
    def ranker(self) -> Ranker:
        plan, data = helper_plan("ranker", self.size), self.data
        return self.cache.get(
            "ranker",
            {"corpus": data.corpus.fingerprint},
            plan,
            lambda: Ranker(plan[0], len(self.vocabulary)).to(data.device),
            lambda _: TrainingSet(data.split("train"), data.split("train").replies, data.held_out, ranking),
        )

    def _parts(self, context: Context, replies: Utterances, vocabulary: Vocabulary) -> list[Batch]:
        parts = (
            Batch(context[rows].recent(READ_TURNS), replies[rows]) for rows in context.parts(ROWS, replies)
        )
        return [
            Batch(
                context.converted(vocabulary, self.vocabulary), self.vocabulary.convert(replies, vocabulary)
            )
            for context, replies in parts
        ]

    def label(self, context: Context, replies: Utterances, vocabulary: Vocabulary) -> np.ndarray:
        """[rows] indices into `labels`. The judge is not told which label was asked for."""
        judge = self.judge
        with torch.no_grad(), mixed_precision(self.data.device):
            return (
                torch.cat([judge(*part).argmax(1) for part in self._parts(context, replies, vocabulary)])
                .cpu()
                .numpy()
            )

    def match(
        self, context: Context, replies: Utterances, vocabulary: Vocabulary, sources: np.ndarray
    ) -> np.ndarray:
        """[rows]: whether each reply picks its own context out of ten, nine being from other `sources`."""
        ranker = self.ranker
        with torch.no_grad(), mixed_precision(self.data.device):
            pairs: list[tuple[Tensor, Tensor]] = [
                ranker(*part) for part in self._parts(context, replies, vocabulary)
            ]
        contexts, answers = (torch.cat(side).cpu().numpy() for side in zip(*pairs, strict=True))
        return context_match(contexts, answers, sources)
