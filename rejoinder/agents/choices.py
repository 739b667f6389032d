"""Scoring, drawing and ranking the entries of `logits` [rows, entries]."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents import kernels
from rejoinder.agents.kernels import threads_for


def pick(logits: Tensor, columns: Tensor, temperature: float = 1.0) -> Tensor:
    """[rows]: the log-probability of one column a row."""
    if kernels.applies("logits", logits, or_bfloat16=True):
        known = columns.numpy()
        if known.shape != logits.shape[:1] or ((known < 0) | (known >= logits.shape[1])).any():
            raise IndexError(f"Each of {len(logits)} rows needs an id from 0 to {logits.shape[1] - 1}.")
        return _Pick.apply(logits, columns, np.float32(1 / temperature))
    return _tempered(logits, temperature).log_softmax(1).gather(1, columns[:, None])[:, 0]


def tempering(logits: Tensor, listed: int, temperature: float) -> Tensor:
    """[rows]: how much a cluster's logit moves once it is cut to its first `listed` entries, and tempered."""
    # The log of a softmax's denominator is any logit minus its log-probability, so column 0 cancels out.
    first = logits.new_zeros(len(logits), dtype=torch.long)
    return pick(logits, first) - temperature * pick(logits[:, :listed], first, temperature)


@torch.no_grad()
def draw(logits: Tensor, noise: Tensor, temperature: float = 1.0) -> Tensor:
    """[rows] columns, by inverting the cumulative distribution at `noise` [rows], uniform in [0, 1)."""
    if kernels.applies("logits", logits, or_bfloat16=True) and noise.shape == logits.shape[:1]:
        out = torch.empty(noise.shape, dtype=torch.long)
        kernels.logits.draw(threads_for(logits.numel()), logits, np.float32(1 / temperature), noise, out)
        return out
    shares = _tempered(logits, temperature).softmax(1)
    # A GPU's parallel running sum can rise by rounding at a probability of zero, which must never be drawn.
    running = shares.cumsum(1).masked_fill_(shares == 0, 0)
    return (running >= (1 - noise[:, None]) * running.amax(1, keepdim=True)).max(1).indices


@torch.no_grad()
def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest log-probabilities and their columns, [rows, count] each, padded with minus infinity."""
    if kernels.applies("logits", logits, or_bfloat16=True) and count > 0:
        totals, values = torch.empty(len(logits)), torch.empty(len(logits), count)
        columns = torch.empty(values.shape, dtype=torch.long)
        kernels.logits.likeliest(threads_for(logits.numel()), logits, totals, values, columns)
        return values.sub_(totals[:, None]), columns
    scores = _tempered(logits, 1).log_softmax(1)
    values, columns = top(F.pad(scores, (0, max(0, count - scores.shape[1])), value=-torch.inf), count)
    return values, columns.clamp(max=logits.shape[1] - 1)


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of as many as there are."""
    return scores.max(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1]))


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    """In float32 at least."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if temperature == 1 else logits / temperature


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, scale: np.float32) -> Tensor:
        totals, out, ctx.scale = torch.empty(len(columns)), torch.empty(len(columns)), scale
        kernels.logits.forward(threads_for(logits.numel()), logits, scale, columns, totals, out)
        ctx.save_for_backward(logits, columns, totals)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        logits, columns, totals = ctx.saved_tensors
        out = logits.new_empty(logits.shape)
        kernels.logits.backward(threads_for(out.numel()), grads[0], logits, ctx.scale, columns, totals, out)
        return out, None, None
