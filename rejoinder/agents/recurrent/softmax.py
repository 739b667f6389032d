"""The adaptive softmax (Grave et al. 2017), over the same word vectors as the input.

It is an exact distribution, and every method here is exact: sampling draws a cluster and then a word in it,
and search opens a cluster only when its whole probability could beat what it has.
"""

from dataclasses import replace
from itertools import accumulate, repeat

import torch
from torch import Tensor, nn

from rejoinder.agents.choices import draw, likeliest, pick, tempering, top
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.embedding import Embedding
from rejoinder.agents.softmax import NEVER, Softmax, banned
from rejoinder.agents.truncation import redrawn, surely_kept
from rejoinder.runtime.devices import cached_for_weights
from rejoinder.settings.decoding import Decoding

LOGITS = 15_000_000
"""A CPU scores at most this many at once: larger blocks come fresh from the system, a page at a time."""


class AdaptiveSoftmax(Softmax):
    embedding: Embedding

    def __init__(self, embedding: Embedding) -> None:
        super().__init__(embedding.size)
        self.width = embedding.width
        # Not a submodule: the encoder owns these weights, and they must be saved once.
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
        return banned(linear(features, weight, bias), first)

    def _tail(self, tail: int, features: Tensor) -> Tensor:
        """[n, words in the cluster] logits"""
        return self.embedding.scores(tail, features, self.biases[tail])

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

    def _untempered(self, features: Tensor, first: Tensor | None, limit: int) -> Tensor:
        exact, logits = self.tail_bias.dtype, self._head(features, first)
        head, *gates = logits.log_softmax(1, dtype=exact).split([self.head_words] + [1] * len(self.tails), 1)
        opened = [tail for tail in self.tails if self.embedding.edges[tail] < limit]
        rare = [gates[tail - 1] + self._tail(tail, features).log_softmax(1, dtype=exact) for tail in opened]
        return torch.cat([head, *rare], 1)

    def _log_prob(self, features: Tensor, tokens: Tensor, first: Tensor | None, decoding: Decoding) -> Tensor:
        rows = 1 << max(3, (LOGITS // self.head_words).bit_length() - 1)
        if features.is_cpu and len(tokens) > rows:
            firsts = repeat(None) if first is None else first.split(rows)
            parts = zip(features.split(rows), tokens.split(rows), firsts, strict=False)
            return torch.cat([self._log_prob(*part, decoding) for part in parts])
        if decoding.truncates:
            return super()._log_prob(features, tokens, first, decoding)

        def rare(tail: int, features: Tensor, tokens: Tensor) -> Tensor:
            logits = self._listed(tail, self._tail(tail, features), decoding)
            return pick(logits, self.embedding.within(tail, tokens), heat)

        clusters, heat = self.embedding.clusters[tokens], decoding.temperature
        entries = torch.where(clusters > 0, clusters + (self.head_words - 1), tokens)
        head = pick(self._tempered_head(features, first, decoding), entries, heat)
        return head + self.embedding.by_cluster(clusters, torch.zeros_like(head), rare, features, tokens)

    def sample(self, features: Tensor, first: Tensor, decoding: Decoding, noise: Tensor) -> Tensor:
        def rare(tail: int, features: Tensor, noise: Tensor) -> Tensor:
            logits = self._listed(tail, self._tail(tail, features), decoding)
            return draw(logits, noise, decoding.temperature) + self.embedding.edges[tail]

        head = self._tempered_head(
            features, first, replace(decoding, top_k=0, top_p=1.0) if decoding.truncates else decoding
        )
        if head.shape[1] <= self.head_words:
            return self._drawn(head, decoding, noise)
        entries = draw(head, noise[:, 0], decoding.temperature)
        clusters = (entries - (self.head_words - 1)).clamp_(min=0)
        tokens = self.embedding.by_cluster(clusters, entries, rare, features, noise[:, 1])
        return self._truncated(features, head, decoding, tokens, noise) if decoding.truncates else tokens

    def _truncated(
        self, features: Tensor, head: Tensor, decoding: Decoding, tokens: Tensor, noise: Tensor
    ) -> Tensor:
        """Opens the clusters only for the rows whose tokens might be cut off."""
        chances = (head.to(self.tail_bias.dtype) / decoding.temperature).softmax(1)
        common, rare = chances.tensor_split([self.head_words], 1)
        # A GPU would have to wait to learn which rows those are.
        rows = (~surely_kept(common, rare, tokens, decoding)).nonzero()[:, 0] if head.is_cpu else slice(None)
        if len(unsure := features[rows]):
            tails = [
                self._listed(tail, self._tail(tail, unsure), decoding) for tail in self.tails[: rare.shape[1]]
            ]
            parts, masses = (
                [head[rows, : self.head_words], *tails],
                torch.cat([common[rows].sum(1, True), rare[rows]], 1),
            )
            edges = [0, *accumulate(part.shape[1] for part in parts)]
            tokens[rows] = redrawn(torch.cat(parts, 1), edges, masses, decoding, tokens[rows], noise[rows])
        return tokens

    def _candidates(
        self, features: Tensor, first: Tensor, so_far: Tensor, beams: int
    ) -> tuple[Tensor, Tensor]:
        if not features.is_cpu:
            return super()._candidates(features, first, so_far, beams)
        # Enough entries that `beams` of them are words; a cluster that is not among them cannot win.
        scores, tokens = likeliest(self._head(features, first), beams + len(self.tails))
        scores += so_far.reshape(-1, 1)
        return self._opened(features, scores, tokens, len(so_far), beams) if self.tails else (scores, tokens)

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
