"""From a network's features to the next token.

The adaptive softmax is an exact distribution, and every method here is exact: sampling draws a cluster and
then a word in it, and search opens a cluster only when its whole probability could beat what it has.

Under a `Decoding` the distribution is the policy's: the special tokens are banned, and so is END as a
reply's first token. Without one it is the plain likelihood, which perplexity uses.
"""

from itertools import repeat

import numpy as np
import torch
from torch import Tensor, nn

from rejoinder.agents.choices import draw, likeliest, pick
from rejoinder.agents.lexicon import Lexicon
from rejoinder.agents.products import linear
from rejoinder.corpora.utterances import END
from rejoinder.runtime.devices import once
from rejoinder.settings.decoding import SAMPLE, Decoding

NEVER = float("-inf")
LOGITS = 15_000_000
"""A CPU scores at most this many at once: larger blocks come fresh from the system, a page at a time."""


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

    def _head(self, features: Tensor, first: Tensor | None) -> Tensor:
        """[n, common words + tails] logits, under the bans unless `first` [n] is None."""
        parts = (self.lexicon.tables[0], self.tail_weight), (self.biases[0], self.tail_bias)
        weight, bias = once(self, "head", lambda: [torch.cat(two) if self.tails else two[0] for two in parts])
        logits = linear(features, weight, bias)
        if first is not None:
            # Autograd need not know: a token of probability zero gets no gradient anyway.
            unseen = logits.detach()
            unseen[:, :END] = NEVER
            unseen[:, END].masked_fill_(first, NEVER)
        return logits

    def _tail(self, tail: int, features: Tensor) -> Tensor:
        """[n, words in the cluster] logits"""
        return self.lexicon.scores(tail, features, self.biases[tail])

    def _limit(self, decoding: Decoding) -> int:
        """How many ids are on the shortlist."""
        return (
            min(END + 1 + decoding.shortlist, self.lexicon.size) if decoding.shortlist else self.lexicon.size
        )

    def _listed(self, tail: int, logits: Tensor, decoding: Decoding) -> Tensor:
        """A cluster's `logits` without the words that are off the shortlist; at least one is left."""
        count = self._limit(decoding) - self.lexicon.edges[tail]
        return logits if count >= logits.shape[1] else logits[:, : max(1, count)]

    def _tempered_head(self, features: Tensor, first: Tensor | None, decoding: Decoding) -> Tensor:
        """`_head`, with each cluster's entry moved by how the temperature and the shortlist change its mass.
        The softmaxes of the head and of a cluster, at that temperature, then still multiply to the truth."""
        head, limit, heat = self._head(features, first), self._limit(decoding), decoding.temperature
        opened = [tail for tail in self.tails if self.lexicon.edges[tail] < limit]
        if not (decoding.reshapes and opened):
            return head[:, :limit] if limit <= self.head_words else head
        pivot, shifts = torch.zeros(len(features), dtype=torch.long, device=features.device), []
        for tail in opened:
            whole = self._tail(tail, features)
            shifts.append(pick(whole, pivot) - heat * pick(self._listed(tail, whole, decoding), pivot, heat))
        words, gates, _ = head.tensor_split([self.head_words, self.head_words + len(opened)], 1)
        return torch.cat([words, (gates + torch.stack(shifts, 1)).to(head.dtype)], 1)

    def dense(
        self, features: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] -> [n, tokens] log-probabilities; under a shortlist, of the tokens on it."""
        decoding, exact = decoding or SAMPLE, self.tail_bias.dtype
        limit, logits = self._limit(decoding), self._head(features, first)
        head, *gates = logits.log_softmax(1, dtype=exact).split([self.head_words] + [1] * len(self.tails), 1)
        opened = [tail for tail in self.tails if self.lexicon.edges[tail] < limit]
        rare = [gates[tail - 1] + self._tail(tail, features).log_softmax(1, dtype=exact) for tail in opened]
        scores = torch.cat([head, *rare], 1)[:, :limit]
        if decoding.reshapes:
            scores = (scores / decoding.temperature).log_softmax(1)
        if decoding.truncates:
            scores = scores.masked_fill(scores < _least_kept(scores.detach(), decoding), NEVER).log_softmax(1)
        return scores

    def log_prob(
        self, features: Tensor, tokens: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] and [n] -> [n]"""
        decoding, tokens = decoding or SAMPLE, self.lexicon.known(tokens)
        rows = 1 << max(3, (LOGITS // self.head_words).bit_length() - 1)
        if features.is_cpu and len(tokens) > rows:
            firsts = repeat(None) if first is None else first.split(rows)
            parts = zip(features.split(rows), tokens.split(rows), firsts, strict=False)
            return torch.cat([self.log_prob(*part, decoding) for part in parts])
        if not decoding.shortlist:
            return self._log_prob(features, tokens, first, decoding)
        listed = tokens < self._limit(decoding)
        return self._log_prob(features, tokens * listed, first, decoding).masked_fill(~listed, NEVER)

    def _log_prob(self, features: Tensor, tokens: Tensor, first: Tensor | None, decoding: Decoding) -> Tensor:
        if decoding.truncates:
            return self.dense(features, first, decoding).gather(1, tokens[:, None])[:, 0]

        def rare(tail: int, features: Tensor, tokens: Tensor) -> Tensor:
            logits = self._listed(tail, self._tail(tail, features), decoding)
            return pick(logits, self.lexicon.within(tail, tokens), heat)

        clusters, heat = self.lexicon.clusters[tokens], decoding.temperature
        entries = torch.where(clusters > 0, clusters + (self.head_words - 1), tokens)
        head = pick(self._tempered_head(features, first, decoding), entries, heat)
        return head + self.lexicon.by_cluster(clusters, torch.zeros_like(head), rare, features, tokens)

    def sample(self, features: Tensor, first: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        """[n] tokens, determined by `noise` [n, 2], which is uniform in [0, 1)."""
        if decoding.truncates:
            return draw(self.dense(features, first, decoding), noise[:, 0])

        def rare(tail: int, features: Tensor, noise: Tensor) -> Tensor:
            logits = self._listed(tail, self._tail(tail, features), decoding)
            return draw(logits, noise, decoding.temperature) + self.lexicon.edges[tail]

        entries = draw(self._tempered_head(features, first, decoding), noise[:, 0], decoding.temperature)
        clusters = (entries - (self.head_words - 1)).clamp_(min=0)
        return self.lexicon.by_cluster(clusters, entries, rare, features, noise[:, 1])

    def best(self, features: Tensor, first: Tensor, so_far: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One step of beam search, from `features` [contexts * beams, width] and scores [contexts, beams].

        Returns the best continuations' scores, beams and tokens, each [contexts, beams].
        """
        (contexts, beams), so_far = so_far.shape, so_far.reshape(-1, 1)
        if not features.is_cpu:
            scores, tokens = likeliest(self.dense(features, first), beams)
            scores += so_far
        else:
            # Enough entries that `beams` of them are words; a cluster that is not among them cannot win.
            scores, tokens = likeliest(self._head(features, first), beams + len(self.tails))
            scores += so_far
            if self.tails:
                scores, tokens = self._opened(features, scores, tokens, contexts)
        scores, kept = _top(scores.view(contexts, -1), beams)
        return scores, kept // (tokens.shape[1]), tokens.view(contexts, -1).gather(1, kept)

    def _opened(
        self, features: Tensor, scores: Tensor, entries: Tensor, contexts: int
    ) -> tuple[Tensor, Tensor]:
        """Replaces each cluster among the head's best `entries` by its own best words, if any could win."""
        beams, words = len(features) // contexts, scores.masked_fill(entries >= self.head_words, NEVER)
        bar = _top(words.view(contexts, -1), beams)[0][:, -1:]
        hopeful = (scores.view(contexts, -1) > bar).view_as(scores)
        tokens = entries.clamp(max=self.head_words - 1)
        for entry in entries[hopeful & (entries >= self.head_words)].unique().tolist():
            tail, (rows, slots) = entry - self.head_words + 1, (hopeful & (entries == entry)).nonzero().T
            more, places = likeliest(self._tail(tail, features[rows]), beams)
            pooled = torch.cat([words[rows], more + scores[rows, slots, None]], 1)
            words[rows], kept = pooled.topk(words.shape[1])
            tokens[rows] = torch.cat([tokens[rows], places + self.lexicon.edges[tail]], 1).gather(1, kept)
        return words, tokens


def _descending(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` highest values."""
    if count >= scores.shape[1] and scores.is_cpu:
        return torch.from_numpy(np.sort(scores.numpy(), 1)).flip(1)  # NumPy's sort is vectorised
    return _top(scores, count)[0]


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return scores.max(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1]))


def _least_kept(scores: Tensor, decoding: Decoding) -> Tensor:
    """[n, 1]: the lowest log-probability that top-k, and then top-p, let through."""
    ranked = _descending(scores, decoding.top_k or 256)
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
