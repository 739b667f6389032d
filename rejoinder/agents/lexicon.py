"""Word vectors, shared by the input and the output of a network.

Ids are in order of frequency and fall into clusters. Rarer clusters have narrower vectors (Baevski and
Auli 2019), and their words share one entry in the first softmax (Grave et al. 2017), so most tokens never
touch most of the vocabulary. With a single cluster this is a plain embedding and a full softmax.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.layers import linear
from rejoinder.corpora.utterances import UNKNOWN

CUTOFFS = (512, 2048, 6144)


class Lexicon(nn.Module):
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

    def known(self, tokens: Tensor) -> Tensor:
        """Guest ids become the unknown word."""
        return tokens.masked_fill(tokens >= self.size, UNKNOWN)

    def rows_in(self, cluster: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `tokens` [n] lie in `cluster`, and their places in it."""
        start, end = self.spans[cluster]
        rows = ((tokens >= start) & (tokens < end)).nonzero()[:, 0]
        return rows, tokens[rows] - start

    def forward(self, tokens: Tensor) -> Tensor:
        """[n] -> [n, width]"""
        tokens = self.known(tokens)
        vectors = self.tables[0].index_select(0, tokens.clamp(max=self.edges[1] - 1))
        for cluster, projection in enumerate(self.projections, 1):
            rows, places = self.rows_in(cluster, tokens)
            if len(rows):
                rare = linear(self.tables[cluster].index_select(0, places), projection.T)
                vectors.index_copy_(0, rows, rare.to(vectors.dtype))
        return vectors * self.width**0.5

    def scores(self, cluster: int, features: Tensor, bias: Tensor) -> Tensor:
        """[n, width] -> [n, words in the cluster]"""
        if cluster:
            features = linear(features, self.projections[cluster - 1])
        return linear(features, self.tables[cluster], bias)

    def table(self) -> Tensor:
        """[size, width]: every word's vector."""
        return F.normalize(self(torch.arange(self.size, device=self.tables[0].device)), dim=1)
