"""Supervised losses. Each returns a sum and the count to divide it by, so that ranks can pool them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.decoding import backward_log_probs
from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.classifiers import Classifier, Ranker
from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.examples import Batch
from rejoinder.runtime import ranks
from rejoinder.trainers.learner import Losses, split_rows

Sums = dict[str, tuple[Tensor, Tensor]]
"""By name. The first is the main loss, by which checkpoints are compared."""
Objective = Callable[..., Sums]
"""Of a network and a batch and, if it can be worked out in micro-batches, their rows."""

NEXT_LABEL_WEIGHT = 0.05
RANKER_SCALE = 12.0


def supervised_losses(
    network: nn.Module, objective: Objective, batch: Batch, weight: float, parts: int = 1, scale: float = 1.0
) -> list[Losses]:
    """For each micro-batch, this rank's part of the means over all ranks. `weight` is the batch's."""

    def means(*rows: slice) -> dict[str, Tensor]:
        sums = objective(network, batch, *rows)
        counts = ranks.total(torch.stack([count * weight for _, count in sums.values()])).clamp(min=1)
        return {
            name: scale * weight * sums[name][0] / count for name, count in zip(sums, counts, strict=True)
        }

    return [means] if parts == 1 else [partial(means, rows) for rows in split_rows(len(batch.context), parts)]


def likelihood(policy: Policy, batch: Batch, rows: slice | None = None) -> Sums:
    """The sums are over `rows`, and the counts over the whole batch."""
    context, replies = batch if rows is None else batch.rows(rows)
    scores = policy.score(context, replies)
    sums = {"supervised": (-scores.log_probs().sum(), batch.replies.lengths.sum())}
    if policy.labels:
        loss = _labelled(scores.label_log_probs(), context.label)[0]
        sums["next_label"] = (NEXT_LABEL_WEIGHT * loss, (batch.context.label != ABSENT).sum())
    return sums


def backward_likelihood(policy: Policy, batch: Batch) -> Sums:
    """Of the last turn, given the reply."""
    scores, lengths = backward_log_probs(policy, *batch)
    return {"supervised": (-scores.sum(), lengths.sum())}


def classification(classifier: Classifier, batch: Batch, log_prior: Tensor | float = 0.0) -> Sums:
    """Given the labels' `log_prior`, the classifier learns to answer as if all were equally common."""
    return {"classification": _labelled((classifier(*batch) + log_prior).log_softmax(1), batch.context.label)}


def ranking(ranker: Ranker, batch: Batch) -> Sums:
    """Each reply must pick its own context out of the batch, and each context its own reply."""
    contexts, replies = ranker(*batch)
    scores = RANKER_SCALE * (replies @ contexts.T).float()
    own = torch.arange(len(scores), device=scores.device)
    loss = F.cross_entropy(scores, own, reduction="sum") + F.cross_entropy(scores.T, own, reduction="sum")
    return {"ranking": (loss, own.new_tensor(2 * len(own)))}


def _labelled(log_probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return F.nll_loss(log_probs, labels, ignore_index=ABSENT, reduction="sum"), (labels != ABSENT).sum()
