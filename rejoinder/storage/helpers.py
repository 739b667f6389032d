"""The helper models that rewards and reranking use. Each is trained on the model's corpus at first need."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
import torch

from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.classifiers import Classifier
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.examples import Examples
from rejoinder.rewards.discriminators import ExplicitDiscriminator, ImplicitDiscriminator
from rejoinder.runtime.files import json_bytes
from rejoinder.settings.helper_models import helper_plan
from rejoinder.storage.helper_cache import HelperCache, TrainingSet
from rejoinder.storage.model import SUPERVISED
from rejoinder.storage.provenance import ModelCorpus
from rejoinder.trainers.fakes import RealAndFake, discrimination
from rejoinder.trainers.objectives import backward_likelihood, classification

CLASSIFIERS = ("discriminator", "implicit-discriminator", "classifier")
FAKES = 80_000
"""A discriminator is pretrained on at most this many contexts."""


def _made_from(source: ModelCorpus) -> dict[str, Any]:
    words = hashlib.sha256(json_bytes(source.model.words.words)).hexdigest()
    return {"corpus": source.origin.fingerprint, "vocabulary": words}


def _in_words(source: ModelCorpus) -> tuple[Examples, tuple[Examples, np.ndarray]]:
    (validation, turns), words = source.data.held_out, source.model.words
    return source.data.split("train").in_ids_of(words), (validation.in_ids_of(words), turns)


def backward_model(source: ModelCorpus, cache: HelperCache | None = None) -> RecurrentPolicy:
    """It gives p(last turn | reply)."""
    model = source.model
    plan = helper_plan("backward", model.card.size)

    def training_set(network: RecurrentPolicy) -> TrainingSet:
        train, held_out = _in_words(source)
        network.initialise(train.counts())
        return TrainingSet(train, train.replies, held_out, backward_likelihood)

    def build() -> RecurrentPolicy:
        return RecurrentPolicy(plan[0], model.words).to(model.policy.device)

    return (cache or HelperCache([model.directory])).get(
        "backward", _made_from(source), plan, build, training_set
    )


def classifier(name: str, source: ModelCorpus, cache: HelperCache) -> Classifier:
    """One of CLASSIFIERS."""
    model, labels, device = source.model, len(source.model.labels), source.model.policy.device
    plan = helper_plan(name, model.card.size)
    made_from = _made_from(source) | {"label_set": source.label_set, "labels": list(model.labels)}
    if name != "classifier":
        made_from["generator"] = model.card.files.get(SUPERVISED) or model.fingerprint()

    def build() -> Classifier:
        classes = {"classifier": labels, "discriminator": labels + 1}.get(name, 2)
        read = labels if name == "implicit-discriminator" else 0
        return Classifier(plan[0], len(model.words), classes, read, name == "classifier").to(device)

    def training_set(network: Classifier) -> TrainingSet:
        train, (validation, held_out) = _in_words(source)
        if name == "classifier":
            log_prior = torch.from_numpy(np.bincount(train.labels + 1, minlength=labels + 1)[1:] + 1).log()
            objective = partial(classification, log_prior=log_prior.to(device))
            return TrainingSet(train, train.turns, (validation, held_out), objective)
        adversary = ExplicitDiscriminator() if name == "discriminator" else ImplicitDiscriminator()
        adversary.learned, generator = network, model.supervised()
        turns = train.at_most(train.replies, min(FAKES, (plan[1].steps or plan[1].max_steps) * 100))
        # A costly policy would take longer over these than over all its tuning.
        count = len(turns) if generator.batch_rows >= Policy.batch_rows else 8 * generator.batch_rows
        train, validation = (
            RealAndFake(train, turns, generator, count),
            RealAndFake(validation, held_out, generator, min(count, 2 * generator.batch_rows)),
        )
        return TrainingSet(
            train, turns, (validation, held_out), lambda _, batch: discrimination(adversary, batch)
        )

    return cache.get(name, made_from, plan, build, training_set)
