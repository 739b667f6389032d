"""The `generate` and `score` jobs: a reply to each line of a file, or the rewards of each line's reply."""

from collections.abc import Iterator
from itertools import chain, islice
from math import isnan
from typing import Any

import torch

from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogues import chat_messages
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
    source: ModelCorpus,
    lines: Lines,
    decoding: Decoding = SAMPLE,
    seed: int = 0,
    samples: int = 1,
    rewards: Rewards = (),
) -> Iterator[dict[str, Any]]:
    """Each record, in order, with a "reply", and with the label that the model chose if it asked for none.

    Several `samples` are all under "replies". With `rewards`, a record is instead a preference pair of its
    best and worst sample, and is left out if they tie.
    """
    model, random, mixture = source.model, random_for(seed, "answers"), None
    backward = backward_model(source) if decoding.rerank else None
    for batch in read_requests(lines, model, copies=samples):
        histories = [request.history for request in batch]
        firsts, acts = zip(
            *model.replies(histories, [request.act for request in batch], decoding, random, backward),
            strict=True,
        )
        # The other samples take the first one's label, so that they can be compared.
        again = (
            [history for history in histories for _ in range(samples - 1)],
            [act for act in acts for _ in range(samples - 1)],
        )
        rest = iter(model.replies(*again, decoding, random))
        replies = [[first, *(text for text, _ in islice(rest, samples - 1))] for first in firsts]
        labels = [{model.card.label_set or "act": act} if act else {} for act in acts]
        if not rewards:
            for request, label, texts in zip(batch, labels, replies, strict=True):
                several = {"replies": texts} if samples > 1 else {}
                yield request.record | (label if request.act is None else {}) | {"reply": texts[0]} | several
            continue
        mixture, context = (
            mixture or build_mixture(parse_terms(rewards), source),
            model.context(histories, acts),
        )
        scored = mixture(
            context.repeat(samples), model.vocabulary.encode(chain.from_iterable(replies), context.device)
        )
        for history, label, texts, totals in zip(
            histories, labels, replies, scored.total.view(-1, samples), strict=True
        ):
            if totals.max() > totals.min():
                best, worst = (chat_messages([texts[place]]) for place in (totals.argmax(), totals.argmin()))
                pair = {"prompt": chat_messages([*history, ""])[:-1], "chosen": best, "rejected": worst}
                yield (
                    pair
                    | label
                    | {"score_chosen": totals.max().item(), "score_rejected": totals.min().item()}
                )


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
