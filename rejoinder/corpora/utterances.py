"""A batch of token sequences. Ids are padded, which is cheap; networks pack them before multiplying."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PAD, UNKNOWN, START, END = range(4)

TURN_LIMIT = 512
"""Models read at most this many tokens of one turn, counting the end token."""


@dataclass(frozen=True)
class Utterances:
    tokens: Tensor
    """[rows, width] int64. A finished utterance ends in END; one cut off at the length cap does not."""
    lengths: Tensor
    """[rows], counting END. Whatever lies beyond is ignored."""

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]], device: torch.device | str = "cpu") -> "Utterances":
        """Finished utterances, from their words' ids."""
        ended = [[*row[: TURN_LIMIT - 1], END] for row in rows]
        lengths = np.array([len(row) for row in ended], dtype=np.int64)
        tokens = np.full((len(ended), lengths.max(initial=1)), PAD, dtype=np.int64)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = list(chain.from_iterable(ended))
        return cls(torch.from_numpy(tokens), torch.from_numpy(lengths)).to(device)

    @classmethod
    def blank(cls, rows: int, width: int, device: torch.device) -> "Utterances":
        """Room for replies that have not begun."""
        tokens = torch.full((rows, width), PAD, device=device)
        return cls(tokens, tokens.new_zeros(rows))

    @classmethod
    def cat(cls, parts: Sequence["Utterances"]) -> "Utterances":
        width = max(part.width for part in parts)
        return cls(torch.cat([p.fit(width).tokens for p in parts]), torch.cat([p.lengths for p in parts]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Tensor | slice) -> "Utterances":
        return Utterances(self.tokens[rows], self.lengths[rows])

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    @property
    def mask(self) -> Tensor:
        """[rows, width], true within each utterance."""
        return torch.arange(self.width, device=self.tokens.device) < self.lengths[:, None]

    @property
    def ended(self) -> Tensor:
        """[rows], true where the last token is END."""
        return ((self.tokens == END) & self.mask).any(1)

    def fit(self, width: int) -> "Utterances":
        """Padded or cut off to `width` tokens."""
        return Utterances(F.pad(self.tokens, (0, width - self.width)), self.lengths.clamp(max=width))

    def and_empty(self) -> "Utterances":
        """With an empty utterance added at the end."""
        return Utterances(F.pad(self.tokens, (0, 0, 0, 1), value=END), F.pad(self.lengths, (0, 1), value=1))

    def trimmed(self) -> "Utterances":
        return self.fit(max(1, int(self.lengths.max())) if len(self) else 1)

    def to(self, device: torch.device | str) -> "Utterances":
        return Utterances(self.tokens.to(device), self.lengths.to(device))

    def keys(self) -> list[bytes]:
        """For each row, a value that is equal for equal utterances."""
        rows = zip(self.tokens.cpu().numpy(), self.lengths.tolist(), strict=True)
        return [row[:size].tobytes() for row, size in rows]

    def ids(self) -> list[list[int]]:
        """Each row's ids, without END."""
        sizes = (self.lengths - self.ended.long()).tolist()
        return [row[:size] for row, size in zip(self.tokens.tolist(), sizes, strict=True)]
