"""Supplies rewards with a model's corpus and helper models. Nothing is loaded or trained until asked for."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.agents.decoding import generate
from rejoinder.agents.recurrent.classifiers import Classifier
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.download import is_fetched
from rejoinder.corpora.encoded import EncodedCorpus, at_most, open_corpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.loading import CorpusNotFound
from rejoinder.errors import RejoinderError
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.discriminators import ExplicitDiscriminator, ImplicitDiscriminator
from rejoinder.rewards.frozen import Frozen
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import log
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE
from rejoinder.settings.helper_models import helper_plan
from rejoinder.storage.helper_cache import HelperCache, TrainingSet
from rejoinder.storage.model import VOCABULARY, Model, Origin
from rejoinder.trainers.fakes import RealAndFake, discrimination
from rejoinder.trainers.objectives import backward_likelihood, classification

CALIBRATION = 512
RIVALS = 80_000
"""A discriminator is pretrained on at most this many contexts."""


class Workshop:
    def __init__(
        self, model: Model, corpus: Corpus | str | Path | None = None, reading: CorpusSettings | None = None
    ) -> None:
        """Without a `corpus`, it uses the one recorded in the model, read as it was then."""
        self.model, self.vocabulary, self.device = model, model.vocabulary, model.policy.device
        self.shelf, self._given, recorded = HelperCache([model.directory]), corpus, model.card.corpus.reading
        # The model's label column is sought in another corpus only if the model has a use for it.
        inherited = CorpusSettings(label=recorded.label if model.labels else None)
        self.reading = recorded if corpus is None else inherited
        if reading is not None:
            default = CorpusSettings()
            self.reading = replace(
                self.reading, **{k: v for k, v in vars(reading).items() if v != getattr(default, k)}
            )
        self._frozen: dict[str, Frozen] = {}

    @cached_property
    def data(self) -> EncodedCorpus:
        card = self.model.card
        try:
            corpus = open_corpus(self._given or card.corpus.name, self.reading)
        except CorpusNotFound:
            if self._given:
                raise
            raise CorpusNotFound(
                f"This needs the corpus that the model was trained on, {card.corpus.name}, which is no "
                "longer there. Say where it is with --corpus."
            ) from None
        if self._given is None and corpus.fingerprint != card.corpus.fingerprint:
            log.warning("%s has changed since this model was trained on it.", corpus.name)
        return EncodedCorpus(
            corpus, self.vocabulary, self.reading.label or card.label_set, self.model.labels, self.device
        )

    @cached_property
    def has_corpus(self) -> bool:
        """False if the recorded corpus is gone, or would first have to be downloaded."""
        name = self.model.card.corpus.name
        return (
            bool(self._given)
            or name == "starter"
            or (is_fetched() if name == "dailydialog" else Path(name).exists())
        )

    @cached_property
    def origin(self) -> Origin:
        """Of the corpus in use; as recorded, if that is gone, so that cached helpers still serve."""
        if not self.has_corpus:
            return self.model.card.corpus
        corpus = self.data.corpus
        return Origin(corpus.name, corpus.fingerprint, self.reading, self.data.median_words)

    @property
    def median_words(self) -> int:
        return (self.origin if self._given else self.model.card.corpus).median_words

    @property
    def train(self) -> Examples:
        return self.data.split("train")

    def _source(self, **more: Any) -> dict[str, Any]:
        return {"corpus": self.origin.fingerprint, "vocabulary": self.model.card.files[VOCABULARY], **more}

    def frozen(self, name: str) -> Frozen:
        if name not in self._frozen:
            self._frozen[name] = Frozen(self.model.supervised() if name == "forward" else self._backward())
        return self._frozen[name]

    def _backward(self) -> RecurrentPolicy:
        plan = helper_plan("backward", self.model.card.size)

        def lesson(network: RecurrentPolicy) -> TrainingSet:
            network.output.set_prior(torch.from_numpy(self.train.counts()) + 0.5)
            return TrainingSet(self.train, self.train.replies, self.data.held_out, backward_likelihood)

        return self.shelf.get(
            "backward",
            self._source(),
            plan,
            lambda: RecurrentPolicy(plan[0], self.vocabulary).to(self.device),
            lesson,
        )

    def classifier(self, name: str) -> Classifier:
        card, labels = self.model.card, len(self.model.labels)
        plan = helper_plan(name, card.size)
        source = self._source(label_set=self.reading.label or card.label_set, labels=list(self.model.labels))
        if name != "classifier":
            source["generator"] = card.files[self.model.supervised_file]
        classes = {"classifier": labels, "discriminator": labels + 1}.get(name, 2)

        def build() -> Classifier:
            read = labels if name == "implicit-discriminator" else 0
            return Classifier(plan[0], len(self.vocabulary), classes, read, name == "classifier").to(
                self.device
            )

        def lesson(network: Classifier) -> TrainingSet:
            train, (validation, held_out) = self.train, self.data.held_out
            if name == "classifier":
                log_prior = torch.from_numpy(
                    np.bincount(train.labels + 1, minlength=labels + 1)[1:] + 1
                ).log()
                objective = partial(classification, log_prior=log_prior.to(self.device))
                return TrainingSet(train, train.turns, (validation, held_out), objective)
            adversary = ExplicitDiscriminator() if name == "discriminator" else ImplicitDiscriminator()
            adversary.learned, generator = network, self.frozen("forward").policy
            turns = at_most(train, train.replies, min(RIVALS, (plan[1].steps or plan[1].max_steps) * 100))
            rivals = RealAndFake(train, turns, generator), RealAndFake(validation, held_out, generator)
            return TrainingSet(
                rivals[0], turns, (rivals[1], held_out), lambda _, batch: discrimination(adversary, batch)
            )

        return self.shelf.get(name, source, plan, build, lesson)

    def check(self, terms: Iterable[Term]) -> None:
        """Refuses a reward that cannot work here, before anything is trained for the others."""
        for term in terms:
            if "labels" not in term.reward.needs:
                continue
            if not self.model.labels:
                raise RejoinderError(
                    f"The reward {term.name} needs a model that takes labels, and {self.model.directory} is "
                    f"{self.model.card.architecture.policy}. Pretrain with --policy ncm on a labelled corpus."
                )
            if self._given and (self.train.labels == ABSENT).all():
                raise RejoinderError(
                    f"The reward {term.name} needs the model's labels, which {self.origin.name} lacks."
                )

    def mixture(
        self, rewards: Iterable[str | Term], standardise: bool = False, floor: bool = False
    ) -> Mixture:
        """With `floor`, unbounded terms are tried out, so that the mixture knows how low it can go."""
        terms = parse_terms(rewards, standardise)
        self.check(terms)
        mixture = Mixture(terms, self)
        if any(term.standardise for term in terms) or (floor and not mixture.bounded):
            random = random_for("calibration")
            context = self.train.context(self.train.draw(self.train.replies, CALIBRATION, random))
            mixture.calibrate(context, generate(self.model.policy, context, SAMPLE, random))
        return mixture
