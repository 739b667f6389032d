"""Top-k and top-p sampling.

A token is first drawn from the whole distribution, and drawn again from the kept tokens only if it is not one
of them. That is exact, and most tokens can be seen to be kept without ranking the vocabulary.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents import kernels
from rejoinder.agents.choices import draw, top
from rejoinder.agents.kernels import threads_for
from rejoinder.settings.decoding import Decoding


@torch.no_grad()
def redrawn(
    logits: Tensor, edges: Sequence[int], masses: Tensor, decoding: Decoding, tokens: Tensor, noise: Tensor
) -> Tensor:
    """`tokens` [n], which `noise` [n, 2] drew, with those that are cut off replaced. The tempered
    softmax of the `logits` between two `edges` has the probability in `masses` [n, clusters]."""
    bits = (noise * 2**24).long()
    for factor in (0x2C1B3C6D, 0x297A2D39, 0x2C1B3C6D):  # a hash of both numbers is as good as a third
        bits = (
            ((bits[:, :1] ^ (bits[:, :1] >> 15)) + bits[:, 1:] * 0x9E3779B1) % 2**32 * factor % 2**32
        ).expand(-1, 2)
    again = (bits[:, 0] >> 8) / 2**24
    if kernels.applies("logits", logits, or_bfloat16=True):
        tokens, cuts = tokens.clone(), (decoding.top_k, np.float32(decoding.top_p))
        scale, threads = np.float32(1 / decoding.temperature), threads_for(logits.numel())
        kernels.logits.redraw(threads, logits, np.array(edges), masses, scale, *cuts, again, tokens)
        return tokens
    clusters = (logits.to(masses.dtype) / decoding.temperature).tensor_split(list(edges[1:-1]), 1)
    scores = torch.cat(
        [part.log_softmax(1) + mass.log() for part, mass in zip(clusters, masses.split(1, 1), strict=True)], 1
    )
    cut = scores < least_kept(scores, decoding)
    return torch.where(
        cut.gather(1, tokens[:, None])[:, 0], draw(scores.masked_fill(cut, -torch.inf), again), tokens
    )


def surely_kept(common: Tensor, rare: Tensor, tokens: Tensor, decoding: Decoding) -> Tensor:
    """[n], from the probabilities of the `common` words and of the `rare` clusters alone: true where a token
    is kept even if those clusters' probability lies in words just likelier than it."""
    own = common.gather(1, tokens.clamp(max=common.shape[1] - 1)[:, None])
    likelier, sure = common > own, tokens < common.shape[1]
    if decoding.top_k:
        sure &= likelier.sum(1) + (rare / own).floor().sum(1) < decoding.top_k
    if decoding.top_p < 1:
        mass = (common * likelier).sum(1) + (rare * (rare > own)).sum(1)
        # After top-k, shares are of what that leaves, which holds at least this token and the likelier ones.
        sure &= mass < decoding.top_p * (mass + own[:, 0] if decoding.top_k else 1)
    return sure


def _descending(scores: Tensor, count: int) -> Tensor:
    """Each row's `count` highest values."""
    if count >= scores.shape[1] and scores.is_cpu:
        return torch.from_numpy(np.sort(scores.numpy(), 1)).flip(1)  # NumPy's sort is vectorised
    return top(scores, count)[0]


def least_kept(scores: Tensor, decoding: Decoding) -> Tensor:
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
        least[wide] = least_kept(scores[wide], everything)
    return least
