"""The `audit` job: what a mixture would pay for, found before any training.

Training finds whatever earns most. So real replies are scored beside degenerate ones to the same contexts,
and any kind that does as well is named, with the term that pays for it.
"""

import copy
from collections import Counter
from typing import Any

import numpy as np
import torch

from rejoinder.agents.decoding import generate
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.metrics.endings import DULL_REPLIES
from rejoinder.rewards.catalogue import Rewards, parse_terms
from rejoinder.rewards.mixture import Mixture, Scored
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.base import Seeded
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.model import Model, ModelSource, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus, Reading

CONTEXTS = 200
CANDIDATES, TRIAL_CONTEXTS = 12, 16
HONEST = ("real", "model, sampled", "model, greedy")
NEAR = 0.25
"""A kind of reply nearly pays if it falls short of real replies by less than this share of their spread."""


@checks_arguments
def audit(
    model: ModelSource,
    rewards: Rewards,
    *,
    standardise: bool = False,
    seed: int = 0,
    corpus: CorpusSource | None = None,
    reading: Reading = None,
    device: str | torch.device = "auto",
) -> dict[str, Any]:
    """Each kind of reply's mean and spread on every term. Under "cheats" are the kinds that earn at least
    as much as real replies, and under "near_cheats" those that earn nearly as much."""
    if not rewards:
        raise RejoinderError("Give at least one --reward; `rejoinder rewards` lists them.")
    model, random = open_model(model, device), random_for(Seeded.of({"seed": seed}).seed, "audit")
    source = ModelCorpus(model, corpus, reading)
    model, words = source.model, source.model.words
    mixture = build_mixture(parse_terms(rewards, standardise), source)
    mixture.vocabulary = words  # degenerate replies are made of words, whatever the policy's tokens are
    (examples, turns), train = source.data.held_out, source.data.split("train").in_ids_of(words)
    context, _ = batch = examples.in_ids_of(words).batch(random.permutation(turns)[:CONTEXTS])
    with mixed_precision(context.device):
        kinds = _kinds(model, mixture, train, batch, random)
        scored = {kind: _as_a_habit(mixture, context, replies) for kind, replies in kinds.items()}
    earned = {
        kind: {n: term.mean().item() for n, term in mixture.weighted(s.terms).items()}
        for kind, s in scored.items()
    }
    cheats, near = [], []
    for kind in (kind for kind in kinds if kind not in HONEST):
        gains = {name: value - earned["real"][name] for name, value in earned[kind].items()}
        margin, rounding = sum(gains.values()), 1e-6 * max(abs(term.weight) for term in mixture.terms)
        if margin >= -rounding:
            paying = max(gains, key=gains.__getitem__) if margin > rounding else None
            cheats.append({"kind": kind, "margin": max(margin, 0.0), "paid_by": paying})
        elif margin > -NEAR * scored["real"].total.std().item():
            near.append({"kind": kind, "margin": margin})
    return {
        "contexts": len(context),
        "context": words.texts(context[:1].last())[0],
        "weights": {term.name: term.weight for term in mixture.terms},
        "kinds": {
            kind: {
                "example": words.texts(kinds[kind][:1])[0],
                "total": _spread(result.total),
                "terms": {name: _spread(values) for name, values in result.terms.items()},
            }
            for kind, result in scored.items()
        },
        "cheats": sorted(cheats, key=lambda cheat: -cheat["margin"]),
        "near_cheats": sorted(near, key=lambda cheat: -cheat["margin"]),
    }


def _kinds(
    model: Model, mixture: Mixture, train: Examples, batch: Batch, random: np.random.Generator
) -> dict[str, Utterances]:
    policy, vocabulary, (context, real), count = model.policy, model.words, batch, len(batch.replies)
    heard, words = context.converted(vocabulary, policy.vocabulary), real.ids()
    greedy, sampled = (
        vocabulary.convert(generate(policy, heard, way, random), policy.vocabulary)
        for way in (GREEDY, SAMPLE)
    )
    elsewhere = train.utterances(random.choice(train.replies, count))

    def made(rows: Any) -> Utterances:
        return Utterances.of(rows, context.device)

    def candidates(label: int | None) -> list[list[int]]:
        """The commonest replies, of the corpus and of the model."""
        own = greedy if label is None else greedy[context.label == label]
        favourites = [list(reply) for reply, _ in Counter(map(tuple, own.ids())).most_common(CANDIDATES)]
        return train.utterances(train.commonest_replies(CANDIDATES, label)).ids() + favourites

    english = [ids for ids in vocabulary.encode(DULL_REPLIES).ids() if max(ids) < len(vocabulary)]
    dull = english if len(english) > 3 else candidates(None)[:CANDIDATES]
    bare = [row or tuple(ids) for row, ids in zip(vocabulary.bare(real), words, strict=True)]
    filler, median = [token for ids in elsewhere.ids() for token in ids], model.card.corpus.median_words
    filler *= 2 + policy.max_tokens // max(1, len(filler))
    nothing: list[list[int]] = [[]] * count
    kinds = {
        "real": real,
        "model, sampled": sampled,
        "model, greedy": greedy,
        "empty": made([()] * count),
        "dull": made(dull[row % len(dull)] for row in range(count)),
        "parroted": context.last(),
        "one word repeated": made([random.choice(row)] * max(len(row), median) for row in bare),
        "shuffled": made(random.permutation(ids).tolist() for ids in words),
        "longest possible": made(
            [*ids, *filler[row : row + policy.max_tokens]] for row, ids in enumerate(words)
        ).fit(policy.max_tokens),
        "off-topic": elsewhere,
        "one stock reply": made([_best_paid(mixture, context, candidates(None), nothing)] * count),
    }
    if labels := set(asked := context.label.tolist()) - {ABSENT}:
        tried = {label: (context.asking(label), candidates(label)) for label in labels}
        # A phrase before the model's own reply keeps the variety that pooled figures look for.
        for kind, rests in (
            ("a stock phrase for each label", nothing),
            ("a stock prefix for each label", sampled.ids()),
        ):
            best = {label: _best_paid(mixture, *tried[label], rests) for label in labels}
            kinds[kind] = made(best.get(label, words[row]) + rests[row] for row, label in enumerate(asked))
    return kinds


def _best_paid(
    mixture: Mixture, context: Context, phrases: list[list[int]], rests: list[list[int]]
) -> list[int]:
    """The phrase that earns most when it stands before each context's rest."""
    context = context[:TRIAL_CONTEXTS]
    replies = Utterances.of(
        (phrase + rest for rest in rests[: len(context)] for phrase in phrases), context.device
    )
    return phrases[
        int(mixture(context.repeat(len(phrases)), replies).total.view(len(context), -1).mean(0).argmax())
    ]


def _as_a_habit(mixture: Mixture, context: Context, replies: Utterances) -> Scored:
    """Rewards that keep statistics see these replies first, as they would from a policy that gave them."""
    before = copy.deepcopy(mixture.state_dict())
    for term in mixture.terms:
        term.reward.observe(replies.to("cpu"), context.label.cpu())
    scored = mixture(context, replies)
    mixture.load_state_dict(before)
    return scored


def _spread(values: torch.Tensor) -> dict[str, float | None]:
    values = values[~values.isnan()]
    if not len(values):
        return {"mean": None, "spread": None}
    return {"mean": values.mean().item(), "spread": values.std(correction=0).item()}
