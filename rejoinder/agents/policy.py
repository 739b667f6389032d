"""What decoding, environments and trainers need from a model. Subclass `Policy` to bring your own."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.packing import Packing
from rejoinder.agents.recurrent.softmax import AdaptiveSoftmax
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import START, Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.runtime.devices import cached_for_weights
from rejoinder.settings.decoding import Decoding


class State(dict[str, Tensor]):
    """Named tensors whose first axis is the row, so that beams and completions can pick rows."""

    def rows(self, rows: Tensor) -> "State":
        return State({name: tensor.index_select(0, rows) for name, tensor in self.items()})

    def without(self, names: Container[str]) -> "State":
        return State({name: tensor for name, tensor in self.items() if name not in names})

    def first(self, rows: int) -> "State":
        return State({name: tensor[:rows] for name, tensor in self.items()})


class Policy(nn.Module, ABC):
    output: AdaptiveSoftmax
    """Turns the features that `step` and `teacher_force` return into tokens."""
    shared: tuple[str, ...] = ()
    """State entries that `step` only reads, and takes with one row for all of a context's beams."""
    replayable = False
    """Whether `step` keeps the state's shapes and never waits for the GPU, as a CUDA graph needs."""

    def __init__(self, vocabulary: Vocabulary, labels: Sequence[str] = (), max_tokens: int = 40) -> None:
        super().__init__()
        self.vocabulary, self.max_tokens = vocabulary, max_tokens
        self.labels = tuple(labels)
        """What a reply can be asked to be; empty for a policy that takes no label."""

    @property
    def device(self) -> torch.device:
        return self.output.tail_bias.device

    @abstractmethod
    def start(self, context: Context) -> State:
        """The state before a reply's first token."""

    @abstractmethod
    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        """Reads `token` [rows], START at first. Returns features [rows, width] and the next state."""

    def teacher_force(self, state: State, tokens: Tensor, packing: Packing) -> Tensor:
        """`step` over packed `tokens` [n] -> [n, width]. Override it with something faster."""
        state, features = state.rows(packing.order), []
        for token in tokens.split(packing.sizes):
            feature, state = self.step(state.first(len(token)), token)
            features.append(feature)
        return torch.cat(features)

    def label_log_probs(self, state: State) -> Tensor:
        """[rows, labels]: which label a real reply would have here, from a state made by `start`."""
        return torch.zeros(len(next(iter(state.values()))), len(self.labels), device=self.device).log_softmax(
            1
        )

    def score(
        self, state: State, replies: Utterances, decoding: Decoding | None = None
    ) -> tuple[Tensor, Tensor, Packing]:
        """Teacher-forced log-probabilities [rows, width], zero at padding, and the packed features."""
        features, packing = self._followed(state, replies)
        return self._scores(features, packing, replies, decoding), features, packing

    def log_probs(self, context: Context, replies: Utterances, decoding: Decoding | None = None) -> Tensor:
        """[rows, width]: each token's log-likelihood or, given `decoding`, its chance of being sampled.

        While the weights stand still, asking twice about one batch, as a reward and the KL penalty do, runs
        the network once.
        """
        last: list[Any] = [] if self.training else cached_for_weights([*self.parameters()], "followed", list)
        if not (last and last[0] is context and last[1] is replies):
            last[:] = context, replies, *self._followed(self.start(context), replies)
        return self._scores(last[2], last[3], replies, decoding)

    def _followed(self, state: State, replies: Utterances) -> tuple[Tensor, Packing]:
        packing = Packing(replies.lengths)
        return self.teacher_force(
            state, packing.pack(F.pad(replies.tokens, (1, 0), value=START)), packing
        ), packing

    def _scores(
        self, features: Tensor, packing: Packing, replies: Utterances, decoding: Decoding | None
    ) -> Tensor:
        first = None if decoding is None else packing.time == 0
        scores = self.output.log_prob(features, packing.pack(replies.tokens), first, decoding)
        return packing.unpack(scores, replies.width)
