"""Choosing the replies that people will rate (Kawano et al. 2019, section 5.4)."""

from collections.abc import Sequence

import numpy as np

from rejoinder.corpora.encoded import EncodedCorpus
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.sheets import Item
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding
from rejoinder.storage.model import Model
from rejoinder.storage.provenance import ModelCorpus, trained_elsewhere

SHOWN_TURNS = 3


def rating_items(
    models: Sequence[Model], source: ModelCorpus, split: str, per_label: int, decoding: Decoding, seed: int
) -> list[Item]:
    """Every model's reply to the same contexts: `per_label` whose real reply had each label."""
    for model in models:
        if not model.labels or set(model.labels) != set(models[0].labels):
            raise RejoinderError(
                f"Ratings need models that take the same labels, and {model.directory} does not."
            )
    random, first, labels = random_for(seed, "ratings"), models[0], models[0].labels
    trained = [pairs for model in models for pairs in trained_elsewhere(model, source.corpus)]
    data = EncodedCorpus(source.corpus, first.words, source.label_set, labels, first.policy.device, trained)
    examples = data.split(split)
    replies = examples.replies[data.untrained(split)[examples.replies]]
    turns = []
    for index, label in enumerate(labels):
        having = replies[examples.labels[replies] == index]
        if len(having) < per_label:
            raise RejoinderError(
                f"The {split} split has only {len(having)} replies labelled {label!r}; lower --per-act."
            )
        turns.append(random.choice(having, per_label, replace=False))
    histories = examples.context(np.concatenate(turns)).texts(first.words)
    acts = [label for label in labels for _ in range(per_label)]
    return [
        Item(str(model.directory), tuple(history[-SHOWN_TURNS:]), act, reply)
        for model in models
        for history, act, (reply, _) in zip(
            histories, acts, model.replies(histories, acts, decoding, seed), strict=True
        )
    ]
