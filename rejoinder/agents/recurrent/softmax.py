"""From a network's features to the next token.

The adaptive softmax is an exact distribution, and every method here is exact: sampling draws a cluster and
then a word in it, and search opens a cluster only when its whole probability could beat what it has.

Under a `Decoding` the distribution is the policy's: the special tokens are banned, and so is END as a
reply's first token. Without one it is the plain likelihood, which perplexity uses.
"""

from itertools import repeat

import torch
from torch import Tensor, nn

from rejoinder.agents.choices import draw, likeliest, pick, tempering, top
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.embedding import Embedding
from rejoinder.agents.truncation import least_kept
from rejoinder.corpora.utterances import END
from rejoinder.runtime.devices import cached_for_weights
from rejoinder.settings.decoding import SAMPLE, Decoding

NEVER = float("-inf")
LOGITS = 15_000_000
"""A CPU scores at most this many at once: larger blocks come fresh from the system, a page at a time."""


class AdaptiveSoftmax(nn.Module):
    embedding: Embedding

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        # Not a submodule: the reader owns these weights, and they must be saved once.
        self.__dict__["embedding"] = embedding
        self.head_words = embedding.edges[1]
        self.tails = range(1, len(embedding.spans))
        self.biases = nn.ParameterList(torch.zeros(end - start) for start, end in embedding.spans)
        self.tail_weight = nn.Parameter(torch.zeros(len(self.tails), embedding.width))
        self.tail_bias = nn.Parameter(torch.zeros(len(self.tails)))
        self.set_prior(torch.ones(embedding.size))

    @torch.no_grad()
    def set_prior(self, counts: Tensor) -> None:
        """Sets the biases so that zero features predict tokens in proportion to `counts` [size]."""
        parts = (counts / counts.sum()).tensor_split(self.embedding.edges[1:-1])
        centre = parts[0].log().mean()
        for bias, part in zip(self.biases, parts, strict=True):
            bias.copy_(part.log() - part.log().mean())
        for tail in self.tails:
            self.tail_bias[tail - 1] = parts[tail].sum().log() - centre

    def _head(self, features: Tensor, first: Tensor | None) -> Tensor:
        """[n, common words + tails] logits, under the bans unless `first` [n] is None."""
        parts = (self.embedding.tables[0], self.tail_weight), (self.biases[0], self.tail_bias)
        weight, bias = cached_for_weights(
            [*parts[0], *parts[1]],
            "head",
            lambda: [torch.cat(two) if self.tails else two[0] for two in parts],
        )
        logits = linear(features, weight, bias)
        if first is not None:
            # Autograd need not know: a token of probability zero gets no gradient anyway.
            unseen = logits.detach()
            unseen[:, :END] = NEVER
            unseen[:, END].masked_fill_(first, NEVER)
        return logits

    def _tail(self, tail: int, features: Tensor) -> Tensor:
        """[n, words in the cluster] logits"""
        return self.embedding.scores(tail, features, self.biases[tail])

    def _limit(self, decoding: Decoding) -> int:
        """How many ids are on the shortlist."""
        return (
            min(END + 1 + decoding.shortlist, self.embedding.size)
            if decoding.shortlist
            else self.embedding.size
        )

    def _listed(self, tail: int, logits: Tensor, decoding: Decoding) -> Tensor:
        """A cluster's `logits` without the words that are off the shortlist; at least one is left."""
        count = self._limit(decoding) - self.embedding.edges[tail]
        return logits if count >= logits.shape[1] else logits[:, : max(1, count)]

    def _tempered_head(self, features: Tensor, first: Tensor | None, decoding: Decoding) -> Tensor:
        """`_head`, with each cluster's entry moved by how the temperature and the shortlist change its mass.
        The softmaxes of the head and of a cluster, at that temperature, then still multiply to the truth."""
        head, limit, heat = self._head(features, first), self._limit(decoding), decoding.temperature
        opened = [tail for tail in self.tails if self.embedding.edges[tail] < limit]
        if not (decoding.reshapes and opened):
            return head[:, :limit] if limit <= self.head_words else head
        edges = self.embedding.edges
        shifts = [tempering(self._tail(tail, features), limit - edges[tail], heat) for tail in opened]
        words, gates, _ = head.tensor_split([self.head_words, self.head_words + len(opened)], 1)
        return torch.cat([words, (gates + torch.stack(shifts, 1)).to(head.dtype)], 1)

    def dense(
        self, features: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] -> [n, tokens] log-probabilities; under a shortlist, of the tokens on it."""
        decoding, exact = decoding or SAMPLE, self.tail_bias.dtype
        limit, logits = self._limit(decoding), self._head(features, first)
        head, *gates = logits.log_softmax(1, dtype=exact).split([self.head_words] + [1] * len(self.tails), 1)
        opened = [tail for tail in self.tails if self.embedding.edges[tail] < limit]
        rare = [gates[tail - 1] + self._tail(tail, features).log_softmax(1, dtype=exact) for tail in opened]
        scores = torch.cat([head, *rare], 1)[:, :limit]
        if decoding.reshapes:
            scores = (scores / decoding.temperature).log_softmax(1)
        if decoding.truncates:
            scores = scores.masked_fill(scores < least_kept(scores.detach(), decoding), NEVER).log_softmax(1)
        return scores

    def log_prob(
        self, features: Tensor, tokens: Tensor, first: Tensor | None = None, decoding: Decoding | None = None
    ) -> Tensor:
        """[n, width] and [n] -> [n]"""
        decoding, tokens = decoding or SAMPLE, self.embedding.known(tokens)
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
            return pick(logits, self.embedding.within(tail, tokens), heat)

        clusters, heat = self.embedding.clusters[tokens], decoding.temperature
        entries = torch.where(clusters > 0, clusters + (self.head_words - 1), tokens)
        head = pick(self._tempered_head(features, first, decoding), entries, heat)
        return head + self.embedding.by_cluster(clusters, torch.zeros_like(head), rare, features, tokens)

    def sample(self, features: Tensor, first: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        """[n] tokens, determined by `noise` [n, 2], which is uniform in [0, 1)."""
        if decoding.truncates:
            return draw(self.dense(features, first, decoding), noise[:, 0])

        def rare(tail: int, features: Tensor, noise: Tensor) -> Tensor:
            logits = self._listed(tail, self._tail(tail, features), decoding)
            return draw(logits, noise, decoding.temperature) + self.embedding.edges[tail]

        entries = draw(self._tempered_head(features, first, decoding), noise[:, 0], decoding.temperature)
        clusters = (entries - (self.head_words - 1)).clamp_(min=0)
        return self.embedding.by_cluster(clusters, entries, rare, features, noise[:, 1])

    def best(
        self, features: Tensor, first: Tensor, so_far: Tensor, beams: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of beam search, from `features` [contexts * paths, width] and scores [contexts, paths].

        Returns the best continuations' scores, paths and tokens, each [contexts, beams].
        """
        contexts, so_far = len(so_far), so_far.reshape(-1, 1)
        if not features.is_cpu:
            scores, tokens = likeliest(self.dense(features, first), beams)
            scores += so_far
        else:
            # Enough entries that `beams` of them are words; a cluster that is not among them cannot win.
            scores, tokens = likeliest(self._head(features, first), beams + len(self.tails))
            scores += so_far
            if self.tails:
                scores, tokens = self._opened(features, scores, tokens, contexts, beams)
        scores, kept = top(scores.view(contexts, -1), beams)
        return scores, kept // (tokens.shape[1]), tokens.view(contexts, -1).gather(1, kept)

    def _opened(
        self, features: Tensor, scores: Tensor, entries: Tensor, contexts: int, beams: int
    ) -> tuple[Tensor, Tensor]:
        """Replaces each cluster among the head's best `entries` by its own best words, if any could win."""
        words = scores.masked_fill(entries >= self.head_words, NEVER)
        bar = top(words.view(contexts, -1), beams)[0][:, -1:]
        hopeful = (scores.view(contexts, -1) > bar).view_as(scores)
        tokens = entries.clamp(max=self.head_words - 1)
        for entry in entries[hopeful & (entries >= self.head_words)].unique().tolist():
            tail, (rows, slots) = entry - self.head_words + 1, (hopeful & (entries == entry)).nonzero().T
            more, places = likeliest(self._tail(tail, features[rows]), beams)
            pooled = torch.cat([words[rows], more + scores[rows, slots, None]], 1)
            words[rows], kept = pooled.topk(words.shape[1])
            tokens[rows] = torch.cat([tokens[rows], places + self.embedding.edges[tail]], 1).gather(1, kept)
        return words, tokens
