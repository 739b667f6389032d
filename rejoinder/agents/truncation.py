"""Where top-k and top-p sampling cut a distribution off."""

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.choices import top
from rejoinder.settings.decoding import Decoding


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
