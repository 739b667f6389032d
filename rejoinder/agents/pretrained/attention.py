"""Attention over a tree of tokens, so that whatever several sequences begin with is read only once.

transformers lets a model's attention be replaced. Ours gets each layer's queries, keys and values for a flat
row of tokens, and knows which of them each token may see. All else is the model's own code.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NAME = "rejoinder"
CHUNK = {"cpu": 512, "cuda": 4096}
"""About so many new tokens go through the network at once, since attention among them is quadratic."""
KEPT_BYTES = 768 << 20
"""A cache that has grown beyond this is not used for new prompts."""

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""From a layer's number, its queries, keys and values [1, heads, tokens, width], and its scale."""


def register() -> None:
    from transformers import AttentionInterface

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> Any:
        return given["attend"](module.layer_idx, query, key, value, given.get("scaling")).transpose(
            1, 2
        ), None

    AttentionInterface.register(NAME, attention)


def _read(network: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[tokens, width]: the last layer's states."""
    given = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False, "attend": attend}
    return network.base_model(**given).last_hidden_state[0]


class Tree:
    """Tokens, numbered in order of arrival, each with the one before it as its parent."""

    def __init__(self) -> None:
        self.children: dict[tuple[int, int], int] = {}
        self.tokens: list[int] = []
        self.depths: list[int] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, depth: int) -> int:
        self.children.setdefault((parent, token), len(self))
        self.tokens.append(token)
        self.depths.append(depth)
        return len(self) - 1

    def path(self, sequence: Sequence[int]) -> np.ndarray:
        """The nodes of `sequence`, adding any that are new."""
        nodes, node = [], -1
        for depth, token in enumerate(sequence):
            known = self.children.get((node, token))
            nodes.append(node := self.add(node, token, depth) if known is None else known)
        return np.array(nodes, np.int64)

    def since(self, first: int, paths: list[np.ndarray], device: torch.device) -> tuple[Tensor, ...]:
        """The tokens and positions of the nodes from `first` on, all the nodes of `paths`, and which of those
        each new one sees."""
        nodes = np.unique(np.concatenate(paths))
        visible = np.zeros((len(self) - first, len(nodes)), bool)
        for path in paths:
            new = np.flatnonzero(path >= first)
            visible[np.ix_(path[new] - first, nodes.searchsorted(path))] = new[:, None] >= np.arange(
                len(path)
            )
        parts = (self.tokens[first:], self.depths[first:], nodes, visible)
        return tuple(torch.as_tensor(part, device=device) for part in parts)


def _chunks(sequences: Sequence[list[int]], size: int) -> Iterator[list[int]]:
    """Their indices in sorted order, which brings shared beginnings together, cut where little is shared."""
    chunk: list[int] = []
    count = 0
    for row in sorted(range(len(sequences)), key=sequences.__getitem__):
        pairs = zip(sequences[row], sequences[chunk[-1]] if chunk else (), strict=False)
        shared = next((place for place, (a, b) in enumerate(pairs) if a != b), None)
        shared = len(sequences[chunk[-1]]) if shared is None and chunk else shared or 0
        # A cut has the shared tokens read again, so a chunk grows further to avoid a dear one.
        if chunk and count + len(sequences[row]) - shared > size // 2 + 8 * shared:
            yield chunk
            chunk, count, shared = [], 0, 0
        chunk.append(row)
        count += len(sequences[row]) - shared
    if chunk:
        yield chunk


def last_states(network: Any, sequences: Sequence[list[int]], counts: Sequence[int], window: int) -> Tensor:
    """[sum(counts), width]: the states at the last `counts` tokens of each sequence, with gradients."""
    device, states, offset = network.device, [], 0
    places: dict[int, np.ndarray] = {}
    for rows in _chunks(sequences, CHUNK.get(device.type, 512)):
        tree = Tree()
        paths = [tree.path(sequences[row]) for row in rows]
        tokens, positions, _, visible = tree.since(0, paths, device)
        states.append(_read(network, tokens, positions.clamp(max=window - 1), _among(visible, network.dtype)))
        places |= {row: offset + path[-counts[row] :] for row, path in zip(rows, paths, strict=True)}
        offset += len(tree)
    return torch.cat(states)[np.concatenate([places[row] for row in range(len(sequences))])]


def _among(visible: Tensor, dtype: torch.dtype) -> Attend:
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)

    return attend


class Cache:
    """The keys and values of every token read so far, found by the tokens before it. So the replies to one
    prompt share it, and a speaker's next turn reads only what has been said since its last."""

    def __init__(self, network: Any, window: int) -> None:
        self.network, self.window, self.tree = network, window, Tree()
        self.layers: dict[tuple[int, int], Tensor] = {}
        """By layer, and 0 for keys or 1 for values: [room, heads, width]."""

    @property
    def is_full(self) -> bool:
        return sum(kept[: len(self.tree)].nbytes for kept in self.layers.values()) > KEPT_BYTES

    def _kept(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Stores those of the newest nodes, and returns all."""
        end = len(self.tree)
        for kind, new in enumerate((key[0].transpose(0, 1), value[0].transpose(0, 1))):
            kept = self.layers.get((layer, kind), new[:0])
            if len(kept) < end:
                self.layers[layer, kind] = new.new_empty(max(2 * end, 2048), *new.shape[1:])
                self.layers[layer, kind][: len(kept)] = kept
            self.layers[layer, kind][end - len(new) : end] = new
        return [self.layers[layer, kind] for kind in (0, 1)]

    def fill(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        """Reads what is new in them, and returns the nodes of each."""
        found: dict[int, np.ndarray] = {}
        paths, first, order = [], len(self.tree), sorted(range(len(sequences)), key=sequences.__getitem__)
        for row in order:
            found[row] = self.tree.path(sequences[row])
            paths.append(found[row])
            if len(self.tree) - first > (0 if row == order[-1] else CHUNK.get(self.network.device.type, 512)):
                self._read_new(first, paths)
                paths, first = [], len(self.tree)
        return [found[row] for row in range(len(sequences))]

    def _read_new(self, first: int, paths: list[np.ndarray]) -> None:
        tokens, positions, nodes, visible = self.tree.since(first, paths, self.network.device)
        among = _among(visible, self.network.dtype)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            key, value = (kept[nodes].transpose(0, 1)[None] for kept in self._kept(layer, key, value))
            return among(layer, query, key, value, scale)

        _read(self.network, tokens, positions.clamp(max=self.window - 1), attend)

    def step(self, tokens: Tensor, positions: Tensor, nodes: Tensor) -> Tensor:
        """Reads one more token a row. `nodes` [rows, room] has those before `positions`, and gets the new."""
        rows = torch.arange(len(tokens), device=tokens.device)
        parents = nodes[rows, positions - 1].where(positions > 0, -1)
        new = map(self.tree.add, parents.tolist(), tokens.tolist(), positions.tolist())
        nodes[rows, positions] = nodes.new_tensor(list(new))
        seen = nodes[:, : int(positions.max()) + 1]
        visible = torch.arange(seen.shape[1], device=rows.device) <= positions[:, None]
        among, flat = (
            _among(visible[:, None, None], self.network.dtype),
            seen.where(visible, seen[:, :1]).flatten(),
        )

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            gathered = (kept.index_select(0, flat) for kept in self._kept(layer, key, value))
            key, value = (each.unflatten(0, seen.shape).transpose(1, 2) for each in gathered)
            # The heads that share keys stand where a row's tokens would, so that no key is copied for them.
            grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
            return among(layer, grouped, key, value, scale).flatten(1, 2).transpose(0, 1)[None]

        return _read(self.network, tokens, positions.clamp(max=self.window - 1), attend)
