"""From a network's features to the next token.

The adaptive softmax is an exact distribution, and every method here is exact: sampling draws a cluster and
then a word in it, and search opens a cluster only when its whole probability could beat what it has.

Under a `Decoding` the distribution is the policy's: the special tokens are banned, and so is END as a
reply's first token. Without one it is the plain likelihood, which perplexity uses.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.layers import linear
from rejoinder.agents.lexicon import Lexicon
from rejoinder.corpora.utterances import END
from rejoinder.settings.decoding import SAMPLE, Decoding

NEVER = float("-inf")


class Softmax(nn.Module):
    lexicon: Lexicon

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__()
        # Not a submodule: the reader owns these weights, and they must be saved once.
        self.__dict__["lexicon"] = lexicon
        self.head_words = lexicon.edges[1]
        self.tails = range(1, len(lexicon.spans))
        self.biases = nn.ParameterList(torch.zeros(end - start) for start, end in lexicon.spans)
        self.tail_weight = nn.Parameter(torch.zeros(len(self.tails), lexicon.width))
        self.tail_bias = nn.Parameter(torch.zeros(len(self.tails)))
        self.set_prior(torch.ones(lexicon.size))

    @torch.no_grad()
    def set_prior(self, counts: Tensor) -> None:
        """Sets the biases so that zero features predict tokens in proportion to `counts` [size]."""
        parts = (counts / counts.sum()).tensor_split(self.lexicon.edges[1:-1])
        centre = parts[0].log().mean()
        for bias, part in zip(self.biases, parts, strict=True):
            bias.copy_(part.log() - part.log().mean())
        for tail in self.tails:
            self.tail_bias[tail - 1] = parts[tail].sum().log() - centre

    def _head_logits(self, features: Tensor, first: Tensor | None) -> Tensor:
        """[n, common words + tails], under the bans unless `first` [n] is None."""
        weight = (
            torch.cat([self.lexicon.tables[0], self.tail_weight]) if self.tails else self.lexicon.tables[0]
        )
        logits = linear(features, weight, torch.cat([self.biases[0], self.tail_bias]))
        if first is not None:
            # Autograd need not know: a token of probability zero gets no gradient anyway.
            logits.detach()[:, : END + 1].masked_fill_(F.pad(first[:, None], (END, 0), value=True), NEVER)
        return logits

    def _head(self, features: Tensor, first: Tensor | None) -> Tensor:
        return self._head_logits(features, first).log_softmax(1, dtype=features.dtype)

    def _tail_logits(self, tail: int, features: Tensor) -> Tensor:
        """[n, words in the cluster]"""
        return self.lexicon.scores(tail, features, self.biases[tail])

    def _tail(self, tail: int, features: Tensor) -> Tensor:
        return self._tail_logits(tail, features).log_softmax(1, dtype=features.dtype)

    def dense(
        self, features: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] -> [n, tokens] log-probabilities; under a shortlist, of the tokens on it."""
        return self._dense_logits(features, first, decoding or SAMPLE).log_softmax(1)

    def _dense_logits(self, features: Tensor, first: Tensor | None, decoding: Decoding) -> Tensor:
        limit = END + 1 + decoding.shortlist if decoding.shortlist else self.lexicon.size
        head, *gates = self._head(features, first).split([self.head_words] + [1] * len(self.tails), 1)
        opened = [tail for tail in self.tails if self.lexicon.edges[tail] < limit]
        scores = torch.cat([head, *(gates[tail - 1] + self._tail(tail, features) for tail in opened)], 1)
        scores = (scores[:, :limit] if limit < scores.shape[1] else scores) / decoding.temperature
        if decoding.top_k or decoding.top_p < 1:
            scores = scores.log_softmax(1)
            scores = scores.masked_fill(scores < _least_kept(scores.detach(), decoding), NEVER)
        return scores

    def log_prob(
        self, features: Tensor, tokens: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] and [n] -> [n]"""
        tokens = self.lexicon.known(tokens)
        if decoding is not None and decoding.reshapes:
            logits = self._dense_logits(features, first, decoding)
            listed = tokens < logits.shape[1]
            return _Pick.apply(logits, tokens * listed).masked_fill(~listed, NEVER)
        entries, within = tokens.clone(), features.new_zeros(len(tokens))
        for tail in self.tails:
            rows, places = self.lexicon.rows_in(tail, tokens)
            if len(rows):
                entries[rows] = self.head_words + tail - 1
                logits = self._tail_logits(tail, features.index_select(0, rows))
                within = within.index_copy(0, rows, _Pick.apply(logits, places))
        return _Pick.apply(self._head_logits(features, first), entries) + within

    def sample(self, features: Tensor, first: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        """[n] tokens, determined by `noise` [n, 2], which is uniform in [0, 1)."""
        if decoding.reshapes:
            return _invert(self._dense_logits(features, first, decoding), noise[:, 0])
        entries = _invert(self._head_logits(features, first), noise[:, 0])
        tokens = entries.clone()
        for tail in self.tails:
            rows = (entries == self.head_words + tail - 1).nonzero()[:, 0]
            if len(rows):
                places = _invert(self._tail_logits(tail, features[rows]), noise[rows, 1])
                tokens[rows] = self.lexicon.edges[tail] + places
        return tokens

    def best(self, features: Tensor, first: Tensor, so_far: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One step of beam search, from `features` [contexts * beams, width] and scores [contexts, beams].

        Returns the best continuations' scores, beams and tokens, each [contexts, beams].
        """
        contexts, beams = so_far.shape
        head = self._head(features, first) + so_far.view(-1, 1)
        words = _top(
            F.pad(head[:, : self.head_words], (0, max(0, beams - self.head_words)), value=NEVER), beams
        )
        scores, tokens = words
        for tail in self.tails:
            bar = _top(scores.view(contexts, -1), beams)[0][:, -1].repeat_interleave(beams)
            gate = head[:, self.head_words + tail - 1]
            rows = (gate > bar).nonzero()[:, 0]
            if len(rows):
                more, places = _top(self._tail(tail, features[rows]), beams)
                scores[rows], kept = _top(torch.cat([scores[rows], more + gate[rows, None]], 1), beams)
                tokens[rows] = torch.cat([tokens[rows], places + self.lexicon.edges[tail]], 1).gather(1, kept)
        scores, kept = _top(scores.view(contexts, -1), beams)
        return scores, kept // beams, tokens.view(contexts, -1).gather(1, kept)


class _Pick(torch.autograd.Function):
    """The log-softmax of one column a row, without a float32 copy of the logits or of their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor) -> Tensor:
        shares, exact = logits.softmax(1), torch.promote_types(logits.dtype, torch.float32)
        ctx.save_for_backward(shares, columns)
        # Through the likeliest column, whose share cannot underflow.
        gap = logits.gather(1, columns[:, None])[:, 0].to(exact) - logits.amax(1)
        return gap + shares.amax(1).to(exact).log()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        shares, columns = ctx.saved_tensors
        grad = grads[0].to(shares.dtype)[:, None]
        return (shares * -grad).scatter_add_(1, columns[:, None], grad), None


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return scores.max(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1]))


def _invert(logits: Tensor, noise: Tensor) -> Tensor:
    """Inverse-CDF sampling, which is ten times faster than `torch.multinomial`."""
    running = logits.softmax(1, dtype=torch.float32).cumsum(1)
    # The target is above zero and at most the total, so a token of probability zero is never drawn.
    return torch.searchsorted(running, (1 - noise[:, None]) * running[:, -1:])[:, 0]


def _least_kept(scores: Tensor, decoding: Decoding) -> Tensor:
    """[n, 1]: the lowest log-probability that top-k, and then top-p, let through."""
    ranked = _top(scores, decoding.top_k or 256)[0]
    if decoding.top_p == 1:
        return ranked[:, -1:]
    shares = ranked.softmax(1) if decoding.top_k else ranked.exp()
    kept = (shares.cumsum(1) < decoding.top_p).sum(1, keepdim=True)
    least = ranked.gather(1, kept.clamp(max=ranked.shape[1] - 1))
    # Most nuclei are small, so only the rows with a wide one are sorted in full.
    wide = (kept[:, 0] == ranked.shape[1]).nonzero()[:, 0]
    if len(wide) and not decoding.top_k and ranked.shape[1] < scores.shape[1]:
        everything = Decoding(top_k=scores.shape[1], top_p=decoding.top_p)
        least[wide] = _least_kept(scores[wide], everything)
    return least
