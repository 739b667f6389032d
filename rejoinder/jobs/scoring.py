"""The `generate` and `score` jobs: a reply to each line of a file, or the rewards of each line's reply."""

from collections.abc import Iterator, Sequence
from math import isnan
from pathlib import Path
from typing import Any

from rejoinder.corpora.corpus import Corpus
from rejoinder.errors import RejoinderError
from rejoinder.jobs.requests import Lines, read_requests
from rejoinder.rewards.mixture import Term
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.storage.model import Model, load_model
from rejoinder.storage.workshop import Workshop


def answer(
    model: Model, lines: Lines, decoding: Decoding = SAMPLE, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """Each record, in order, with a "reply", and with the label that the model chose if it asked for none."""
    random = random_for(seed, "answers")
    backward = Workshop(model).frozen("backward").policy if decoding.rerank else None
    for batch in read_requests(lines, model):
        histories, acts = [request.history for request in batch], [request.act for request in batch]
        for request, (reply, label) in zip(
            batch, model.replies(histories, acts, decoding, random, backward), strict=True
        ):
            chosen = {model.card.label_set or "act": label} if label and request.act is None else {}
            yield request.record | chosen | {"reply": reply}


def score(
    model: Model | str | Path,
    lines: Lines,
    rewards: Sequence[str | Term],
    *,
    standardise: bool = False,
    corpus: Corpus | str | None = None,
    reading: CorpusSettings | None = None,
    device: str = "auto",
) -> Iterator[dict[str, Any]]:
    """Each record, in order, with its total "reward" and raw "terms"; a term that does not apply is None."""
    if not rewards:
        raise RejoinderError("Give at least one --reward; `rejoinder rewards` lists them.")
    model = model if isinstance(model, Model) else load_model(model, device)
    mixture = None
    for batch in read_requests(lines, model, with_reply=True):
        # After the first lines have been read, so that a wrong file costs no helper's training.
        mixture = mixture or Workshop(model, corpus, reading).mixture(rewards, standardise)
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
