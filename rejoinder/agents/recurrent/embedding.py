"""Word vectors, shared by the input and the output of a network.

Ids are in order of frequency and fall into clusters. Rarer clusters have narrower vectors (Baevski and
Auli 2019), and their words share one entry in the first softmax (Grave et al. 2017), so most tokens never
touch most of the vocabulary. With a single cluster this is a plain embedding and a full softmax.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.products import linear
from rejoinder.corpora.utterances import UNKNOWN
from rejoinder.runtime.devices import cached_for_weights

CUTOFFS = (512, 2048, 6144)


class Embedding(nn.Module):
    clusters: Tensor
    """[size]: each word's cluster."""

    def __init__(self, size: int, width: int, cutoffs: Sequence[int] = ()) -> None:
        super().__init__()
        self.size, self.width = size, width
        self.edges = [0, *(cutoff for cutoff in cutoffs if cutoff < size), size]
        self.spans = list(pairwise(self.edges))
        widths = [max(2, width >> min(index, 2)) for index in range(len(self.spans))]
        self.tables = nn.ParameterList(
            torch.randn(end - start, narrow) * width**-0.5
            for (start, end), narrow in zip(self.spans, widths, strict=True)
        )
        self.projections = nn.ParameterList(
            torch.randn(narrow, width) * narrow**-0.5 for narrow in widths[1:]
        )
        clusters = torch.bucketize(torch.arange(size), torch.tensor(self.edges[1:]), right=True)
        self.register_buffer("clusters", clusters, persistent=False)

    def known(self, tokens: Tensor) -> Tensor:
        """Out-of-vocabulary ids become the unknown word."""
        return tokens.masked_fill(tokens >= self.size, UNKNOWN)

    def by_cluster(
        self, clusters: Tensor, common: Tensor, rare: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        """`common` [n, ...], with each later cluster's rows replaced by `rare(cluster, *their inputs)`."""
        if not clusters.is_cpu:
            # On a GPU, computing every row is quicker than waiting for the host to learn which are needed.
            for cluster in range(1, len(self.spans)):
                chosen = (clusters == cluster).view(-1, *[1] * (common.ndim - 1))
                common = torch.where(chosen, rare(cluster, *inputs), common)
            return common
        known = clusters.numpy()  # NumPy is several times quicker on arrays this small
        sizes = np.bincount(known).tolist()
        if len(sizes) < 2:
            return common
        rows = torch.from_numpy(known.argsort(kind="stable")[sizes[0] :])
        parts = zip(
            *(values.index_select(0, rows).split_with_sizes(sizes[1:]) for values in inputs), strict=True
        )
        found = [rare(cluster, *part) for cluster, part in enumerate(parts, 1) if sizes[cluster]]
        return common.index_copy_(0, rows, torch.cat(found).to(common.dtype))

    def within(self, cluster: int, tokens: Tensor) -> Tensor:
        """The places of `tokens` in `cluster`; any valid place for a token that lies outside it."""
        start, end = self.spans[cluster]
        return tokens.clamp(start, end - 1) - start

    def forward(self, tokens: Tensor) -> Tensor:
        """[n] -> [n, width]"""
        tokens, scale = self.known(tokens), self.width**0.5
        if len(self.spans) == 1:
            return self.tables[0].index_select(0, tokens) * scale
        if tokens.is_cpu and torch.is_inference_mode_enabled() and self.tables[0].dtype is torch.float32:
            return self._for_decoding(tokens)
        table, *projections = cached_for_weights(
            [*self.parameters()],
            "scaled",
            lambda: [self.tables[0] * scale, *(each.T.contiguous() * scale for each in self.projections)],
        )

        def rare(cluster: int, words: Tensor) -> Tensor:
            return linear(
                self.tables[cluster].index_select(0, self.within(cluster, words)), projections[cluster - 1]
            )

        common = table.index_select(0, tokens.clamp(max=self.edges[1] - 1))
        return self.by_cluster(self.clusters[tokens], common, rare, tokens)

    def _for_decoding(self, tokens: Tensor) -> Tensor:
        """Projecting a few words at every step adds up, so a long decoding projects every word once."""
        cache: dict[str, Any] = cached_for_weights([*self.parameters()], "decoding", lambda: {"read": 0})
        if "table" not in cache and cache["read"] > self.size // 3:
            cache["table"], scale = torch.empty(self.size, self.width), self.width**0.5
            head, *tails = cache["table"].tensor_split(self.edges[1:-1])
            torch.mul(self.tables[0], scale, out=head)
            for cluster, tail in enumerate(tails, 1):
                torch.mm(self.tables[cluster], self.projections[cluster - 1] * scale, out=tail)
        cache["read"] += len(tokens)
        return cache["table"].index_select(0, tokens) if "table" in cache else self._projected(tokens)

    def _projected(self, tokens: Tensor) -> Tensor:
        """Without gradients. With few tokens the cost of each call counts, and NumPy's is the lower."""
        out = self.tables[0].index_select(0, tokens.clamp(max=self.edges[1] - 1))
        ids, vectors = tokens.numpy(), out.numpy()
        clusters = self.clusters.numpy()[ids]
        for cluster in set(clusters.tolist()) - {0}:
            rows = (clusters == cluster).nonzero()[0]
            narrow = torch.from_numpy(self.tables[cluster].numpy()[ids[rows] - self.edges[cluster]])
            # Given `out`, a product keeps the weights' precision even under autocast.
            vectors[rows] = torch.mm(narrow, self.projections[cluster - 1], out=out.new_empty(0)).numpy()
        return out.mul_(self.width**0.5)

    def scores(self, cluster: int, features: Tensor, bias: Tensor) -> Tensor:
        """[n, width] -> [n, words in the cluster], for any but the first."""
        return linear(linear(features, self.projections[cluster - 1]), self.tables[cluster], bias)

    def table(self) -> Tensor:
        """[size, width]: every word's vector."""
        return F.normalize(self(torch.arange(self.size, device=self.tables[0].device)), dim=1)
