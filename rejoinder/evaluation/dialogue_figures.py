"""Figures of greedy self-play. Gibberish and one long stock script both last long, so length is always
reported beside guards, taken over the first five replies of every dialogue, run on without stopping."""

import numpy as np
import torch

from rejoinder.agents.partners import PolicyPartner
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.conversation import Conversation
from rejoinder.evaluation.reply_figures import Figures, TestSet
from rejoinder.metrics.diversity import distinct, reuse
from rejoinder.metrics.endings import CAPS, Endings, Stop
from rejoinder.metrics.measure import mean_of
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding
from rejoinder.storage.model import Model

GUARDED_TURNS = 5


def dialogue_figures(model: Model, openers: Utterances, test_set: TestSet) -> Figures:
    """A dialogue's length is the number of replies before the one that ends it; the opener is not counted."""
    vocabulary, count = model.vocabulary, len(openers)
    speaker = PolicyPartner(model.policy, Decoding("greedy", max_tokens=test_set.settings.max_tokens))
    endings, random = Endings(vocabulary), random_for(test_set.settings.seed, "dialogues")
    talk = Conversation(Context.after(openers), vocabulary)
    lengths = {rule: torch.zeros_like(talk.rows) for rule in CAPS}
    stops = {rule: torch.full_like(talk.rows, Stop.GOING) for rule in CAPS}
    # One conversation serves both rules, so a dialogue goes on until neither needs it.
    for turn, (rows, context, replies) in enumerate(talk.play([speaker], max(CAPS.values()), random)):
        needed = torch.full_like(rows, turn + 1 < GUARDED_TURNS, dtype=torch.bool)
        for rule in (rule for rule, cap in CAPS.items() if turn < cap):
            stops[rule][rows] = stops[rule][rows].where(
                stops[rule][rows] != Stop.GOING, endings(context, replies, rule)
            )
            going = stops[rule][rows] == Stop.GOING
            lengths[rule][rows] += going
            needed |= going & (turn + 1 < CAPS[rule])
        talk.end(torch.where(needed, Stop.GOING, Stop.CAP))

    guarded = talk.spoken[:GUARDED_TURNS]
    contexts, replies = (
        Context.cat([t.context for t in guarded]),
        Utterances.cat([t.replies for t in guarded]),
    )
    words = vocabulary.spell(replies)
    match = test_set.judges.match(contexts, replies, vocabulary, np.tile(np.arange(count), GUARDED_TURNS))
    by_reply = {
        "context_match": match,
        "dull_rate": endings.dull(replies).cpu().numpy(),
        "tokens": np.array([len(reply) for reply in words]),
    }
    measures = {f"turns_{rule}": mean_of(length.cpu().numpy()) for rule, length in lengths.items()}
    measures |= {
        name: mean_of(values.reshape(GUARDED_TURNS, count).mean(0)) for name, values in by_reply.items()
    }
    measures["reuse"] = reuse([words[dialogue::count] for dialogue in range(count)])
    ended = stops["strict"].masked_fill(stops["strict"] == Stop.GOING, Stop.CAP)
    plain = {
        "distinct_1": distinct(words, 1),
        "distinct_2": distinct(words, 2),
        "stops": {
            stop.name.lower(): (ended == stop).float().mean().item()
            for stop in (Stop.DULL, Stop.REPEAT, Stop.CAP)
        },
    }
    return Figures(measures, plain)
