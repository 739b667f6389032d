"""Perplexity of real replies, for each of our word tokens: the end token and unknown words count."""

import torch

from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Batch
from rejoinder.metrics.measure import Measure, perplexity_of


@torch.no_grad()
def perplexity(policy: Policy, batch: Batch, batch_tokens: int = 4096) -> Measure:
    """One item a row."""
    sizes = (batch.replies.lengths.cumsum(0) // batch_tokens).unique_consecutive(return_counts=True)[1]
    parts = torch.arange(len(batch.replies), device=sizes.device).split(sizes.tolist())
    losses = torch.cat([-policy.log_probs(*batch.rows(rows)).sum(1) for rows in parts])
    return perplexity_of(
        losses.tolist(), [len(words) + 1 for words in policy.vocabulary.spell(batch.replies)]
    )
