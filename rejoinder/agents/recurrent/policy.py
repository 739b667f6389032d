"""HRED, Seq2Seq and the conditional NCM, as three arrangements of one encoder and one decoder.

All three feed a summary of the context to the decoder at every step. The NCM adds the requested label
to it (Kawano et al. 2019), and Seq2Seq adds attention over the last two turns (Luong et al. 2015).
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.packing import Packing
from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.cells import stack
from rejoinder.agents.recurrent.encoder import ContextEncoder
from rejoinder.agents.recurrent.layers import AutocastLinear, Dropout, Linear, Norm
from rejoinder.agents.recurrent.softmax import AdaptiveSoftmax
from rejoinder.agents.stepping import State
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.runtime.devices import product_type
from rejoinder.settings.model import Architecture

LABEL_DROPOUT = 0.03
"""Teaches the NCM to score replies without a label too, which some rewards ask of it."""


class RecurrentPolicy(Policy):
    shared = ("memory", "visible")
    output: AdaptiveSoftmax

    def __init__(self, shape: Architecture, vocabulary: WordVocabulary, labels: Sequence[str] = ()) -> None:
        super().__init__(vocabulary, labels if shape.policy == "ncm" else (), shape.max_tokens)
        self.shape, width = shape, shape.width
        self.replayable = shape.cell != "sru-package"
        self.encoder = ContextEncoder(shape, len(vocabulary))
        self.decoder = stack(shape.cell, width, shape.layers, shape.dropout)
        self.dropout = Dropout(shape.dropout)
        # A linear map of the concatenation of word, context and label is the sum of their linear maps.
        self.bridge = Linear(
            width + bool(self.labels) * shape.label_embedding, width * (1 + self.decoder.vectors)
        )
        if self.labels:
            # The first row stands for a turn without a label.
            self.label_vectors = nn.Parameter(torch.randn(len(self.labels) + 1, shape.label_embedding))
            self.next_label = Linear(width, len(self.labels))
        if shape.policy == "seq2seq":
            self.query, self.attended = Linear(width, width, bias=False), Linear(width, width, bias=False)
        if shape.feedforward:
            self.feedforward = nn.Sequential(
                Norm(width),
                AutocastLinear(width, shape.feedforward),
                nn.ReLU(inplace=True),
                AutocastLinear(shape.feedforward, width),
            )
        self.norm = Norm(width, shape.dropout)
        self.readout = AutocastLinear(width, shape.embedding)
        if shape.recall:
            self.recall_gate = AutocastLinear(width, shape.embedding)
        del self.output  # so that its weights come last, as a checkpoint's optimiser state has them
        self.output = AdaptiveSoftmax(self.encoder.embedding)

    def start(self, context: Context) -> State:
        reading, label = self.encoder(context, attend=self.shape.policy == "seq2seq"), context.label
        condition, state = self.dropout(reading.summary), State()
        if self.labels:
            state["next_label"] = self.next_label(condition)
            if self.training:
                label = label.masked_fill(torch.rand(len(label), device=label.device) < LABEL_DROPOUT, ABSENT)
            condition = torch.cat([condition, self.label_vectors.index_select(0, label + 1)], 1)
        bridged = self.bridge(condition).view(len(label), -1, self.shape.width)
        state.update(condition=bridged[:, 0], cells=bridged[:, 1:])
        if reading.recalled is not None:
            state["recalled"] = reading.recalled.to(product_type(self.bridge.weight))
        if reading.memory is not None and reading.visible is not None:
            state.update(memory=reading.memory, visible=reading.visible)
        return state

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        hidden, cells = self.decoder.step(self.encoder.embed(token) + state["condition"], state["cells"])
        if "memory" in state:
            queries = self.query(hidden).unflatten(0, (len(state["memory"]), -1))
            hidden = hidden + self.attended(_attend(queries, state).flatten(0, 1))
        return self._features(hidden, state.get("recalled")), State(state, cells=cells)

    def teacher_force(self, state: State, tokens: Tensor, packing: Packing) -> Tensor:
        inputs = self.encoder.embed(tokens) + packing.spread(state["condition"])
        hidden = self.decoder(inputs, packing, state["cells"])
        if "memory" in state:
            queries = packing.unpack(self.query(hidden), len(packing.sizes))
            hidden = hidden + self.attended(packing.pack(_attend(queries, state)))
        return self._features(hidden, packing.spread(state["recalled"]) if "recalled" in state else None)

    def _features(self, hidden: Tensor, recalled: Tensor | None) -> Tensor:
        if self.shape.feedforward:
            hidden = self.dropout(self.feedforward(hidden), onto=hidden)
        hidden = self.norm(hidden)
        if recalled is None:
            return self.readout(hidden)
        # The output layer shares the word vectors, so adding the context's makes its words likelier.
        return torch.addcmul(self.readout(hidden), self.recall_gate(hidden).sigmoid(), recalled)

    def label_log_probs(self, state: State) -> Tensor:
        return state["next_label"].log_softmax(1)

    def turn_vectors(self, turns: Utterances) -> Tensor:
        return self.encoder.utterances(turns)

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        """[vocabulary, width], of length 1."""
        return self.encoder.embedding.table()

    def initialise(self, counts: np.ndarray, start: nn.Module | None = None) -> None:
        initialise_from(self, self.output, counts, start)


@torch.no_grad()
def initialise_from(
    network: nn.Module, output: AdaptiveSoftmax, counts: np.ndarray, start: nn.Module | None
) -> None:
    """Makes an untrained network predict words by their `counts`, and then copies in what `start` knows.
    New words and labels come after the old ones, so each old tensor is the start of its new one."""
    output.set_prior(torch.from_numpy(counts) + 0.5)
    weights = network.state_dict()
    for name, value in start.state_dict().items() if start else ():
        weights[name][: len(value)] = value


def _attend(queries: Tensor, state: State) -> Tensor:
    """[rows, steps, width] -> [rows, steps, width]"""
    memory, visible = state["memory"][:, None], state["visible"][:, None, None]
    with torch.autocast(queries.device.type, enabled=False):
        return F.scaled_dot_product_attention(queries[:, None], memory, memory, visible)[:, 0]
