"""Choosing the replies that people will rate (Kawano et al. 2019, section 5.4)."""

from collections.abc import Sequence

import numpy as np

from rejoinder.errors import RejoinderError
from rejoinder.evaluation.sheets import Item
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding
from rejoinder.storage.model import Model
from rejoinder.storage.workshop import Workshop

SHOWN_TURNS = 3


def rating_items(
    models: Sequence[Model], workshop: Workshop, split: str, per_label: int, decoding: Decoding, seed: int
) -> list[Item]:
    """Every model's reply to the same contexts: `per_label` whose real reply had each label."""
    for model in models:
        if not model.labels or set(model.labels) != set(models[0].labels):
            raise RejoinderError(
                f"Ratings need models that take the same labels, and {model.directory} does not."
            )
    examples, random, labels = workshop.data.split(split), random_for(seed, "ratings"), workshop.model.labels
    turns = []
    for index, label in enumerate(labels):
        having = examples.replies[examples.labels[examples.replies] == index]
        if len(having) < per_label:
            raise RejoinderError(
                f"The {split} split has only {len(having)} replies labelled {label!r}; lower --per-act."
            )
        turns.append(random.choice(having, per_label, replace=False))
    histories = examples.context(np.concatenate(turns)).texts(workshop.vocabulary)
    acts = [label for label in labels for _ in range(per_label)]
    return [
        Item(str(model.directory), tuple(history[-SHOWN_TURNS:]), act, reply)
        for model in models
        for history, act, (reply, _) in zip(
            histories, acts, model.replies(histories, acts, decoding, seed), strict=True
        )
    ]
