"""What the jobs share: the corpus, and networks shaped by the shipped sizes and recipes.

Networks are untrained, since a peer would take hours to train. For decoding they are made to speak the
corpus's unigram distribution, so that all sides write replies of the real mean length, and the adaptive
softmax opens its rare clusters at the real rate.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from math import log
from pathlib import Path
from types import SimpleNamespace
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
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.rewards.frozen import Frozen
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.helper_models import helper_plan
from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import PretrainSettings, Schedule
from rejoinder.settings.recipe import load_recipe
from rejoinder.storage.model import Card, Origin, save_model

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

    @property
    def device(self) -> torch.device:
        return self.clock.device

    def scaled(self, count: int) -> int:
        return max(2, count // 8) if self.quick else count

    @cached_property
    def data(self) -> EncodedCorpus:
        corpus = open_corpus(self.corpus, CorpusSettings())
        vocabulary = Vocabulary.fit(corpus, PretrainSettings().max_words)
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
        return shape, schedule.changed(batch_tokens=self.scaled(schedule.batch_tokens))

    def recipe(self, name: str) -> tuple[Architecture, Any]:
        """The shape of a recipe's model, and its `TrainSettings`."""
        first, tuned = load_recipe(name, self.size, {}, {}).stages[:2]
        settings = first.settings if self.data.labels else first.settings.changed(policy="hred")
        return settings.resolve(self.size, bool(self.data.labels))[0], tuned.settings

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
        policy = RecurrentPolicy(shape, self.data.vocabulary, self.data.labels)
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
        save_model(directory, card, self.policy(shape, self.prior()))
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


class UntrainedWorkshop:
    """Stands in for `Workshop`, with helper models of the real shapes that took no time to train."""

    def __init__(self, load: Workload, policy: RecurrentPolicy) -> None:
        self.load, self.device, self.train = load, load.device, load.train
        self.vocabulary, self.median_words = load.data.vocabulary, load.data.median_words
        self.model = SimpleNamespace(policy=policy, labels=policy.labels)
        self._frozen = {"forward": Frozen(copy.deepcopy(policy))}

    def frozen(self, name: str) -> Frozen:
        if name not in self._frozen:
            self._frozen[name] = Frozen(self.load.policy(helper_plan(name, self.load.size)[0]))
        return self._frozen[name]

    def classifier(self, name: str) -> Classifier:
        labels, shape = len(self.model.labels), helper_plan(name, self.load.size)[0]
        classes = {"classifier": labels, "discriminator": labels + 1}.get(name, 2)
        read = labels if name == "implicit-discriminator" else 0
        network = Classifier(shape, len(self.vocabulary), classes, read, name == "classifier")
        return network.to(self.device).eval()


def weights(network: nn.Module) -> str:
    return f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.2f}M"
