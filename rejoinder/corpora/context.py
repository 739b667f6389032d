"""What a reply answers.

Rows point into one pool of turns, so a turn that many rows share is stored once and encoded once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.corpora.dialogue import CHOOSE
from rejoinder.corpora.utterances import Utterances
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.runtime.devices import indices_on

ABSENT = -1
PART_TOKENS = 100_000


@dataclass(frozen=True)
class Context:
    pool: Utterances
    history: Tensor
    """[rows, slots] indices into the pool. The last slot is the latest turn; unused slots are ABSENT."""
    speakers: Tensor
    """[rows, slots]: 0 for a turn by whoever replies now, 1 for anyone else's."""
    label: Tensor
    """[rows]: the label that the reply should have, or ABSENT."""
    turn: Tensor
    """[rows]: how many turns came before the reply."""
    brief: Tensor | None = None
    """[rows]: the index in the pool of what only the one who replies was told, or ABSENT."""

    @classmethod
    def of(
        cls, histories: Sequence[Sequence[str]], vocabulary: Vocabulary, device: torch.device | str = "cpu"
    ) -> "Context":
        """From the texts of turns by two alternating speakers."""
        turn = torch.tensor([len(history) for history in histories], device=device, dtype=torch.long)
        ago = torch.arange(max(1, max(map(len, histories), default=0)), 0, -1, device=device)
        history = torch.where(ago <= turn[:, None], turn.cumsum(0)[:, None] - ago, ABSENT)
        pool = vocabulary.encode(chain.from_iterable(histories), device)
        return cls(pool, history, (ago % 2).expand_as(history), torch.full_like(turn, ABSENT), turn)

    @classmethod
    def after(cls, turns: Utterances) -> "Context":
        """Each of `turns` alone, as the opener of a dialogue."""
        history = torch.arange(len(turns), device=turns.tokens.device)[:, None]
        ones = torch.ones_like(turns.lengths)
        return cls(turns, history, ones[:, None], ones * ABSENT, ones)

    @classmethod
    def cat(cls, parts: Sequence["Context"]) -> "Context":
        slots = max(part.slots for part in parts)
        histories, briefs, offset = [], [], 0
        for part in parts:
            histories.append(torch.where(part.history == ABSENT, ABSENT, part.history + offset))
            briefs.append(torch.where(part.brief_index == ABSENT, ABSENT, part.brief_index + offset))
            offset += len(part.pool)
        return cls(
            Utterances.cat([part.pool for part in parts]),
            torch.cat([F.pad(h, (slots - h.shape[1], 0), value=ABSENT) for h in histories]),
            torch.cat([F.pad(part.speakers, (slots - part.slots, 0)) for part in parts]),
            torch.cat([part.label for part in parts]),
            torch.cat([part.turn for part in parts]),
            None if all(part.brief is None for part in parts) else torch.cat(briefs),
        )

    def __len__(self) -> int:
        return len(self.turn)

    def __getitem__(self, rows: Tensor | slice) -> "Context":
        return Context(self.pool, *(tensor[rows] for tensor in self._by_row()))

    def _by_row(self) -> list[Tensor]:
        return [
            self.history,
            self.speakers,
            self.label,
            self.turn,
            *([] if self.brief is None else [self.brief]),
        ]

    @property
    def brief_index(self) -> Tensor:
        return torch.full_like(self.turn, ABSENT) if self.brief is None else self.brief

    @property
    def slots(self) -> int:
        return self.history.shape[1]

    @property
    def device(self) -> torch.device:
        return self.turn.device

    def to(self, device: torch.device | str) -> "Context":
        return Context(self.pool.to(device), *(tensor.to(device) for tensor in self._by_row()))

    def tensors(self) -> list[Tensor]:
        """All that a network can read of it."""
        return [self.pool.tokens, self.pool.lengths, *self._by_row()]

    def clone(self) -> "Context":
        return Context(self.pool.clone(), *(tensor.clone() for tensor in self._by_row()))

    def repeat(self, times: int) -> "Context":
        """Each row `times` times in a row."""
        return self[torch.arange(len(self), device=self.device).repeat_interleave(times)]

    def asking(self, label: Tensor | int) -> "Context":
        return replace(self, label=torch.as_tensor(label, device=self.device).expand(len(self)))

    def recent(self, turns: int) -> "Context":
        """Only the last `turns` turns, and a pool of only those."""
        history = self.history[:, -turns:]
        slots = (
            (history if self.brief is None else torch.cat([history, self.brief[:, None]], 1)).cpu().numpy()
        )
        used = np.unique(slots[slots != ABSENT])
        places, kept = indices_on(
            self.device, np.where(slots == ABSENT, ABSENT, used.searchsorted(slots)), used
        )
        history, brief = (places, None) if self.brief is None else (places[:, :-1], places[:, -1])
        return Context(
            self.pool[kept].trimmed(), history, self.speakers[:, -turns:], self.label, self.turn, brief
        )

    def shared(self) -> "Context":
        """The same, with equal turns stored once."""
        places: dict[tuple[bytes, str | None], int] = {}
        keys = zip(self.pool.keys(), self.pool.given_texts(), strict=True)
        which = self.history.new_tensor(
            [*(places.setdefault(key, index) for index, key in enumerate(keys)), ABSENT]
        )
        brief = None if self.brief is None else which[self.brief]
        return replace(self, history=which[self.history], brief=brief).recent(self.slots)

    def briefed(self, briefs: Utterances) -> "Context":
        """With a brief for each row. An empty one is none."""
        index = len(self.pool) + torch.arange(len(self), device=self.device)
        pool = Utterances.cat([self.pool, briefs])
        return replace(self, pool=pool, brief=index.masked_fill(briefs.lengths <= 1, ABSENT))

    def seated(self, waits: Tensor, seats: int) -> "Context":
        """For the one, of `seats` speakers in rotation, who speaks after `waits` [rows] more turns."""
        ago = torch.arange(self.slots, 0, -1, device=self.device)
        return replace(self, speakers=((ago + waits[:, None]) % seats != 0).long())

    def brief_first(self) -> "Context":
        """For a network that reads only turns: each brief becomes its reader's own first turn."""
        if self.brief is None:
            return self
        history, speakers = F.pad(self.history, (1, 0), value=ABSENT), F.pad(self.speakers, (1, 0))
        slot = (self.history == ABSENT).sum(1, keepdim=True)
        history, speakers = history.scatter(1, slot, self.brief[:, None]), speakers.scatter(1, slot, 0)
        return Context(self.pool, history, speakers, self.label, self.turn)

    def choosing(self, vocabulary: Vocabulary) -> "Context":
        """Once the talk is over: the context whose reply is the same speaker's private choice."""
        return Context(
            Utterances.cat([self.pool, vocabulary.encode(CHOOSE, self.device)]),
            F.pad(self.history, (0, 1), value=len(self.pool)),
            F.pad(self.speakers, (0, 1), value=1),
            torch.full_like(self.label, ABSENT),
            self.turn + 1,
            self.brief,
        )

    def converted(self, source: Vocabulary, target: Vocabulary) -> "Context":
        """The same turns, in the ids of `target` and no longer those of `source`."""
        if source is target:
            return self
        used = self.recent(self.slots)
        return replace(used, pool=target.convert(used.pool, source))

    def parts(self, rows: int, replies: Utterances | None = None) -> list[slice]:
        """Slices of at most so many rows, and of few enough tokens for a network to read at once."""

        def halved(start: int, stop: int) -> list[slice]:
            if stop - start > 1 and tokens(slice(start, stop)) > PART_TOKENS:
                return halved(start, (start + stop) // 2) + halved((start + stop) // 2, stop)
            return [slice(start, stop)]

        def tokens(part: slice) -> int:
            read = self.pool.lengths[self.history[part][self.history[part] != ABSENT].unique()].sum()
            return int(read if replies is None else read + replies.lengths[part].sum())

        return [p for start in range(0, len(self), rows) for p in halved(start, min(start + rows, len(self)))]

    def said(self, index: Tensor) -> Utterances:
        """The pool's turns at `index` [n], with an empty turn for ABSENT."""
        return self.pool.and_empty()[index]

    def last(self) -> Utterances:
        """Each row's latest turn."""
        return self.said(self.history[:, -1]).trimmed()

    def own_slot(self) -> tuple[Tensor, Tensor]:
        """The slot of the replying speaker's previous turn, and whether there is one; each [rows]."""
        own = (self.speakers == 0) & (self.history != ABSENT)
        return (own * torch.arange(1, self.slots + 1, device=self.device)).argmax(1), own.any(1)

    def then(self, replies: Utterances) -> "Context":
        """The other speaker's context, once each row has made its reply. It has no brief."""
        new = len(self.pool) + torch.arange(len(self), device=self.device)
        return Context(
            Utterances.cat([self.pool, replies]),
            torch.cat([self.history, new[:, None]], 1),
            F.pad(1 - self.speakers, (0, 1), value=1),
            torch.full_like(self.label, ABSENT),
            self.turn + 1,
        )

    def texts(self, vocabulary: Vocabulary) -> list[list[str]]:
        """Each row's turns, oldest first."""
        used = self.recent(self.slots)
        texts = vocabulary.texts(used.pool)
        return [[texts[index] for index in row if index != ABSENT] for row in used.history.tolist()]

    def briefs(self, vocabulary: Vocabulary) -> list[str]:
        """Each row's brief, or "" for a row without one."""
        return [""] * len(self) if self.brief is None else vocabulary.texts(self.said(self.brief))
