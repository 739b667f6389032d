"""What the rewards that ask another model share: a limit on their batches, and a limit on what it reads."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rejoinder.agents.partners import as_messages
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Reward


class Exchange(NamedTuple):
    """One row as text."""

    chat: tuple[tuple[str, str], ...]
    """Each turn's role and text, with whoever replies as the assistant."""
    reply: str


class ModelReward(Reward):
    """A built-in reward that asks a model which the user names. None is loaded before `prepare`."""

    range: ClassVar[str]
    """Its bounds in words, for the list of rewards."""
    source: str
    """A digest of what its options name, by which a resumed run notices a change."""


class ExchangeReward(ModelReward):
    """Scores each distinct exchange once."""

    turns: int

    @abstractmethod
    def scores(self, exchanges: list[Exchange], device: torch.device) -> list[float]: ...

    def __call__(self, context: Context, replies: Utterances) -> Tensor:
        chats = map(tuple, as_messages(context.recent(self.turns), self.vocabulary))
        rows = list(map(Exchange, chats, self.vocabulary.texts(replies)))
        distinct = list(dict.fromkeys(rows))
        # In bfloat16, a row's score would depend on the rows beside it.
        with torch.autocast(context.device.type, enabled=False):
            scores = dict(zip(distinct, self.scores(distinct, context.device), strict=True))
        return torch.tensor([scores[row] for row in rows], device=context.device)


Encoded = dict[str, list[int]]
"""A network's inputs for one row, such as "input_ids"."""


def window_of(network: Any, tokeniser: Any) -> int:
    """The most tokens that the network can read."""
    positions = getattr(network.config.get_text_config(), "max_position_embeddings", None) or -1
    return min(limit for limit in (positions, tokeniser.model_max_length) if limit > 0)


def fitted(exchange: Exchange, encode: Callable[[Exchange], Encoded], window: int, name: str) -> Encoded:
    """Within `window`: the oldest turns go first, then the start of the last turn or the end of the reply."""
    chat, reply = exchange
    while len((encoded := encode(Exchange(chat, reply)))["input_ids"]) > window:
        role, last = chat[0] if chat else ("user", "")
        if len(chat) > 1:
            chat = chat[1:]
        elif len(last) > len(reply):
            chat = ((role, last[len(last) // 8 + 1 :]),)
        elif reply:
            reply = reply[: len(reply) * 7 // 8]
        else:
            raise RejoinderError(f"{name} reads {window} tokens, and its instructions alone take more.")
    return encoded


def in_batches(rows: Sequence[Encoded], size: int, score: Callable[[list[Encoded]], Tensor]) -> list[float]:
    """Rows of like length go together, so that little is spent on padding."""
    order, scores = sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"])), dict[int, float]()
    for start in range(0, len(rows), size):
        batch = order[start : start + size]
        scores.update(zip(batch, score([rows[row] for row in batch]).tolist(), strict=True))
    return [scores[row] for row in range(len(rows))]


def padded(rows: Sequence[Encoded], pad: int, device: torch.device) -> dict[str, Tensor]:
    """On the right, where padding moves no token's position, whatever the architecture."""
    width = max(len(row["input_ids"]) for row in rows)
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    return {
        key: torch.tensor(
            [row[key] + [pad * (key == "input_ids")] * (width - len(row[key])) for row in rows], device=device
        )
        for key in rows[0]
    }
