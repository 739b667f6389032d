"""Perplexity of real replies: per token, counting the end token and unknown words."""

import numpy as np
import torch

from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Examples
from rejoinder.metrics.measure import Measure, perplexity_of


@torch.no_grad()
def perplexity(policy: Policy, examples: Examples, turns: np.ndarray, batch_tokens: int = 4096) -> Measure:
    """One item for each of `turns`."""
    losses, counts = [], []
    for part in examples.in_batches(turns, batch_tokens):
        context, replies = examples.batch(part)
        losses += (-policy.log_probs(context, replies).sum(1)).tolist()
        counts += replies.lengths.tolist()
    return perplexity_of(losses, counts)
