"""Reading sequences so that whatever several of them begin with is read once.

A node is one token after one prefix. The linear layers see each new node once, in a flat row. Attention sees
them in groups: a sequence's new nodes, which are its last few, against all its nodes.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.runtime.devices import indices_on

KEPT_NODES = 400_000
"""A cache that has grown beyond this is not used for new contexts."""
SPARE_SCORES = 60_000
"""A CPU splits a batch of groups once that saves about so many scores of padding."""


def prefix_hashes(codes: np.ndarray) -> np.ndarray:
    """[rows, width] -> the same: 64 bits for each prefix, from SplitMix64 of each code and its position."""
    mixed = (codes.astype(np.uint64) << np.uint64(20)) + np.arange(1, codes.shape[1] + 1, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))).cumsum(1)


@dataclass(frozen=True)
class Groups:
    """Which nodes each new node attends to, as a few padded batches."""

    queries: Tensor
    """Indices among the new nodes, batch after batch."""
    keys: Tensor
    """Nodes, batch after batch."""
    biases: list[Tensor]
    """For each batch, [groups, queries, keys]."""
    places: Tensor | None
    """[new nodes]: where each is among `queries`; None if they are the same."""

    @classmethod
    def of(
        cls, nodes: np.ndarray, lengths: np.ndarray, counts: np.ndarray, first: int, device: torch.device
    ) -> "Groups":
        """The last `counts` of each row's `lengths` `nodes` are new, and are numbered from `first`."""
        queries, keys, biases = [], [], []
        for rows in _batches(counts, lengths, device.type == "cpu"):
            ends, seen = lengths[rows, None], np.arange(lengths[rows].max())
            at = np.minimum(ends - counts[rows, None] + np.arange(counts[rows].max()), ends - 1)
            queries.append((nodes[rows[:, None], at] - first).ravel())
            keys.append(nodes[rows, : len(seen)].ravel())
            biases.append(bias_of(torch.from_numpy(seen <= at[:, :, None]).to(device)))
        asked = np.concatenate(queries)
        *indices, places = indices_on(
            device, asked, np.concatenate(keys), np.unique(asked, return_index=True)[1]
        )
        return cls(indices[0], indices[1], biases, places)

    def attend(self, queries: Tensor, memory: Tensor) -> Tensor:
        """`queries` is [new nodes, heads, width], and `memory` [nodes, 2 * width] the keys and values that
        all heads share (Shazeer 2019). Returns [new nodes, heads * width]."""
        heads, width = queries.shape[1:]
        asked = queries if self.places is None else queries.index_select(0, self.queries)
        parts = zip(
            asked.split([bias.shape[0] * bias.shape[1] for bias in self.biases]),
            memory.index_select(0, self.keys).split([bias.shape[0] * bias.shape[2] for bias in self.biases]),
            self.biases,
            strict=True,
        )
        found = []
        for query, pairs, bias in parts:
            key, value = pairs.view(len(bias), -1, 2 * width).split(width, 2)
            scores = (query.reshape(len(bias), -1, width) @ key.mT).view(*bias.shape[:2], heads, -1)
            weights = scores.add_(bias[:, :, None]).softmax(3).flatten(1, 2)
            found.append((weights @ value).view(-1, heads * width))
        return found[0] if self.places is None else torch.cat(found).index_select(0, self.places)


def bias_of(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


def _batches(counts: np.ndarray, lengths: np.ndarray, split: bool) -> list[np.ndarray]:
    """The rows that have new nodes, with those of like sizes together."""

    def padded(rows: np.ndarray) -> int:
        return len(rows) * counts[rows].max() * lengths[rows].max()

    def halved(rows: np.ndarray) -> list[np.ndarray]:
        if len(rows) > 1 and split and padded(rows) > SPARE_SCORES // 4:
            cuts = (
                np.array_split(rows[sizes[rows].argsort(kind="stable")], 2) for sizes in (counts, lengths)
            )
            low, high = min(cuts, key=lambda halves: sum(map(padded, halves)))
            if padded(rows) - padded(low) - padded(high) > SPARE_SCORES // 4:
                return halved(low) + halved(high)
        return [rows]

    return halved(np.flatnonzero(counts))


class Cache:
    """What each layer has made of the nodes read so far. With gradients it serves for one reading only."""

    def __init__(self) -> None:
        self.size = 0
        self.hashes, self.nodes = np.zeros(1, np.uint64), np.zeros(1, np.int64)
        """Sorted by hash."""
        self.kept: dict[object, Tensor] = {}

    def add(self, codes: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nodes of `codes` [rows, width], and a mask of the places at which the new ones are to be read.
        Those are numbered in the order of the mask."""
        inside = np.arange(codes.shape[1]) < lengths[:, None]
        hashes, firsts, which = np.unique(
            prefix_hashes(codes)[inside], return_index=True, return_inverse=True
        )
        places = self.hashes.searchsorted(hashes)
        nearest = places.clip(max=len(self.hashes) - 1)
        found, new = self.nodes[nearest], np.flatnonzero(self.hashes[nearest] != hashes)
        found[new[firsts[new].argsort()]] = self.size + np.arange(len(new))
        self.hashes = np.insert(self.hashes, places[new], hashes[new])
        self.nodes, self.size = np.insert(self.nodes, places[new], found[new]), self.size + len(new)
        nodes, fresh = np.zeros_like(codes), np.zeros_like(inside)
        nodes[inside] = found[which]
        fresh.ravel()[np.flatnonzero(inside)[firsts[new]]] = True
        return nodes, fresh

    def keep(self, name: object, new: Tensor) -> Tensor:
        """Stores the rows of the newest nodes, and returns those of all."""
        kept = self.kept.setdefault(name, new)
        if kept is not new:
            if len(kept) < self.size:
                kept = self.kept[name] = F.pad(kept, (0, 0, 0, 2 * self.size - len(kept)))
            kept[self.size - len(new) : self.size] = new
        return kept
