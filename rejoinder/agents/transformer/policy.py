"""A causal Transformer over a speaker's brief, the talk so far and its reply, as one sequence.

Each part begins with START. A token's code says which word it is and which kind of part it is in.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.packing import Packing
from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.embedding import CUTOFFS, Embedding
from rejoinder.agents.recurrent.layers import AutocastLinear, Dropout, Linear, Norm
from rejoinder.agents.recurrent.policy import LABEL_DROPOUT, initialise_from
from rejoinder.agents.recurrent.softmax import AdaptiveSoftmax
from rejoinder.agents.stepping import State
from rejoinder.agents.transformer.prefixes import KEPT_NODES, Cache, Groups, bias_of
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.utterances import START, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.runtime.devices import cached_for_weights, indices_on
from rejoinder.settings.model import HEAD_WIDTH, Architecture

OTHERS, BRIEF, OWN = range(3)
"""The kinds of part. A reply that is asked for a label is of the kind OWN + 1 + label."""
PLACES = 32
"""Tokens further than this into their part share one vector for their place."""
WINDOW = 1024
"""A longer context loses its oldest turns."""
ROTARY_BASE = 1000.0
_serials = count(1)


class Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        width, inner = shape.width, shape.feedforward or 4 * shape.width
        self.norms = nn.ModuleList([Norm(width), Norm(width)])
        self.attention_in, self.attention_out = (
            Linear(width, width + 2 * HEAD_WIDTH),
            AutocastLinear(width, width),
        )
        self.widen, self.narrow = AutocastLinear(width, inner), AutocastLinear(inner, width)
        self.dropout = Dropout(shape.dropout)

    def forward(self, hidden: Tensor, rotations: Tensor, groups: Groups, cache: Cache) -> Tensor:
        """[new nodes, width] -> the same"""
        turned, value = self.attention_in(self.norms[0](hidden)).split(
            [hidden.shape[1] + HEAD_WIDTH, HEAD_WIDTH], 1
        )
        with torch.autocast(hidden.device.type, enabled=False):
            turned = torch.view_as_complex(turned.unflatten(1, (-1, HEAD_WIDTH // 2, 2))) * rotations
            queries, key = torch.view_as_real(turned).flatten(2).split([turned.shape[1] - 1, 1], 1)
            attended = groups.attend(queries, cache.keep(self, torch.cat([key[:, 0], value], 1)))
        hidden = self.dropout(self.attention_out(attended), onto=hidden)
        return self.dropout(self.narrow(self.widen(self.norms[1](hidden)).relu_()), onto=hidden)


class TransformerPolicy(Policy):
    output: AdaptiveSoftmax

    def __init__(self, shape: Architecture, vocabulary: WordVocabulary, labels: Sequence[str] = ()) -> None:
        super().__init__(vocabulary, labels, shape.max_tokens)
        self.shape, self.kind_count, width = shape, OWN + 1 + len(self.labels), shape.width
        self.embedding = Embedding(len(vocabulary), width, CUTOFFS if shape.softmax == "adaptive" else ())
        self.kinds, self.places = nn.Embedding(self.kind_count, width), nn.Embedding(PLACES, width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.dropout, self.norm, self.readout = (
            Dropout(shape.dropout),
            Norm(width),
            AutocastLinear(width, width),
        )
        if self.labels:
            self.next_label = Linear(width, len(self.labels))
        self.output = AdaptiveSoftmax(self.embedding)
        self._cache: tuple[int, Cache] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cache": None}

    def start(self, context: Context) -> State:
        """Only writes the codes down, for `step` or `teacher_force` to read."""
        pool, label = context.pool.and_empty().to("cpu"), context.label
        tokens = F.pad(self.known(pool.tokens), (1, 0), value=START).numpy()
        parts = torch.cat([context.brief_index[:, None], context.history], 1).cpu().numpy()
        kinds = np.pad(
            np.where(context.speakers.cpu().numpy(), OTHERS, OWN), ((0, 0), (1, 0)), constant_values=BRIEF
        )
        sizes = (pool.lengths + ~pool.ended).numpy()[parts]
        sizes[:, 1:] *= self._remembered(parts[:, 1:], sizes[:, 1:], context.turn.cpu().numpy())
        lengths, sizes = sizes.sum(1), sizes.ravel()
        part, codes = (
            np.arange(len(sizes)).repeat(sizes),
            np.zeros((len(parts), lengths.max(initial=1)), np.int64),
        )
        words = tokens[parts.ravel()[part], np.arange(len(part)) - (sizes.cumsum() - sizes)[part]]
        codes[np.arange(codes.shape[1]) < lengths[:, None]] = words * self.kind_count + kinds.ravel()[part]
        if self.training and self.labels:
            label = label.masked_fill(torch.rand(len(label), device=label.device) < LABEL_DROPOUT, ABSENT)
        ids, length = indices_on(context.device, codes, lengths)
        return State(codes=ids, length=length, kind=OWN + 1 + label, cache=torch.zeros_like(length))

    def _remembered(self, history: np.ndarray, sizes: np.ndarray, turn: np.ndarray) -> np.ndarray:
        """[rows, slots]. Old turns go half a context at a time, so that later turns still share a prefix."""
        most, stride = self.shape.context_turns, max(1, self.shape.context_turns // 2)
        kept = np.where(turn > most, most - (most - turn) % stride, most)
        recent = (history != ABSENT) & (np.arange(history.shape[1], 0, -1) <= kept[:, None])
        return recent & ((sizes * recent)[:, ::-1].cumsum(1)[:, ::-1] <= WINDOW)

    def step(self, state: State, token: Tensor) -> tuple[Tensor, State]:
        with torch.inference_mode():
            length, rows = state["length"], torch.arange(len(token), device=token.device)
            if self._cache is None or (state["cache"] != self._cache[0]).any():
                state = self._with_cache(state)
            assert self._cache is not None
            cache, width = self._cache[1], int(length.max()) + 1
            codes, nodes = (
                F.pad(state[name], (0, width - state[name].shape[1])) for name in ("codes", "nodes")
            )
            codes[rows, length], nodes[rows, length] = (
                token * self.kind_count + state["kind"],
                cache.size + rows,
            )
            cache.size, place = cache.size + len(rows), (state["place"] + 1) * (token != START)
            visible = torch.arange(width, device=token.device) <= length[:, None, None]
            groups = Groups(rows, nodes.flatten(), [bias_of(visible)], None)
            hidden = self._layers(codes[rows, length], place, length, groups, cache)
            return self.readout(self.norm(hidden)), State(
                state, codes=codes, nodes=nodes, place=place, length=length + 1
            )

    def _with_cache(self, state: State) -> State:
        """Reads what the rows have heard and said so far."""
        self._cache = serial, cache = self._current_cache()
        codes, lengths = state["codes"].cpu().numpy(), state["length"].cpu().numpy()
        places = lengths - 1 - _starts(codes // self.kind_count)[np.arange(len(codes)), lengths - 1]
        nodes, place = indices_on(self.device, self._read(codes, lengths, cache), places)
        return State(state, nodes=nodes, place=place, cache=torch.full_like(place, serial))

    def _current_cache(self) -> tuple[int, Cache]:
        """It lasts from turn to turn while the weights stand still."""
        name = "prefixes", torch.is_autocast_enabled(self.device.type)
        kept: list[tuple[int, Cache]] = (
            [] if self.training else cached_for_weights([*self.parameters()], name, list)
        )
        if not kept or kept[0][1].size > KEPT_NODES:
            kept[:] = [(next(_serials), Cache())]
        return kept[0]

    def _layers(
        self, codes: Tensor, places: Tensor, positions: Tensor, groups: Groups, cache: Cache
    ) -> Tensor:
        """Each argument is [new nodes]; `places` are within a part, and `positions` within the sequence."""
        hidden = self.embedding(codes // self.kind_count) + self.kinds(codes % self.kind_count)
        hidden = self.dropout(hidden + self.places(places.clamp(max=PLACES - 1)))
        # Rotary positions (Su et al. 2021). Queries and keys each take the root of the attention's scale.
        angles = positions[:, None, None] * ROTARY_BASE ** -torch.linspace(0, 1, HEAD_WIDTH // 2).to(hidden)
        rotations = torch.complex(angles.cos(), angles.sin()) * HEAD_WIDTH**-0.25
        for block in self.blocks:
            hidden = block(hidden, rotations, groups, cache)
        cache.keep("states", hidden)
        return hidden

    def _read(self, codes: np.ndarray, lengths: np.ndarray, cache: Cache) -> np.ndarray:
        """Reads what is new in `codes` [rows, width], and returns their nodes."""
        # The longest sequence reads what it shares with others, which leaves those nothing to read.
        order, first = np.argsort(-lengths, kind="stable"), cache.size
        codes, lengths = codes[order], lengths[order]
        nodes, fresh = cache.add(codes, lengths)
        if fresh.any():
            groups, positions = (
                Groups.of(nodes, lengths, fresh.sum(1), first, self.device),
                fresh.nonzero()[1],
            )
            places = positions - _starts(codes // self.kind_count)[fresh]
            new, place, position = indices_on(self.device, codes[fresh], places, positions)
            self._layers(new, place, position, groups, cache)
        return nodes[order.argsort()]

    def _states(self, codes: np.ndarray, lengths: np.ndarray, rows: np.ndarray, at: np.ndarray) -> Tensor:
        """[len(rows), width]: the last layer's states at those places."""
        tracked = torch.is_grad_enabled()
        with torch.inference_mode(not tracked):
            cache = Cache() if tracked else self._current_cache()[1]
            nodes = self._read(codes, lengths, cache)
        return self.norm(cache.kept["states"].index_select(0, indices_on(self.device, nodes[rows, at])[0]))

    def teacher_force(self, state: State, tokens: Tensor, packing: Packing) -> Tensor:
        rows, before, counts = (
            each.cpu().numpy() for each in (packing.row, state["length"], packing.lengths)
        )
        codes, at = (
            np.pad(state["codes"].cpu().numpy(), ((0, 0), (0, len(packing.sizes)))),
            before[rows] + packing.time.cpu().numpy(),
        )
        codes[rows, at] = (tokens * self.kind_count + state["kind"][packing.row]).cpu().numpy()
        if self.labels:
            rows, at = np.concatenate([rows, np.arange(len(before))]), np.concatenate([at, before - 1])
        states = self._states(codes, before + counts, rows, at)
        if self.labels:
            state["summary"] = states[len(tokens) :]
        return self.readout(states[: len(tokens)])

    def label_log_probs(self, state: State) -> Tensor:
        return self.next_label(self._summary(state)).log_softmax(1)

    def _summary(self, state: State) -> Tensor:
        """[rows, width]: the state at the end of each context. Teacher forcing leaves it behind."""
        if "summary" in state:
            return state["summary"]
        lengths = state["length"].cpu().numpy()
        return self._states(state["codes"].cpu().numpy(), lengths, np.arange(len(lengths)), lengths - 1)

    def turn_vectors(self, turns: Utterances) -> Tensor:
        """The state after each turn, read alone."""
        return self._summary(self.start(Context.after(turns))).float()

    @torch.no_grad()
    def word_vectors(self) -> Tensor:
        return self.embedding.table()

    def initialise(self, counts: np.ndarray, start: nn.Module | None = None) -> None:
        initialise_from(self, self.output, counts, start)


def _starts(words: np.ndarray) -> np.ndarray:
    """[rows, width]: the position of the START that begins each token's part."""
    return np.maximum.accumulate((words == START) * np.arange(words.shape[1]), axis=1)
