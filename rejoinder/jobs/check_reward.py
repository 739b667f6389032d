"""A checker for people who write rewards: it tries the contract on ordinary and awkward replies."""

from typing import Any

import torch

from rejoinder.corpora.context import Context
from rejoinder.corpora.encoded import open_corpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Resources
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.rewards.plugins import TextReward
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.model import ModelSource, open_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus

ORDINARY = 64
AWKWARD = ("", "?", "yes " * 40, "Zoë's café costs 5€ 🙂 你好")


@checks_arguments
def check_reward(
    reward: Any, model: ModelSource | None = None, corpus: CorpusSource | None = None
) -> dict[str, Any]:
    """Raises `RejoinderError` at the first breach. Otherwise returns the range of the scores that it saw.

    `reward` is a function of text, a `Reward`, or a name as on the command line.
    """
    name = getattr(reward, "__name__", type(reward).__name__)
    (term,) = parse_terms([reward if isinstance(reward, str | Term) else Term(name, 1.0, reward)])
    mixture, train = _prepared(term, model, corpus)
    words = mixture.vocabulary = mixture.words
    context, real = train.batch(
        train.draw(train.replies, ORDINARY + len(AWKWARD), random_for("check"), run=1)
    )
    replies = Utterances.cat([real[:ORDINARY], words.encode(AWKWARD, context.device)]).fit(40)

    def scores(context: Context, replies: Utterances) -> torch.Tensor:
        return mixture(context, replies).terms[term.name]

    first = scores(context, replies)
    if _changes_its_arguments(term, context, replies, words):
        raise RejoinderError(f"The reward {term.name} changes its arguments. It should work on a copy.")
    junk = Utterances(replies.tokens.masked_fill(~replies.mask, END + 1), replies.lengths, replies.written)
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
            (text,) = words.texts(replies[row : row + 1])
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


def _prepared(term: Term, model: ModelSource | None, corpus: CorpusSource | None) -> tuple[Mixture, Examples]:
    if model is not None:
        source = ModelCorpus(open_model(model), corpus)
        return build_mixture([term], source), source.data.split("train").in_ids_of(source.model.words)
    for need in set(term.reward.needs) - {"corpus", "labels"}:
        raise RejoinderError(
            f"This reward needs the helper model {need!r}; give a model to check it with (--model)."
        )
    loaded = open_corpus("starter" if corpus is None else corpus, CorpusSettings())
    words = WordVocabulary.fit(loaded, 25_000)
    train = Examples(loaded, "train", words)
    return Mixture([term], Resources(words, 8, train)), train


@torch.no_grad()
def _changes_its_arguments(term: Term, context: Context, replies: Utterances, words: WordVocabulary) -> bool:
    if isinstance(reward := term.reward, TextReward):
        histories = context.texts(words)
        for history, reply in zip(histories, words.texts(replies), strict=True):
            reward.function(history, reply, **reward.options)
        return histories != context.texts(words)
    given, said = context.clone(), replies.clone()
    reward(given, said)
    before, after = ([*c.tensors(), r.tokens, r.lengths] for c, r in ((context, replies), (given, said)))
    return not all(map(torch.equal, before, after))
