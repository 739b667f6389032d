"""The hierarchical encoder that every network here starts with: words to turns, turns to a context."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.cells import stack
from rejoinder.agents.layers import Dropout, Linear, linear
from rejoinder.agents.lexicon import CUTOFFS, Lexicon
from rejoinder.agents.packing import Packing
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.runtime.devices import once
from rejoinder.settings.model import Architecture

ATTENDED = 48
"""Attention sees this many of the last tokens of each turn."""


class Reading(NamedTuple):
    summary: Tensor
    """[rows, width]"""
    memory: Tensor | None = None
    """[rows, tokens, width]: the token states of the last two turns."""
    visible: Tensor | None = None
    """[rows, tokens]"""

    def rows(self, rows: Tensor) -> "Reading":
        return Reading(self.summary[rows], *(None if part is None else part[rows] for part in self[1:]))


class Reader(nn.Module):
    def __init__(self, shape: Architecture, words: int) -> None:
        super().__init__()
        self.context_turns, width = shape.context_turns, shape.width
        self.lexicon = Lexicon(words, shape.embedding, CUTOFFS if shape.softmax == "adaptive" else ())
        self.widen = nn.Identity() if shape.embedding == width else Linear(shape.embedding, width, bias=False)
        self.dropout = Dropout(shape.dropout)
        self.words = stack(shape.cell, width, shape.layers, shape.dropout)
        self.norm = nn.LayerNorm(width)
        self.speakers = nn.Parameter(torch.randn(2, width) * 0.1)
        self.turns = nn.GRUCell(width, width)

    def embed(self, tokens: Tensor) -> Tensor:
        """[n] -> [n, width]"""
        return self.widen(self.dropout(self.lexicon(tokens)))

    def _read(self, utterances: Utterances) -> tuple[Tensor, Tensor, Packing]:
        packing = Packing(utterances.lengths)
        states = self.words(self.embed(packing.pack(utterances.tokens)), packing)
        return self.norm(packing.maximum(states)), states, packing

    def utterances(self, utterances: Utterances) -> Tensor:
        """[rows, width]: one vector for each."""
        return self._read(utterances)[0]

    def _turns(self, pool: Utterances) -> Tensor:
        """`utterances`, but while the weights stand still, the turns of the last call are not read again.
        So a simulated dialogue has each turn read once, however long it stays in the context."""
        if torch.is_grad_enabled() or self.training or not pool.tokens.is_cpu:
            return self.utterances(pool)
        last, keys = once(self, "turns", lambda: [{}, self.speakers[:0]]), pool.keys()
        places, vectors = last
        if fresh := {key: row for row, key in enumerate(keys) if key not in places}:
            places = places | {key: len(vectors) + place for place, key in enumerate(fresh)}
            vectors = torch.cat([vectors, self.utterances(pool[torch.tensor([*fresh.values()])])])
        last[:] = {key: row for row, key in enumerate(keys)}, vectors[[places[key] for key in keys]]
        return last[1]

    def forward(self, context: Context, attend: bool = False) -> Reading:
        context = context.recent(self.context_turns)
        # An empty turn ends the pool, so that even a batch of openers has something to read.
        pool = Utterances.cat([context.pool, Utterances.of([()], context.device)])
        if not attend:
            return Reading(self._over_turns(self.dropout(self._turns(pool)), context))
        vectors, states, packing = self._read(pool)
        summary = self._over_turns(self.dropout(vectors), context)
        history = F.pad(context.history, (2, 0), value=ABSENT)[:, -2:]
        lengths = pool.lengths[history]
        back = torch.arange(min(ATTENDED, int(lengths.max())), device=context.device)
        visible = back < lengths[:, :, None]
        places = (pool.lengths.cumsum(0)[history][:, :, None] - 1 - back) * visible
        memory = states.index_select(0, packing.by_row()[places.flatten()]).view(*visible.shape, -1)
        return Reading(summary, (memory + self.speakers[:, None]).flatten(1, 2), visible.flatten(1))

    def with_replies(self, context: Context, replies: Utterances) -> tuple[Tensor, Tensor]:
        """The summaries and the replies' vectors, [rows, width] each. A real reply is usually the next row's
        context too, and is read only once."""
        both = context.recent(self.context_turns).then(replies).shared()
        vectors = self.utterances(both.pool)
        before = replace(both, history=both.history[:, :-1], speakers=1 - both.speakers[:, :-1])
        return self._over_turns(self.dropout(vectors), before), vectors.index_select(0, both.history[:, -1])

    def _over_turns(self, vectors: Tensor, context: Context) -> Tensor:
        """A GRU over each row's turns. Its input product is taken once a turn, not once a row and slot,
        and adjacent rows with one history, such as the samples for one prompt, share all of it."""
        gru, slots = self.turns, context.history * 2 + context.speakers
        fresh = F.pad((slots[1:] != slots[:-1]).any(1), (1, 0), value=True)
        slots = slots[fresh].T.contiguous()
        speakers = F.linear(self.speakers, gru.weight_ih, gru.bias_ih).to(vectors.dtype)
        given = linear(vectors, gru.weight_ih).index_select(0, (slots // 2 % len(vectors)).flatten())
        given = (given + speakers.index_select(0, (slots % 2).flatten())).unflatten(0, slots.shape)
        state = vectors.new_zeros(slots.shape[1], vectors.shape[1])
        for inputs, absent in zip(given, (slots < 0)[:, :, None], strict=True):
            (r, z, n) = inputs.chunk(3, 1)
            (hr, hz, hn) = linear(state, gru.weight_hh, gru.bias_hh).to(state.dtype).chunk(3, 1)
            candidate = torch.addcmul(n, (r + hr).sigmoid(), hn).mul(2).sigmoid() * 2 - 1
            state = torch.where(absent, state, torch.lerp(candidate, state, (z + hz).sigmoid()))
        return state.index_select(0, fresh.cumsum(0) - 1)
