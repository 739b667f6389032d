"""A checker for people who write rewards: it tries the contract on ordinary and awkward replies."""

from pathlib import Path
from typing import Any

import torch

from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.loading import load_corpus
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Resources
from rejoinder.rewards.catalogue import parse_term
from rejoinder.rewards.frozen import Frozen
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.rewards.plugins import as_reward
from rejoinder.runtime.seeds import random_for
from rejoinder.storage.model import Model, load_model
from rejoinder.storage.workshop import Workshop

ORDINARY = 64
AWKWARD = ("", "?", "yes " * 40, "Zoë's café costs 5€ 🙂 你好")


class _Starter:
    """The resources that exist without a model."""

    median_words = 8

    def __init__(self) -> None:
        corpus = load_corpus("starter")
        self.vocabulary = Vocabulary.fit(corpus, 25_000)
        self.train = Examples(corpus, "train", self.vocabulary)

    def frozen(self, name: str) -> Frozen:
        return self.classifier(name)

    def classifier(self, name: str) -> Any:
        raise RejoinderError(
            f"This reward needs the helper model {name!r}; give a model to check it with (--model)."
        )


def check_reward(reward: Any, model: Model | str | Path | None = None) -> dict[str, Any]:
    """Raises `RejoinderError` at the first breach. Otherwise returns the range of the scores that it saw.

    `reward` is a function of text, a `Reward`, or a name as on the command line.
    """
    if isinstance(reward, str):
        term = parse_term(reward)
    else:
        name = getattr(reward, "__name__", type(reward).__name__)
        term = Term(name, 1.0, as_reward(reward, name, {}))
    resources: Resources = _Starter()
    if model is not None:
        resources = workshop = Workshop(model if isinstance(model, Model) else load_model(model))
        workshop.check([term])
    mixture, train = Mixture([term], resources), resources.train
    context, real = train.batch(
        train.draw(train.replies, ORDINARY + len(AWKWARD), random_for("check"), run=1)
    )
    replies = Utterances.cat([real[:ORDINARY], resources.vocabulary.encode(AWKWARD, context.device)]).fit(40)

    def scores(context: Context, replies: Utterances) -> torch.Tensor:
        return mixture(context, replies).terms[term.name]

    first = scores(context, replies)
    junk = Utterances(replies.tokens.masked_fill(~replies.mask, END + 1), replies.lengths)
    rows = range(len(replies))
    for breach, again in (
        ("scores the same reply differently when asked again", lambda: scores(context[:], replies[:])),
        ("reads the padding beyond a reply's length", lambda: scores(context, junk)),
        (
            "scores a reply differently alone than in a batch",
            lambda: torch.cat([scores(context[row : row + 1], replies[row : row + 1]) for row in rows]),
        ),
    ):
        second = again()
        for row in (~second.isclose(first, 1e-3, 1e-3, equal_nan=True)).nonzero()[:1, 0].tolist():
            (text,) = resources.vocabulary.texts(replies[row : row + 1])
            raise RejoinderError(
                f"The reward {term.name} {breach}: {first[row]:g}, then {second[row]:g}, for {text!r}."
            )
    applied, (low, high) = first[~first.isnan()], term.reward.bounds
    if not len(applied):
        return {"name": term.name, "replies": len(replies), "applied": 0, "lowest": None, "highest": None}
    lowest, highest = applied.min().item(), applied.max().item()
    if lowest < low - 1e-6 or highest > high + 1e-6:
        raise RejoinderError(
            f"The reward {term.name} gave {lowest:g} to {highest:g}, outside its bounds {low:g} to {high:g}."
        )
    return {
        "name": term.name,
        "replies": len(replies),
        "applied": len(applied),
        "lowest": lowest,
        "highest": highest,
    }
