"""What trainers and environments need from a model. Subclass `Policy` to bring your own."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.packing import Packing
from rejoinder.agents.softmax import Softmax
from rejoinder.agents.stepping import State, extend
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import START, UNKNOWN, Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError
from rejoinder.settings.decoding import Decoding


class Policy(nn.Module, ABC):
    """Implement `start` and `step`; sampling, scoring, beam search and completions are built on them."""

    shared: tuple[str, ...] = ()
    """State entries that `step` only reads, and takes with one row for all of a context's beams."""
    replayable = False
    """Whether `step` keeps the state's shapes and never waits for the GPU, as a CUDA graph needs."""
    batch_rows = 2048
    """Decoding holds at most this many rows at once, counting each beam. A costly policy sets fewer, and is
    then validated on fewer examples too."""
    stored_in_bfloat16 = False
    """Whether most of its weights need no rounding for bfloat16 products."""

    def __init__(self, vocabulary: Vocabulary, labels: Sequence[str] = (), max_tokens: int = 40) -> None:
        super().__init__()
        self.vocabulary, self.max_tokens = vocabulary, max_tokens
        self.labels = tuple(labels)
        """What a reply can be asked to be; empty for a policy that takes no label."""
        self.output = Softmax(len(vocabulary))

    @abstractmethod
    def start(self, context: Context) -> State:
        """The state before a reply's first token."""

    @abstractmethod
    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        """Reads `token` [rows], START at first. Returns the next token's logits [rows, vocabulary], or what
        a replaced `output` takes, and the next state."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def feature_width(self) -> int:
        """Of `Scores.features`."""
        return self.output.width

    def known(self, ids: Tensor) -> Tensor:
        """`ids` of a context, with the unknown token for each word that is not in the vocabulary."""
        return ids.masked_fill(ids >= len(self.vocabulary), UNKNOWN)

    def sample(
        self,
        context: Context,
        width: int,
        decoding: Decoding,
        noise: Tensor | None = None,
        forced: Utterances | None = None,
    ) -> Utterances:
        """Replies of up to `width` tokens that start with `forced`. `noise` [rows, width, 2] decides them;
        without it they are greedy."""
        blank = Utterances.blank(len(context), width, context.device)
        return extend(self, self.start(context), blank, decoding, noise, forced)

    def score(self, context: Context, replies: Utterances) -> "Scores":
        """One teacher-forced pass over `replies`."""
        state, packing = self.start(context), Packing(replies.lengths)
        previous = self.known(packing.pack(F.pad(replies.tokens, (1, 0), value=START)))
        return Scores(self, state, self.teacher_force(state, previous, packing), packing, replies)

    def log_probs(self, context: Context, replies: Utterances, decoding: Decoding | None = None) -> Tensor:
        return self.score(context, replies).log_probs(decoding)

    def frozen(self) -> Self:
        """A copy that training this policy leaves as it is."""
        return copy.deepcopy(self).eval()

    def teacher_force(self, state: State, tokens: Tensor, packing: Packing) -> Tensor:
        """`step` over packed `tokens` [n] -> [n, width]. Override it with something faster."""
        state, features = state.rows(packing.order), []
        for token in tokens.split(packing.sizes):
            feature, state = self.step(state.first(len(token)), token)
            features.append(feature)
        return torch.cat(features)

    def label_log_probs(self, state: State) -> Tensor:
        """[rows, labels]: which label a real reply would have, from `start`'s state. By default, any."""
        rows = len(next(iter(state.values())))
        return torch.zeros(rows, len(self.labels), device=self.device).log_softmax(1)

    def turn_vectors(self, turns: Utterances) -> Tensor:
        """[rows, width]: a vector for each turn, for the reward information-flow."""
        raise RejoinderError(f"The reward information-flow needs {type(self).__name__} to have turn_vectors.")

    def word_vectors(self) -> Tensor | None:
        """[vocabulary, width], for TensorBoard's projector."""
        return None

    def initialise(self, counts: np.ndarray, start: nn.Module | None = None) -> None:
        """Called before pretraining, with how often each id occurs and the policy being adapted, if any."""
        if start is not None:
            self.load_state_dict(start.state_dict())


@dataclass(frozen=True)
class Scores:
    """What one pass over some replies gives. Each part is worked out only when it is asked for."""

    _policy: Policy
    _state: State
    _features: Tensor
    _packing: Packing
    _replies: Utterances

    def log_probs(self, decoding: Decoding | None = None) -> Tensor:
        """[rows, width], zero at padding: each token's log-likelihood or, given `decoding`, the log of its
        chance of being sampled."""
        packing, replies = self._packing, self._replies
        first = None if decoding is None else packing.time == 0
        scores = self._policy.output.log_prob(self._features, packing.pack(replies.tokens), first, decoding)
        return packing.unpack(scores, replies.width)

    def label_log_probs(self) -> Tensor:
        return self._policy.label_log_probs(self._state)

    def features(self) -> Tensor:
        """[tokens, width], row after row and without gradients: what each token was chosen from."""
        return self._features.detach()[self._packing.by_row]
