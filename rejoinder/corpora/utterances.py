"""A batch of turns: their ids in one vocabulary and, where somebody wrote them, their text."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PAD, UNKNOWN, START, END = range(4)
"""Every vocabulary reserves these ids."""

TURN_LIMIT = 512
"""Models read at most this many tokens of one turn, counting the end token."""


@dataclass(frozen=True)
class Utterances:
    tokens: Tensor
    """[rows, width] int64. A finished utterance ends in END; one cut off at the length cap does not."""
    lengths: Tensor
    """[rows], counting END. Whatever lies beyond is ignored."""
    written: np.ndarray | None = None
    """[rows] objects: the text that each row was made from, or None for a row that a policy sampled."""

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]], device: torch.device | str = "cpu") -> "Utterances":
        """Finished utterances, from their ids."""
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
        both = cls(torch.cat([p.fit(width).tokens for p in parts]), torch.cat([p.lengths for p in parts]))
        if all(part.written is None for part in parts):
            return both
        return both.with_text([text for part in parts for text in part.given_texts()])

    def with_text(self, texts: Sequence[str | None]) -> "Utterances":
        return Utterances(self.tokens, self.lengths, np.array(texts, dtype=object))

    def given_texts(self) -> list[str | None]:
        return [None] * len(self) if self.written is None else self.written.tolist()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Tensor | slice) -> "Utterances":
        if self.written is None:
            return Utterances(self.tokens[rows], self.lengths[rows])
        written = self.written[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        return Utterances(self.tokens[rows], self.lengths[rows], written)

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
        """Padded or cut off to `width` tokens. A row that is cut off no longer says what was written."""
        written = self.written
        if written is not None and width < self.width:
            written = written.copy()
            written[self.lengths.cpu().numpy() > width] = None
        return Utterances(F.pad(self.tokens, (0, width - self.width)), self.lengths.clamp(max=width), written)

    def and_empty(self) -> "Utterances":
        """With an empty utterance added at the end."""
        tokens, lengths = F.pad(self.tokens, (0, 0, 0, 1), value=END), F.pad(self.lengths, (0, 1), value=1)
        return Utterances(tokens, lengths, None if self.written is None else np.append(self.written, [""]))

    def trimmed(self) -> "Utterances":
        return self.fit(max(1, int(self.lengths.max())) if len(self) else 1)

    def to(self, device: torch.device | str) -> "Utterances":
        return Utterances(self.tokens.to(device), self.lengths.to(device), self.written)

    def clone(self) -> "Utterances":
        return Utterances(self.tokens.clone(), self.lengths.clone(), copy(self.written))

    def keys(self) -> list[bytes]:
        """For each row, a value that is equal for equal ids."""
        rows = zip(self.tokens.cpu().numpy(), self.lengths.tolist(), strict=True)
        return [row[:size].tobytes() for row, size in rows]

    def ids(self) -> list[list[int]]:
        """Each row's ids, without END."""
        sizes = (self.lengths - self.ended.long()).tolist()
        return [row[:size] for row, size in zip(self.tokens.tolist(), sizes, strict=True)]
