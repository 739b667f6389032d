"""Dialogues as records, with each turn's label and reward terms."""

from collections.abc import Sequence
from math import isnan
from typing import Any

import numpy as np

from rejoinder.agents.partners import Partner
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.envs.conversation import Conversation
from rejoinder.metrics.endings import Stop
from rejoinder.rewards.mixture import Mixture, Scored
from rejoinder.storage.model import Model


def chat_messages(texts: Sequence[str], last: str = "assistant") -> list[dict[str, str]]:
    """Alternating turns as other libraries want them, ending with the role `last`."""
    roles = (last, "user" if last == "assistant" else "assistant")
    return [
        {"role": roles[(len(texts) - 1 - place) % 2], "content": text} for place, text in enumerate(texts)
    ]


def add_turn_rewards(turns: Sequence[dict[str, Any]], scored: Scored) -> None:
    terms = {name: values.tolist() for name, values in scored.terms.items()}
    for index, (turn, total) in enumerate(zip(turns, scored.total.tolist(), strict=True)):
        applied = {
            name: round(values[index], 4) for name, values in terms.items() if not isnan(values[index])
        }
        turn |= {"reward": round(total, 4), "terms": applied}


def scored_dialogues(
    model: Model,
    speakers: Sequence[Partner],
    mixture: Mixture,
    openers: Sequence[str],
    turns: int,
    rule: str,
    random: np.random.Generator,
) -> list[dict[str, Any]]:
    """The first of the two `speakers` is B, and answers the openers. `mixture` is that of `model`."""
    vocabulary, label_set = model.vocabulary, (model.labels and model.card.label_set) or "act"
    talk = Conversation(Context.after(vocabulary.encode(openers, model.policy.device)), vocabulary, rule)
    dialogues: list[list[dict[str, Any]]] = [[{"speaker": "A", "text": text}] for text in openers]
    for time, (rows, context, replies) in enumerate(talk.play(speakers, turns, random)):
        labels = speakers[time % 2].labels
        # The rewards know only the model's own labels.
        scored = mixture(context if labels == model.labels else context.asking(ABSENT), replies)
        said: list[dict[str, Any]] = [
            {"speaker": "BA"[time % 2], "text": text}
            | ({} if label == ABSENT else {label_set: labels[label]})
            for text, label in zip(vocabulary.texts(replies), context.label.tolist(), strict=True)
        ]
        add_turn_rewards(said, scored)
        for row, turn in zip(rows.tolist(), said, strict=True):
            dialogues[row].append(turn)
    stops = [Stop(stop).name.lower() for stop in talk.stops.tolist()]
    return [{"stop": stop, "turns": turns} for stop, turns in zip(stops, dialogues, strict=True)]
