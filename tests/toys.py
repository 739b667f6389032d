"""Worlds small enough to enumerate."""

from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from rejoinder.agents.recurrent import encoder as reader
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.agents.transformer.policy import TransformerPolicy
from rejoinder.corpora.context import Context
from rejoinder.corpora.corpus import Corpus, Split
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.envs.prompts import Drawn
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.rewards.plugins import TextReward
from rejoinder.settings.model import Architecture

WORDS = ("red", "green", "blue", "grey", "pink", "teal", "gold", "?")
LABELS = ("calm", "loud")
HISTORIES = [
    ["red green"],
    ["blue", "grey grey pink ?", "teal"],
    [],
    ["gold mauve red", "green ?"],
    ["pink"] * 7,
]
POLICIES = ("hred", "seq2seq", "ncm")


def toy_policy(policy="ncm", cell="sru", words=8, cutoffs=(6, 9), seed=0, spread=0.3, **shape):
    """Random, and far from uniform. Its words fall into three clusters."""
    torch.manual_seed(seed)
    shape = (
        {"width": 12, "embedding": 8, "label_embedding": 4, "feedforward": 10, "max_tokens": 5}
        | {"recall": True}
        | shape
    )
    with mock.patch.object(reader, "CUTOFFS", cutoffs):
        network = RecurrentPolicy(Architecture(policy, cell, **shape), WordVocabulary(WORDS[:words]), LABELS)
    return _shaken(network, spread)


def toy_transformer(words=8, seed=0, labels=LABELS, spread=0.1, **shape):
    torch.manual_seed(seed)
    shape = {"width": 64, "layers": 2, "feedforward": 10, "max_tokens": 3, "context_turns": 32} | shape
    return _shaken(
        TransformerPolicy(Architecture("transformer", **shape), WordVocabulary(WORDS[:words]), labels), spread
    )


def _shaken(network, spread):
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight) * spread)
    return network.eval()


def toy_context(policy, histories=HISTORIES):
    context = Context.of(histories, policy.vocabulary)
    return context.asking(torch.arange(len(context)) % 2) if policy.labels else context


def every_reply(policy, width):
    """All that the policy can say: replies that end, and replies cut off at `width`."""
    words = range(END + 1, len(policy.vocabulary))
    rows = [[*row, END] for size in range(1, width) for row in product(words, repeat=size)]
    rows += [list(row) for row in product(words, repeat=width)]
    tokens = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    return Utterances(tokens, torch.tensor([len(row) for row in rows]))


def text_mixture(vocabulary, **functions):
    terms = [Term(name, 1.0, TextReward(function)) for name, function in functions.items()]
    return Mixture(terms, SimpleNamespace(vocabulary=vocabulary, median_words=2))


def toy_examples(policy, dialogues=40, seed=0):
    """Random dialogues of three turns."""
    random, words = np.random.default_rng(seed), policy.vocabulary.words
    sizes = random.integers(1, 4, 3 * dialogues)
    tokens = random.integers(len(words), size=sizes.sum()).astype(np.int32)
    texts = [
        " ".join(words[token] for token in turn).encode() for turn in np.split(tokens, sizes.cumsum()[:-1])
    ]
    split = Split(
        tokens,
        np.concatenate([[0], sizes.cumsum()]),
        np.arange(dialogues + 1) * 3,
        np.tile([0, 1, 0], dialogues),
        {"act": random.integers(2, size=len(sizes))},
        np.frombuffer(b"".join(texts), np.uint8),
        np.cumsum([0, *map(len, texts)]),
    )
    corpus = Corpus("toy", "toy", words, {"act": LABELS}, {"train": split})
    return Examples(corpus, "train", policy.vocabulary, "act", policy.labels)


class FixedPrompts:
    def __init__(self, context):
        self.context = context

    def draw(self, count, random):
        return Drawn(self.context[torch.arange(count) % len(self.context)], Utterances.blank(count, 1, "cpu"))
