"""What the jobs share: the corpus, and networks shaped by the shipped sizes and recipes.

Networks are untrained, since a peer would take hours to train. For decoding they are made to speak the
corpus's unigram distribution, so that all sides write replies of the real mean length, and the adaptive
softmax opens its rare clusters at the real rate.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.report import Report
from benchmarks.timing import Clock
from rejoinder.agents.recurrent.classifiers import Classifier
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.encoded import EncodedCorpus, open_corpus, training_labels
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import END, UNKNOWN, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.rewards.base import Resources
from rejoinder.rewards.frozen import Frozen
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.helper_models import helper_plan
from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import PretrainSettings, Schedule
from rejoinder.settings.recipe import load_recipe
from rejoinder.storage.helpers import CLASSIFIERS
from rejoinder.storage.model import Card, Model, Origin, policy_class, save_model

QUIET = 0.01
"""Scales the last layer, so that the output biases decide what is said."""


class Skipped(Exception):
    """A job cannot run here, for the reason given."""


@dataclass
class Workload:
    corpus: str
    size: str
    clock: Clock
    report: Report
    quick: bool = False
    lstm: bool = False
    """Whether the textbook model is an LSTM, and not a GRU."""
    precision: str = "auto"
    """"float32" for every side, or "auto" for each side's fastest."""

    @property
    def device(self) -> torch.device:
        return self.clock.device

    def scaled(self, count: int) -> int:
        return max(2, count // 8) if self.quick else count

    @cached_property
    def data(self) -> EncodedCorpus:
        corpus = open_corpus(self.corpus, CorpusSettings())
        vocabulary = WordVocabulary.fit(corpus, PretrainSettings().max_words)
        return EncodedCorpus(corpus, vocabulary, *training_labels(corpus, None), self.device)

    @property
    def train(self) -> Examples:
        return self.data.split("train")

    @property
    def mean_length(self) -> float:
        """Of a real reply, counting END."""
        return float(self.train.sizes[self.train.replies].mean() + 1)

    def plan(self, policy: str = "hred", **changes: Any) -> tuple[Architecture, Schedule]:
        shape, schedule = PretrainSettings(policy, **changes).resolve(self.size, labelled=policy == "ncm")
        return shape, schedule.changed(
            batch_tokens=self.scaled(schedule.batch_tokens),
            precision=changes.get("precision", self.precision),
        )

    def recipe(self, name: str) -> tuple[Architecture, Any]:
        """The shape of a recipe's model, and its `TrainSettings`."""
        first, tuned = load_recipe(name, self.size, {}, {}).stages[:2]
        settings = first.settings if self.data.labels else first.settings.changed(policy="hred")
        return settings.resolve(self.size, bool(self.data.labels))[0], tuned.settings.changed(
            precision=self.precision
        )

    def prompts(self, count: int, step: int) -> Batch:
        """Unrelated real contexts, which share no turns, and their replies."""
        train = self.train
        return train.batch(train.draw(train.replies, count, random_for("benchmark", step), run=1))

    def prior(self, decoding: Decoding = SAMPLE) -> Tensor:
        """Word counts, with END's set so that replies under `decoding` end at the real rate. Under greedy
        or beam search they never end, so that all sides take the same number of steps."""
        counts = torch.from_numpy(self.train.counts()).double() + 0.5
        words = counts[END + 1 :][: decoding.shortlist or None] ** (1 / decoding.temperature)
        ending = (words.sum() / max(1.0, self.mean_length - 2)) ** decoding.temperature
        counts[END] = ending if decoding.decode == "sample" else 0.5
        return counts.float()

    def policy(self, shape: Architecture, prior: Tensor | None = None) -> RecurrentPolicy:
        """As at the start of pretraining or, given `prior`, speaking that distribution."""
        torch.manual_seed(0)
        policy = policy_class(shape)(self.data.vocabulary, self.data.labels)
        policy.output.set_prior(self.prior() if prior is None else prior)
        if prior is not None:
            with torch.no_grad():
                for weight in policy.readout.parameters():
                    weight.mul_(QUIET)
                if shape.recall:
                    policy.recall_gate.bias.fill_(log(QUIET))
        return policy.to(self.device).eval()

    def stored(self, directory: Path) -> Path:
        """Writes a model directory of the default shape."""
        data = self.data
        shape, _ = self.plan("ncm" if data.labels else "hred")
        origin = Origin(data.corpus.name, data.corpus.fingerprint, CorpusSettings(), data.median_words)
        job = {"command": "pretrain", "seed": 0, "settings": {}}
        card = Card(shape, self.size, origin, data.label_set, data.labels, job)
        directory.mkdir(parents=True, exist_ok=True)
        save_model(Model(directory, card, self.policy(shape, self.prior()), data.vocabulary), {})
        return directory

    def ids(self, utterances: Utterances) -> list[list[int]]:
        """As a peer holds them: plain lists, END included, with unknown words merged."""
        tokens = utterances.tokens.masked_fill(utterances.tokens >= len(self.data.vocabulary), UNKNOWN)
        return [row[:size] for row, size in zip(tokens.tolist(), utterances.lengths.tolist(), strict=True)]

    def histories(self, context: Context) -> list[list[list[int]]]:
        pool = self.ids(context.pool)
        return [[pool[index] for index in row if index != ABSENT] for row in context.history.tolist()]

    def lengths(self, lengths: dict[str, list[int]]) -> None:
        """Shows that the sides of a decoding job did the same work."""
        means = ", ".join(f"{name} {np.mean(values):.1f}" for name, values in lengths.items())
        self.report.note(f"mean reply length: {means} (the corpus's is {self.mean_length:.1f})")


def untrained_resources(load: Workload, policy: RecurrentPolicy) -> Resources:
    """With helper models of the real shapes that took no time to train."""
    labels, words = len(policy.labels), load.data.vocabulary

    def classifier(name: str) -> Classifier:
        classes = {"classifier": labels, "discriminator": labels + 1}.get(name, 2)
        read, shape = labels if name == "implicit-discriminator" else 0, helper_plan(name, load.size)[0]
        return Classifier(shape, len(words), classes, read, name == "classifier").to(load.device).eval()

    frozen = {
        "forward": Frozen(policy.frozen()),
        "backward": Frozen(load.policy(helper_plan("backward", load.size)[0])),
    }
    classifiers = {
        name: classifier(name) for name in CLASSIFIERS if labels or name == "implicit-discriminator"
    }
    return Resources(words, load.data.median_words, load.train, frozen, classifiers)


def weights(network: nn.Module) -> str:
    return f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.2f}M"
