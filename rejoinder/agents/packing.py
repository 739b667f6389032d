"""Sequences laid out time step by time step, longest first, so that no matrix product sees padding."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Packing:
    def __init__(self, lengths: Tensor) -> None:
        """`lengths` [rows] are all at least 1."""
        self.lengths = lengths
        self.ranked, self.order = lengths.sort(descending=True, stable=True)
        alive = torch.arange(int(self.ranked[0]), device=lengths.device)[:, None] < self.ranked
        self.time, rank = alive.nonzero(as_tuple=True)
        self.row, sizes = self.order[rank], alive.sum(1)
        self.starts = sizes.cumsum(0) - sizes
        """Where each time step's tokens begin."""
        self.sizes: list[int] = sizes.tolist()
        """How many rows reach each time step."""

    def pack(self, padded: Tensor) -> Tensor:
        """[rows, width, ...] -> [tokens, ...]"""
        return padded[self.row, self.time]

    def unpack(self, packed: Tensor, width: int) -> Tensor:
        """[tokens, ...] -> [rows, width, ...], with zeros for padding."""
        rows, rest = len(self.lengths), packed.shape[1:]
        padded = packed.new_zeros(rows * width, *rest).index_copy_(0, self.row * width + self.time, packed)
        return padded.view(rows, width, *rest)

    def spread(self, per_row: Tensor) -> Tensor:
        """[rows, width] -> [tokens, width]: each token gets its row's vector."""
        return per_row.index_select(0, self.row)

    def by_row(self) -> Tensor:
        """[tokens]: the packed positions of row 0's tokens in order, then row 1's, and so on."""
        return self.row.argsort(stable=True)

    def maximum(self, packed: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        return F.embedding_bag(self.by_row(), packed, self.lengths.cumsum(0) - self.lengths, mode="max")
