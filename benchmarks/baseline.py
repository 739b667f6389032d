"""The textbook HRED in plain PyTorch, which stands in where no peer installs. It imports nothing of ours.

Its softmax is full. It takes the savings that an expert would: a batch's turns are each encoded once, every
RNN gets packed sequences, so that nothing is spent on padding, a shortlist slices the output layer, Adam is
fused, samples come from a running sum, and decoding drops the rows that have ended.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

PAD, UNKNOWN, START, END = range(4)
PRECISIONS = ("float32", "bfloat16", "bfloat16 outside the RNNs")

Turn = list[int]
History = list[Turn]


class Histories(NamedTuple):
    tokens: Tensor
    """[turns, width]: the distinct turns."""
    lengths: Tensor
    """[turns], on the CPU."""
    turns: Tensor
    """[rows], on the CPU: how many of them each row has."""
    slots: Tensor
    """[most turns, rows]: which they are."""


class Memory(NamedTuple):
    condition: Tensor
    """[1, rows, width]"""
    hidden: Tensor
    """[layers, rows, width], with twice the layers for an LSTM."""

    def rows(self, rows: Tensor) -> "Memory":
        return Memory(self.condition[:, rows], self.hidden[:, rows])


class Sampling(NamedTuple):
    temperature: float = 1.0
    shortlist: int = 0
    greedy: bool = False


def padded(turns: Sequence[Turn], device: torch.device) -> Tensor:
    width = max(map(len, turns))
    return torch.tensor([turn + [PAD] * (width - len(turn)) for turn in turns]).to(device)


def unpadded(replies: Tensor) -> list[Turn]:
    return [[token for token in row if token != PAD] for row in replies.tolist()]


class Textbook(nn.Module):
    def __init__(
        self,
        words: int,
        width: int,
        layers: int,
        embedding: int,
        context_turns: int,
        dropout: float = 0.0,
        lstm: bool = False,
    ) -> None:
        super().__init__()
        network = nn.LSTM if lstm else nn.GRU
        self.width, self.context_turns, self.precision = width, context_turns, PRECISIONS[0]
        self.embedding = nn.Embedding(words, embedding)
        nn.init.normal_(self.embedding.weight, std=embedding**-0.5)
        self.widen = nn.Identity() if embedding == width else nn.Linear(embedding, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.encoder, self.decoder = network(width, width, layers), network(width, width, layers)
        self.over_turns = nn.GRU(width, width)
        self.bridge = nn.Linear(width, width * (1 + layers * (1 + lstm)))
        self.readout = nn.Linear(width, embedding)
        self.bias = nn.Parameter(torch.zeros(words))

    @property
    def device(self) -> torch.device:
        return self.bias.device

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision != "float32"):
            yield

    def collate(self, histories: Sequence[History]) -> Histories:
        recent = [history[-self.context_turns :] or [[END]] for history in histories]
        places: dict[tuple[int, ...], int] = {}
        slots = [[places.setdefault(tuple(turn), len(places)) for turn in history] for history in recent]
        turns = list(map(list, places))
        lengths, counts = (torch.tensor([len(item) for item in items]) for items in (turns, recent))
        return Histories(padded(turns, self.device), lengths, counts, padded(slots, self.device).T)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.widen(self.dropout(self.embedding(tokens) * self.embedding.embedding_dim**0.5)).float()

    def _run(
        self, network: nn.RNNBase, inputs: Tensor | PackedSequence, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        # cuDNN computes gradients only in training mode, so dropout is switched on its own.
        network.training, network.dropout = torch.is_grad_enabled(), self.dropout.p * self.training
        paired = isinstance(network, nn.LSTM)
        first = None if hidden is None else hidden.contiguous().chunk(2) if paired else hidden.contiguous()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            outputs, last = network(inputs, first)
        return outputs, (torch.cat(last) if paired else last).float()

    def encode(self, histories: Histories) -> Memory:
        tokens = pack_padded_sequence(histories.tokens.T, histories.lengths, enforce_sorted=False)
        words = PackedSequence(self._embed(tokens.data), *tokens[1:])
        vectors = self._run(self.encoder, words)[1][self.encoder.num_layers - 1]
        grid = self.dropout(vectors)[histories.slots]
        turns = pack_padded_sequence(grid, histories.turns, enforce_sorted=False)
        summary = self._run(self.over_turns, turns)[1][0]
        bridged = self.bridge(self.dropout(summary)).float().unflatten(1, (-1, self.width)).transpose(0, 1)
        return Memory(bridged[:1], bridged[1:].tanh())

    def decode(self, memory: Memory, tokens: Tensor) -> tuple[Tensor, Memory]:
        """[steps, rows] -> [steps, rows, width]"""
        outputs, hidden = self._run(self.decoder, self._embed(tokens) + memory.condition, memory.hidden)
        return outputs.float(), Memory(memory.condition, hidden)

    def logits(self, outputs: Tensor, how: Sampling | None = None, first: Tensor | None = None) -> Tensor:
        """[n, width] -> [n, words]. Under `how`, special tokens are banned, and END where `first` [n]."""
        features = self.readout(self.dropout(outputs))
        if how is None:
            return F.linear(features, self.embedding.weight, self.bias)
        weight, bias = self.embedding.weight, self.bias
        if how.shortlist:
            weight, bias = weight[: END + 1 + how.shortlist], bias[: END + 1 + how.shortlist]
        logits = F.linear(features, weight, bias)
        if how.temperature != 1:
            logits = logits / how.temperature
        logits.detach()[:, :END] = -torch.inf
        if first is not None:
            logits.detach()[:, END].masked_fill_(first, -torch.inf)
        return logits

    def log_probs(self, histories: Histories, replies: Tensor, how: Sampling | None = None) -> Tensor:
        """[rows, width], zero at padding."""
        previous = F.pad(replies[:, :-1], (1, 0), value=START)
        memory, places = (
            self.encode(histories),
            torch.arange(replies.numel(), device=self.device).view_as(replies),
        )
        order = pack_padded_sequence(places.T, (replies != PAD).sum(1).cpu(), enforce_sorted=False)
        rows, times = order.data // replies.shape[1], order.data % replies.shape[1]
        words = PackedSequence(self._embed(previous[rows, times]) + memory.condition[0, rows], *order[1:])
        logits = self.logits(self._run(self.decoder, words, memory.hidden)[0].data.float(), how, times == 0)
        scores = -F.cross_entropy(logits, replies[rows, times], reduction="none")
        return scores.new_zeros(replies.shape).index_put((rows, times), scores)

    def loss(self, histories: Histories, replies: Tensor) -> Tensor:
        return -self.log_probs(histories, replies).sum() / (replies != PAD).sum()

    @torch.no_grad()
    def write(self, memory: Memory, steps: int, how: Sampling, token: Tensor | None = None) -> Tensor:
        """[rows, at most `steps`]: whole replies, or what follows `token` [rows]."""
        if token is None:
            token = torch.full((memory.hidden.shape[1],), START, device=self.device)
        rows, written = torch.arange(len(token), device=self.device), token.new_zeros(len(token), steps)
        for step in range(steps):
            outputs, memory = self.decode(memory, token[None])
            logits = self.logits(outputs[0], how, token == START)
            if how.greedy:
                token = logits.max(1).indices
            else:
                sums = logits.softmax(1, dtype=torch.float32).cumsum(1)
                token = torch.searchsorted(sums, (1 - torch.rand_like(sums[:, :1])) * sums[:, -1:])[:, 0]
            written[rows, step], going = token, (token != END).nonzero()[:, 0]
            rows, token, memory = rows[going], token[going], memory.rows(going)
            if not len(rows):
                break
        return written[:, : step + 1]

    @torch.no_grad()
    def reply(self, histories: Sequence[History], steps: int, how: Sampling) -> Tensor:
        return self.write(self.encode(self.collate(histories)), steps, how)

    @torch.no_grad()
    def action_values(
        self, histories: Histories, replies: Tensor, reward: Callable[[Tensor], Tensor], rollouts: int
    ) -> Tensor:
        """[rows, width]: the expected reward once each token is chosen; replies are cut off at that width."""
        lengths, width = (replies != PAD).sum(1), replies.shape[1]
        values = torch.zeros(replies.shape, device=self.device)
        values.scatter_(1, lengths[:, None] - 1, reward(replies)[:, None])
        memory, previous = self.encode(histories), F.pad(replies, (1, 0), value=START)
        for time in range(int(lengths.max()) - 1):
            memory = self.decode(memory, previous[None, :, time])[1]
            rows = (lengths > time + 1).nonzero()[:, 0]
            each = rows.repeat_interleave(rollouts)
            rest = self.write(memory.rows(each), width - time - 1, Sampling(), replies[each, time])
            finished = torch.cat([replies[each, : time + 1], rest], 1)
            values[rows, time] = reward(finished).view(-1, rollouts).mean(1)
        return values


def descend(network: nn.Module, optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
    optimiser.step()
