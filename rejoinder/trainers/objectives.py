"""Supervised losses. Each returns a sum and the count to divide it by, so that ranks can pool them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents.decoding import backward_log_probs
from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.classifiers import Classifier, Ranker
from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.examples import Batch

Sums = dict[str, tuple[Tensor, Tensor]]
"""By name. The first is the main loss, by which checkpoints are compared."""

NEXT_LABEL_WEIGHT = 0.05
RANKER_SCALE = 12.0


def likelihood(policy: Policy, batch: Batch) -> Sums:
    state = policy.start(batch.context)
    sums = {"supervised": (-policy.score(state, batch.replies)[0].sum(), batch.replies.lengths.sum())}
    if policy.labels:
        loss, count = _labelled(policy.label_log_probs(state), batch.context.label)
        sums["next_label"] = (NEXT_LABEL_WEIGHT * loss, count)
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
