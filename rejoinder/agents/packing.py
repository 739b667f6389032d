"""Sequences laid out time step by time step, longest first, so that no matrix product sees padding."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.runtime.devices import indices_on


class Packing:
    def __init__(self, lengths: Tensor) -> None:
        """`lengths` [rows] are at least 1. The indices are made on the CPU, and reach a GPU in one copy."""
        self.lengths, known = lengths, lengths.cpu().numpy()
        order = np.argsort(-known, kind="stable")
        sizes = np.bincount(known)[:0:-1].cumsum()[::-1]
        starts, time = sizes.cumsum() - sizes, np.arange(len(sizes)).repeat(sizes)
        row, firsts = order[np.arange(len(time)) - starts[time]], known.cumsum() - known
        by_row = np.empty_like(row)
        by_row[firsts[row] + time] = np.arange(len(row))
        self.sizes: list[int] = sizes.tolist()
        """How many rows reach each time step; their tokens begin at `starts`."""
        self.order, self.ranked, self.starts, self.time, self.row, self._firsts, self.by_row = indices_on(
            lengths.device, order, known[order], starts, time, row, firsts, by_row
        )
        """`by_row` has the packed positions of row 0's tokens in order, then row 1's, and so on."""

    def pack(self, padded: Tensor) -> Tensor:
        """[rows, width, ...] -> [tokens, ...]"""
        return padded[self.row, self.time]

    def unpack(self, packed: Tensor, width: int) -> Tensor:
        """[tokens, ...] -> [rows, width, ...], with zeros for padding."""
        rows, rest = len(self.lengths), packed.shape[1:]
        places = self.time.add(self.row, alpha=width)
        return packed.new_zeros(rows * width, *rest).index_copy_(0, places, packed).view(rows, width, *rest)

    def spread(self, per_row: Tensor) -> Tensor:
        """[rows, width] -> [tokens, width]: each token gets its row's vector."""
        return per_row.index_select(0, self.row)

    def maximum(self, packed: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        if not packed.is_cpu:
            return F.embedding_bag(self.by_row, packed, self._firsts, mode="max")
        values, rows = packed.detach(), self.row[:, None].expand_as(packed)
        top = values.new_empty(len(self.lengths), values.shape[1])
        top.scatter_reduce_(0, rows, values, "amax", include_self=False)
        if not (packed.requires_grad and torch.is_grad_enabled()):
            return top
        # The mean of the highest values has the same gradient, which is several times quicker to find.
        highest = torch.eq(values, self.spread(top), out=torch.empty_like(values))
        return self.total(packed * highest) / self.total(highest)

    def total(self, packed: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        return packed.new_zeros(len(self.lengths), packed.shape[1]).index_add_(0, self.row, packed)
