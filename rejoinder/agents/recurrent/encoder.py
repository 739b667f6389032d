"""The hierarchical encoder that every network here starts with: words to turns, turns to a context."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.packing import Packing
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.cells import stack
from rejoinder.agents.recurrent.embedding import CUTOFFS, Embedding
from rejoinder.agents.recurrent.layers import Dropout, Linear
from rejoinder.agents.recurrent.turns import last_states
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.runtime.devices import cached_for_weights, indices_on, product_type
from rejoinder.settings.model import MOST_CONTEXT_TURNS, Architecture

ATTENDED = 48
"""Attention sees this many of the last tokens of each turn."""
RECALL = 0.3
"""The largest weight with which a context word's vector is added to the decoder's output."""


class EncodedContext(NamedTuple):
    summary: Tensor
    """[rows, width]"""
    recalled: Tensor | None = None
    """[rows, embedding]: a weighted sum of the context's word vectors."""
    memory: Tensor | None = None
    """[rows, tokens, width]: the token states of the last two turns."""
    visible: Tensor | None = None
    """[rows, tokens]"""

    def rows(self, rows: Tensor) -> "EncodedContext":
        return EncodedContext(
            self.summary[rows], *(None if part is None else part[rows] for part in self[1:])
        )


class ContextEncoder(nn.Module):
    def __init__(self, shape: Architecture, words: int) -> None:
        super().__init__()
        self.context_turns, self.recall, width = shape.context_turns, shape.recall, shape.width
        self.embedding = Embedding(words, shape.embedding, CUTOFFS if shape.softmax == "adaptive" else ())
        self.widen = nn.Identity() if shape.embedding == width else Linear(shape.embedding, width, bias=False)
        self.dropout = Dropout(shape.dropout)
        self.words = stack(shape.cell, width, shape.encoder_layers or shape.layers, shape.dropout)
        self.norm = nn.LayerNorm(width)
        self.speakers = nn.Parameter(torch.randn(2, width) * 0.1)
        self.turns = nn.GRUCell(width, width)
        if shape.recall:
            self.salience = nn.Parameter(torch.zeros(width))
            self.recency = nn.Parameter(torch.zeros(MOST_CONTEXT_TURNS))

    def embed(self, tokens: Tensor) -> Tensor:
        """[n] -> [n, width]"""
        return self.widen(self.dropout(self.embedding(tokens)))

    def _read(self, utterances: Utterances) -> tuple[Tensor, Tensor, Packing]:
        """With recall, each utterance's vector is followed by the weighted sum of its words'."""
        packing = Packing(utterances.lengths)
        words = self.dropout(self.embedding(packing.pack(utterances.tokens)))
        states = self.words(self.widen(words), packing)
        vectors = self.norm(packing.maximum(states))
        if self.recall:
            with torch.autocast(states.device.type, enabled=False):
                weights = (states @ self.salience).sigmoid()
            vectors = torch.cat([vectors, packing.total(words * weights[:, None])], 1)
        return vectors, states, packing

    def utterances(self, utterances: Utterances) -> Tensor:
        """[rows, width]: one vector for each."""
        return self._read(utterances)[0][:, : self.turns.input_size]

    def _encode_new_turns(self, pool: Utterances, cache: dict[str, Any]) -> Tensor:
        """The pool's vectors, reusing those of the last call. So a simulated dialogue has each turn encoded
        once, however long it stays in the context."""
        (places, vectors), keys = cache.get("turns", ({}, self.speakers.new_zeros(0))), pool.keys()
        if fresh := {key: row for row, key in enumerate(keys) if key not in places}:
            places = places | {key: len(vectors) + place for place, key in enumerate(fresh)}
            vectors = torch.cat([vectors, self._read(pool[torch.tensor([*fresh.values()])])[0]])
        vectors = vectors[[places[key] for key in keys]]
        cache["turns"] = {key: row for row, key in enumerate(keys)}, vectors
        return vectors

    def forward(self, context: Context, attend: bool = False) -> EncodedContext:
        if attend or torch.is_grad_enabled() or self.training or not context.history.is_cpu:
            return self._encode(context, attend)
        # Choosing a label and then replying encode the same context, so the last result is kept.
        name = "encoder", product_type(self.speakers)
        cache: dict[str, Any] = cached_for_weights([*self.parameters()], name, dict)
        tensors = (
            context.pool.tokens,
            context.pool.lengths,
            context.history,
            context.speakers,
            context.brief_index,
        )
        contents = [(each.shape, each.numpy().tobytes()) for each in tensors]
        if cache.get("contents") != contents:
            cache.update(contents=contents, result=self._encode(context, attend, cache))
        return cache["result"]

    def _encode(self, context: Context, attend: bool, cache: dict[str, Any] | None = None) -> EncodedContext:
        # A brief takes the place of the oldest turn, where there is no room for both.
        most = min(self.context_turns, MOST_CONTEXT_TURNS - (context.brief is not None))
        context = context.recent(most).brief_first()
        # An empty turn ends the pool, so that even a batch of openers has something to read.
        pool = context.pool.and_empty()
        if not attend:
            vectors = self._read(pool)[0] if cache is None else self._encode_new_turns(pool, cache)
            return self._over_turns(vectors, context)
        vectors, states, packing = self._read(pool)
        history = F.pad(context.history, (2, 0), value=ABSENT)[:, -2:]
        lengths = pool.lengths[history]
        back = torch.arange(min(ATTENDED, int(lengths.max())), device=context.device)
        visible = back < lengths[:, :, None]
        places = (pool.lengths.cumsum(0)[history][:, :, None] - 1 - back) * visible
        memory = states.index_select(0, packing.by_row[places.flatten()]).view(*visible.shape, -1)
        return self._over_turns(vectors, context)._replace(
            memory=(memory + self.speakers[:, None]).flatten(1, 2), visible=visible.flatten(1)
        )

    def with_replies(self, context: Context, replies: Utterances) -> tuple[Tensor, Tensor]:
        """The summaries and the replies' vectors, [rows, width] each. A real reply is usually the next row's
        context too, and is read only once."""
        both = context.recent(self.context_turns).then(replies).shared()
        vectors = self._read(both.pool)[0]
        before = replace(both, history=both.history[:, :-1], speakers=1 - both.speakers[:, :-1])
        own = vectors.index_select(0, both.history[:, -1])[:, : self.turns.input_size]
        return self._over_turns(vectors, before).summary, own

    def _over_turns(self, vectors: Tensor, context: Context) -> EncodedContext:
        """A GRU over each row's turns. Its input product is taken once a turn, not once a row and slot,
        and adjacent rows with one history, such as the samples for one prompt, share all of it."""
        gru, codes = self.turns, (context.history * 2 + context.speakers).cpu().numpy()
        fresh = np.concatenate([[True], (codes[1:] != codes[:-1]).any(1)])
        codes, width = codes[fresh], gru.input_size
        given = linear(self.dropout(vectors[:, :width]), gru.weight_ih, exact=True)
        given = given[:, None] + F.linear(self.speakers, gru.weight_ih, gru.bias_ih)
        turn, present, rows = indices_on(
            vectors.device, codes // 2 % len(vectors), codes >= 0, fresh.cumsum() - 1
        )
        summary = last_states(gru, given.flatten(0, 1), codes).index_select(0, rows)
        if not self.recall:
            return EncodedContext(summary)
        weights = (3 * self.recency[-codes.shape[1] :]).sigmoid() * RECALL * present
        words = vectors[:, width:].index_select(0, turn.flatten()).unflatten(0, codes.shape)
        return EncodedContext(summary, (words * weights[:, :, None]).sum(1).index_select(0, rows))
