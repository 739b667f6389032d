"""The contract between a reward and everything that uses one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.errors import RejoinderError
from rejoinder.rewards.frozen import Frozen
from rejoinder.settings.base import Settings


class Partial(NamedTuple):
    """Scores [rows] of a reward that applies only where `applies` [rows] is true."""

    values: Tensor
    applies: Tensor


class ReplyError(Exception):
    """Scoring one row failed."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


@dataclass(frozen=True)
class Resources:
    """What rewards are prepared with. The corpus and helper models are there if a reward `needs` them."""

    vocabulary: WordVocabulary
    """Of the ids that rewards get, whatever the policy's are."""
    median_words: int
    """Of a reply in the training corpus."""
    corpus: Examples | None = None
    """Its training split."""
    frozen: Mapping[str, Frozen] = field(default_factory=dict)
    """The supervised "forward" and "backward" models, never the policy in training."""
    classifiers: Mapping[str, nn.Module] = field(default_factory=dict)
    """The "discriminator", "implicit-discriminator" and "classifier". Copy one before training it."""

    @property
    def train(self) -> Examples:
        if self.corpus is None:
            raise RejoinderError('A reward that reads the corpus must have "corpus" in its `needs`.')
        return self.corpus


class Reward(ABC):
    """Scores replies, higher being better. A row must score the same alone as in any batch.

    A subclass that is a dataclass takes its fields as inline options, as in `length(target=12)`.
    """

    __pydantic_config__: ClassVar[Any] = Settings.__pydantic_config__

    learned: nn.Module | None = None
    """All that changes during training, so that checkpoints can hold it."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The helper models that `prepare` uses, and "labels" or "corpus" if it needs those."""
        return ()

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest possible scores."""
        return -inf, inf

    @property
    def remembers(self) -> int:
        """How many of the policy's latest replies `observe` keeps statistics of."""
        return 0

    def prepare(self, resources: Resources) -> None:
        """Called once, before any scoring."""
        self.vocabulary = resources.vocabulary

    @abstractmethod
    def __call__(self, context: Context, replies: Utterances) -> Tensor | Partial:
        """[rows]. Called without gradients."""

    def observe(self, replies: Utterances, labels: Tensor) -> None:  # noqa: B027
        """Called between updates with the policy's latest replies and the labels [rows] asked of them, on
        the CPU, for a reward that keeps statistics."""


class Adversary(Reward):
    """A reward whose `learned` network is trained alongside, to tell real replies from the policy's."""

    learned: nn.Module

    @abstractmethod
    def discriminator_loss(
        self, context: Context, real: Utterances, fake: Utterances
    ) -> tuple[Tensor, Tensor]:
        """The loss [2 * rows], and whether each reply was rightly taken for real or fake."""
