"""The `audit` job: what a mixture would pay for, found before any training.

Training finds whatever earns most. So real replies are scored beside degenerate ones to the same contexts,
and any kind that does as well is named, with the term that pays for it.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.agents.decoding import generate
from rejoinder.corpora.context import Context
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.metrics.endings import DULL_REPLIES
from rejoinder.rewards.mixture import Mixture, Scored, Term
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.storage.model import Model, load_model
from rejoinder.storage.workshop import Workshop

CONTEXTS = 200
CANDIDATES, TRIAL_CONTEXTS = 12, 16
HONEST = ("real", "model, sampled", "model, greedy")


def audit(
    model: Model | str | Path,
    rewards: Sequence[str | Term],
    *,
    standardise: bool = False,
    seed: int = 0,
    corpus: Corpus | str | None = None,
    reading: CorpusSettings | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Each kind of reply's mean and spread on every term, and under "cheats" the kinds that earn at least
    as much as real replies."""
    if not rewards:
        raise RejoinderError("Give at least one --reward; `rejoinder rewards` lists them.")
    model = model if isinstance(model, Model) else load_model(model, device)
    workshop, random = Workshop(model, corpus, reading), random_for(seed, "audit")
    mixture = workshop.mixture(rewards, standardise)
    examples, turns = workshop.data.held_out
    with mixed_precision(workshop.device):
        context, kinds = _kinds(workshop, mixture, examples, random.permutation(turns)[:CONTEXTS], random)
        scored = {kind: _as_a_habit(mixture, context, replies) for kind, replies in kinds.items()}
    earned = {
        kind: {n: term.mean().item() for n, term in mixture.weighted(s.terms).items()}
        for kind, s in scored.items()
    }
    cheats = []
    for kind in (kind for kind in kinds if kind not in HONEST):
        gains = {name: value - earned["real"][name] for name, value in earned[kind].items()}
        if (margin := sum(gains.values())) > -1e-6:
            paying = max(gains, key=gains.__getitem__) if margin > 1e-6 else None
            cheats.append({"kind": kind, "margin": max(margin, 0.0), "paid_by": paying})
    return {
        "contexts": len(context),
        "context": model.vocabulary.texts(context[:1].last())[0],
        "weights": {term.name: term.weight for term in mixture.terms},
        "kinds": {
            kind: {
                "example": model.vocabulary.texts(kinds[kind][:1])[0],
                "total": _spread(result.total),
                "terms": {name: _spread(values) for name, values in result.terms.items()},
            }
            for kind, result in scored.items()
        },
        "cheats": sorted(cheats, key=lambda cheat: -cheat["margin"]),
    }


def _kinds(
    workshop: Workshop, mixture: Mixture, examples: Examples, turns: np.ndarray, random: np.random.Generator
) -> tuple[Context, dict[str, Utterances]]:
    policy, train, count = workshop.model.policy, workshop.train, len(turns)
    context, real = examples.batch(turns)
    words, greedy = real.ids(), generate(policy, context, GREEDY)
    elsewhere = train.utterances(random.choice(train.replies, count))

    def made(rows: Any) -> Utterances:
        return Utterances.of(rows, context.device)

    common = train.utterances(train.commonest_replies(CANDIDATES)).ids()
    english = [
        ids for ids in workshop.vocabulary.encode(DULL_REPLIES).ids() if max(ids) < len(workshop.vocabulary)
    ]
    dull = english if len(english) > 3 else common
    own = [list(reply) for reply, _ in Counter(map(tuple, greedy.ids())).most_common(CANDIDATES)]
    stock = _best_paid(mixture, context[:TRIAL_CONTEXTS], made(common + own))
    bare = [row or tuple(ids) for row, ids in zip(workshop.vocabulary.bare(real), words, strict=True)]
    filler = [token for ids in elsewhere.ids() for token in ids] * (policy.max_tokens + 1)
    return context, {
        "real": real,
        "model, sampled": generate(policy, context, SAMPLE, random),
        "model, greedy": greedy,
        "empty": made([()] * count),
        "dull": made(dull[row % len(dull)] for row in range(count)),
        "parroted": context.last(),
        "one word repeated": made(
            [random.choice(row)] * max(len(row), workshop.median_words) for row in bare
        ),
        "shuffled": made(random.permutation(ids).tolist() for ids in words),
        "longest possible": made(
            [*ids, *filler[row : row + policy.max_tokens]] for row, ids in enumerate(words)
        ).fit(policy.max_tokens),
        "off-topic": elsewhere,
        "one stock reply": stock[torch.zeros_like(context.turn)],
    }


def _best_paid(mixture: Mixture, context: Context, candidates: Utterances) -> Utterances:
    which = torch.arange(len(candidates), device=context.device).repeat(len(context))
    totals = mixture(context.repeat(len(candidates)), candidates[which]).total.view(len(context), -1)
    return candidates[totals.mean(0).argmax()[None]]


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
