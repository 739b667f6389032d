"""The `generate` and `score` jobs: a reply to each line of a file, or the rewards of each line's reply."""

from collections.abc import Iterator
from math import isnan
from typing import Any

import torch

from rejoinder.errors import RejoinderError
from rejoinder.jobs.requests import Lines, read_requests
from rejoinder.rewards.catalogue import Rewards, parse_terms
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.storage.helpers import backward_model
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.model import ModelSource, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus, Reading


def answer(
    source: ModelCorpus, lines: Lines, decoding: Decoding = SAMPLE, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """Each record, in order, with a "reply", and with the label that the model chose if it asked for none."""
    model, random = source.model, random_for(seed, "answers")
    backward = backward_model(source) if decoding.rerank else None
    for batch in read_requests(lines, model):
        histories, acts = [request.history for request in batch], [request.act for request in batch]
        for request, (reply, label) in zip(
            batch, model.replies(histories, acts, decoding, random, backward), strict=True
        ):
            chosen = {model.card.label_set or "act": label} if label and request.act is None else {}
            yield request.record | chosen | {"reply": reply}


@checks_arguments
def score(
    model: ModelSource,
    lines: Lines,
    rewards: Rewards,
    *,
    standardise: bool = False,
    corpus: CorpusSource | None = None,
    reading: Reading = None,
    device: str | torch.device = "auto",
) -> Iterator[dict[str, Any]]:
    """Each record, in order, with its total "reward" and raw "terms"; a term that does not apply is None."""
    if not rewards:
        raise RejoinderError("Give at least one --reward; `rejoinder rewards` lists them.")
    model = open_model(model, device)
    mixture = None
    for batch in read_requests(lines, model, with_reply=True):
        # After the first lines have been read, so that a wrong file costs no helper's training.
        mixture = mixture or build_mixture(
            parse_terms(rewards, standardise), ModelCorpus(model, corpus, reading)
        )
        context = model.context([request.history for request in batch], [request.act for request in batch])
        scored = mixture(
            context, model.vocabulary.encode((request.record["reply"] for request in batch), context.device)
        )
        terms = {
            name: [None if isnan(value) else value for value in term.tolist()]
            for name, term in scored.terms.items()
        }
        for row, (request, total) in enumerate(zip(batch, scored.total.tolist(), strict=True)):
            yield request.record | {
                "reward": total,
                "terms": {name: values[row] for name, values in terms.items()},
            }
