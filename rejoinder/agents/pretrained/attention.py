"""Attention over a tree of tokens, so that whatever several sequences begin with is read only once.

transformers lets a model's attention be replaced. Ours gets each layer's queries, keys and values for a flat
row of tokens, and knows which of them each token may see. All else is the model's own code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents import kernels
from rejoinder.agents.kernels import threads_for

NAME = "rejoinder"
CHUNK = {"cpu": 512, "cuda": 4096}
"""About so many new tokens go through the network at once, since attention among them is quadratic."""
KEPT_BYTES = 512 << 20
"""A cache that has grown beyond this is not used for new prompts."""

FEW_SCORES = 1 << 20

Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]
"""From a layer's number, its queries, keys and values [1, heads, tokens, width], and its scale."""


@dataclass
class Reading:
    """One pass over a row of tokens. transformers hands it on to every layer."""

    attend: Attend
    below: Tensor | None = None
    """[1, tokens, width]: what enters the lowest adapted layer. It is used if given, and else recorded."""


def use_tree_attention(network: Any, adapted: int, only_adapted: bool = False) -> Any:
    """Changes `network`, whose top `adapted` layers learn. With `only_adapted` it loses the others."""
    from transformers import AttentionInterface

    def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> Any:
        return given["reading"].attend(module.layer_idx, query, key, value, given.get("scaling")).transpose(
            1, 2
        ), None

    def enter(layer: Any, inputs: tuple[Any, ...], given: dict[str, Any]) -> Any:
        if given["reading"].below is None:
            given["reading"].below = inputs[0]
        return (given["reading"].below, *inputs[1:]), given

    AttentionInterface.register(NAME, attention)
    network.config._attn_implementation, count = NAME, network.config.get_text_config().num_hidden_layers
    layers = next(
        part for part in network.modules() if isinstance(part, nn.ModuleList) and len(part) == count
    )
    layers[-adapted].register_forward_pre_hook(enter, with_kwargs=True)
    if only_adapted:
        del layers[:-adapted]
    return network


def _read(network: Any, tokens: Tensor, positions: Tensor, reading: Reading) -> Tensor:
    """[tokens, width]: the last layer's states."""
    given = {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        "use_cache": False,
        "reading": reading,
    }
    return network.base_model(**given).last_hidden_state[0]


class Tree:
    """Tokens, numbered in order of arrival, each with the one before it as its parent."""

    def __init__(self) -> None:
        self.children: dict[tuple[int, int], int] = {}
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.firsts: list[int] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, depth: int) -> int:
        """A token that is read a second time is a new node, whose children are found under the first."""
        self.firsts.append(self.children.setdefault((self.firsts[parent] if depth else -1, token), len(self)))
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
        if chunk and count + len(sequences[row]) - shared > size // 2 + 4 * shared:
            yield chunk
            chunk, count, shared = [], 0, 0
        chunk.append(row)
        count += len(sequences[row]) - shared
    if chunk:
        yield chunk


def last_states(
    network: Any,
    sequences: Sequence[list[int]],
    counts: Sequence[int],
    window: int,
    known: "Cache | None" = None,
    top: Any = None,
) -> Tensor:
    """[sum(counts), width]: the states at the last `counts` tokens of each sequence, with gradients.

    Where the `known` cache has read the same tokens, the layers below the adapter are not run again: `top`
    is the network without them.
    """
    device, states, offset = network.device, [], 0
    places: dict[int, np.ndarray] = {}
    for rows in _chunks(sequences, CHUNK.get(device.type, 512)):
        tree = Tree()
        paths = [tree.path(sequences[row]) for row in rows]
        tokens, positions, _, visible = tree.since(0, paths, device)
        below = None if known is None else known.below_adapter(tree)
        reading = Reading(partial(_among, _bias(visible, network.dtype)), below)
        states.append(
            _read(network if below is None else top, tokens, positions.clamp(max=window - 1), reading)
        )
        places |= {row: offset + path[-counts[row] :] for row, path in zip(rows, paths, strict=True)}
        offset += len(tree)
    return torch.cat(states)[np.concatenate([places[row] for row in range(len(sequences))])]


def _bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _among(
    bias: Tensor, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    if not query.is_cpu or bias.numel() > FEW_SCORES:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=True)
    # At these sizes two products take under half the time of a CPU's fused attention.
    grouped = (query * (scale or query.shape[-1] ** -0.5)).reshape(*key.shape[:2], -1, query.shape[-1])
    scores = (grouped @ key.mT).view(*query.shape[:3], -1).add_(bias).softmax(-1)
    return (scores.view(*grouped.shape[:3], -1) @ value).view(*query.shape[:3], -1)


class Cache:
    """The keys and values of every token read so far, found by the tokens before it. So the replies to one
    prompt share it, and a speaker's next turn reads only what has been said since its last."""

    def __init__(self, network: Any, window: int) -> None:
        self.network, self.window, self.tree = network, window, Tree()
        self.kept: dict[object, Tensor] = {}
        """[heads, room, width] each: every layer's keys and values, and the states "below" the adapter."""

    @property
    def is_full(self) -> bool:
        return sum(kept[:, : len(self.tree)].nbytes for kept in self.kept.values()) > KEPT_BYTES

    def _keep(self, name: object, new: Tensor) -> Tensor:
        """Stores those of the newest nodes, and returns all."""
        end, kept = len(self.tree), self.kept.get(name, new[:, :0])
        if kept.shape[1] < end:
            self.kept[name] = new.new_empty(len(new), max(3 * end // 2, 4096), new.shape[2])
            self.kept[name][:, : kept.shape[1]] = kept
        self.kept[name][:, end - new.shape[1] : end] = new
        return self.kept[name]

    def _read(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        def keeping(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            return attend(
                layer,
                query,
                self._keep((layer, "keys"), key[0]),
                self._keep((layer, "values"), value[0]),
                scale,
            )

        states = _read(
            self.network, tokens, positions.clamp(max=self.window - 1), reading := Reading(keeping)
        )
        assert reading.below is not None
        self._keep("below", reading.below)
        return states

    def below_adapter(self, tree: Tree) -> Tensor | None:
        """`Reading.below` for the nodes of another tree, if all of them have been read here."""
        own = {-1: -1}
        for (parent, token), node in tree.children.items():
            if (found := self.tree.children.get((own[parent], token))) is None:
                return None
            own[node] = found
        return self.kept["below"][:, list(own.values())[1:]].clone()

    def fill(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        """Reads what is new in them, and returns the nodes of each."""
        found: dict[int, np.ndarray] = {}
        paths, first, order = [], len(self.tree), sorted(range(len(sequences)), key=sequences.__getitem__)
        for row in order:
            found[row] = self.tree.path(sequences[row])
            paths.append(found[row])
            if len(self.tree) - first > (
                0 if row == order[-1] else CHUNK.get(self.network.device.type, 512) // 2
            ):
                self._read_new(first, paths)
                paths, first = [], len(self.tree)
        return [found[row] for row in range(len(sequences))]

    def _read_new(self, first: int, paths: list[np.ndarray]) -> None:
        tokens, positions, nodes, visible = self.tree.since(first, paths, self.network.device)
        bias = _bias(visible, self.network.dtype)

        def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
            return _among(bias, layer, query, _rows(keys, nodes)[None], _rows(values, nodes)[None], scale)

        self._read(tokens, positions, attend)

    def step(self, tokens: Tensor, positions: Tensor, nodes: Tensor) -> Tensor:
        """Reads one more token a row. `nodes` [rows, room] has those before `positions`, and gets the new."""
        rows = torch.arange(len(tokens), device=tokens.device)
        parents = nodes[rows, positions - 1].where(positions > 0, -1)
        # Rows that have said the same so far are read once.
        distinct, which = torch.stack([parents, tokens, positions], 1).unique(dim=0, return_inverse=True)
        nodes[rows, positions] = nodes.new_tensor([self.tree.add(*node) for node in distinct.tolist()])[which]
        rows = rows.new_empty(len(distinct)).scatter_(0, which, rows)
        seen, positions = nodes[rows, : int(positions.max()) + 1], positions[rows]
        return self._read(tokens[rows], positions, along_paths(seen, positions + 1, len(self.tree)))[which]


def along_paths(nodes: Tensor, counts: Tensor, known: int) -> Attend:
    """For one token a row, which sees the first `counts` of its `nodes`. The cache holds `known` nodes."""
    visible = torch.arange(nodes.shape[1], device=nodes.device) < counts[:, None]
    nodes, counts = nodes.where(visible, nodes[:, :1]), visible.sum(1)
    if nodes.is_cpu and not (counts.all() and 0 <= nodes.min() <= nodes.max() < known):
        raise IndexError("This state does not belong to the model's cache.")

    def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        _, heads, rows, width = query.shape
        fits = (rows, width, heads % len(keys)) == (len(nodes), keys.shape[2], 0)
        fits &= keys.shape[:2] == values.shape[:2] and known <= keys.shape[1]
        if fits and all(kernels.applies("attention", part, True) for part in (query, keys, values)):
            out, threads = values.new_empty(heads, rows, values.shape[2]), threads_for(nodes.numel() * width)
            factor = np.float32(scale or width**-0.5)
            kernels.attention.attend(threads, query[0], keys, values, nodes, counts, factor, out)
            return out[None]
        # The heads that share keys stand where a row's tokens would, so that no key is copied for them.
        grouped = query[0].unflatten(0, (len(keys), -1)).transpose(1, 2)
        key, value = (_rows(kept, nodes.flatten()).unflatten(1, nodes.shape) for kept in (keys, values))
        mixed = _among(_bias(visible[:, None], values.dtype), layer, grouped, key, value, scale)
        return mixed.transpose(1, 2).flatten(0, 1)[None]

    return attend


def _rows(kept: Tensor, nodes: Tensor) -> Tensor:
    """kept[:, nodes], by the quickest way: as rows of one table."""
    heads, room, width = kept.shape
    places = nodes + room * torch.arange(heads, device=nodes.device)[:, None]
    return kept.view(-1, width).index_select(0, places.flatten()).view(heads, -1, width)
