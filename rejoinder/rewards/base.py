"""The contract between a reward and everything that uses one."""

from abc import ABC, abstractmethod
from math import inf
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.rewards.frozen import Frozen
from rejoinder.settings.base import Settings


class Partial(NamedTuple):
    """Scores [rows] of a reward that applies only where `applies` [rows] is true."""

    values: Tensor
    applies: Tensor


class Resources(Protocol):
    """What a reward may ask for. Helper models are trained on first use, and then cached."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def median_words(self) -> int:
        """Of a reply in the training corpus."""

    @property
    def train(self) -> Examples: ...

    def frozen(self, name: str) -> Frozen:
        """The supervised "forward" or "backward" model, never the policy in training."""

    def classifier(self, name: str) -> Any:
        """A fresh copy of the helper "discriminator", "implicit-discriminator" or "classifier"."""


class Reward(ABC):
    """Scores replies, higher being better. A row must score the same alone as in any batch.

    A subclass that is a dataclass takes its fields as inline options, as in `length(target=12)`.
    """

    __pydantic_config__: ClassVar[Any] = Settings.__pydantic_config__

    needs: ClassVar[tuple[str, ...]] = ()
    """The helper models that `prepare` asks for, and "labels" or "corpus" if it needs those."""

    learned: nn.Module | None = None
    """All that changes during training, so that checkpoints can hold it."""

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest possible scores."""
        return -inf, inf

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
    """A reward whose `learned` network is trained, in turn with the policy, to tell real replies from its."""

    learned: nn.Module

    @abstractmethod
    def discriminator_loss(
        self, context: Context, real: Utterances, fake: Utterances
    ) -> tuple[Tensor, Tensor]:
        """The loss [2 * rows], and whether each reply was rightly taken for real or fake."""
