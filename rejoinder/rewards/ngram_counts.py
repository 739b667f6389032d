"""How often each n-gram has occurred, for the rewards that look at the policy's habits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.corpora.utterances import START, Utterances
from rejoinder.corpora.vocabulary import WordVocabulary

BUCKETS = 1_048_573  # a prime


def buckets(replies: Utterances, vocabulary: WordVocabulary, n: int, labels: Tensor | None = None) -> Tensor:
    """[rows, width] on the CPU: a hash of the n-gram that ends at each token, and of its row's label."""
    tokens = F.pad(vocabulary.stable_ids(replies), (n - 1, 0), value=START)
    hashes = torch.zeros(len(replies), 1, dtype=torch.long) if labels is None else labels.cpu()[:, None] + 1
    for start in range(n):
        hashes = (hashes * 65_599 + tokens[:, start : start + replies.width]) % BUCKETS
    return hashes


def tally(counts: Tensor, seen: Tensor, decay: float = 1.0) -> None:
    """Scales `counts` by `decay`, and adds 1 for each of `seen`."""
    counts.mul_(max(0.0, decay)).index_add_(0, seen, torch.ones(len(seen)))
    # Left to decay, a count would become a subnormal number, which is very slow.
    F.threshold(counts, 1e-6, 0.0, inplace=True)
