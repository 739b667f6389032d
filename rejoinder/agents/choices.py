"""Scoring, drawing and ranking the entries of `logits` [rows, entries], without a float32 copy of them."""

from typing import Any

import torch
from numpy import float32
from torch import Tensor

from rejoinder.agents.kernels import logits as kernels
from rejoinder.agents.kernels.launch import fusible, launch, threads_for


def pick(logits: Tensor, columns: Tensor, temperature: float = 1.0) -> Tensor:
    """[rows]: the log-probability of one column a row."""
    if fusible(logits):
        return _Pick.apply(logits, columns, float32(1 / temperature))
    return _log_softmax(logits, temperature).gather(1, columns[:, None])[:, 0]


def tempering(logits: Tensor, listed: int, temperature: float) -> Tensor:
    """[rows]: how much a cluster's logit moves once it is cut to its first `listed` entries, and tempered."""
    if fusible(logits):
        return _Tempering.apply(logits, listed, float32(1 / temperature))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return temperature * (logits[:, :listed] / temperature).logsumexp(1) - logits.logsumexp(1)


@torch.no_grad()
def draw(logits: Tensor, noise: Tensor, temperature: float = 1.0) -> Tensor:
    """[rows] columns, by inverting the cumulative distribution at `noise` [rows], uniform in [0, 1)."""
    if fusible(logits):
        out = torch.empty(len(noise), dtype=torch.long)
        launch(kernels.draw, threads_for(logits.numel()), logits, float32(1 / temperature), noise, out)
        return out
    shares = _log_softmax(logits, temperature).exp()
    # A parallel running sum can rise by rounding at a share of zero, and such a column must never be drawn.
    running = shares.cumsum(1).masked_fill_(shares == 0, 0)
    return (running >= (1 - noise[:, None]) * running.amax(1, keepdim=True)).max(1).indices


@torch.no_grad()
def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest log-probabilities and their columns, [rows, count] each, padded with minus infinity."""
    if fusible(logits):
        rows = logits.shape[0]
        totals, values = torch.empty(rows), torch.empty(rows, count)
        columns = torch.empty(rows, count, dtype=torch.long)
        launch(kernels.likeliest, threads_for(logits.numel()), logits, totals, values, columns)
        return values.sub_(totals[:, None]), columns
    scores = _log_softmax(logits, 1)
    if count > scores.shape[1]:
        scores = torch.nn.functional.pad(scores, (0, count - scores.shape[1]), value=-torch.inf)
    values, columns = top(scores, count)
    return values, columns.clamp(max=logits.shape[1] - 1)


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of as many as there are."""
    return scores.max(1, keepdim=True) if count == 1 else scores.topk(min(count, scores.shape[1]))


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    exact = torch.promote_types(logits.dtype, torch.float32)
    return (logits if temperature == 1 else logits.to(exact) / temperature).log_softmax(1, dtype=exact)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, scale: float32) -> Tensor:
        totals, out, ctx.scale = torch.empty(len(columns)), torch.empty(len(columns)), scale
        launch(kernels.pick, threads_for(logits.numel()), logits, scale, columns, totals, out)
        ctx.save_for_backward(logits, columns, totals)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        logits, columns, totals = ctx.saved_tensors
        out = logits.new_empty(logits.shape)
        launch(
            kernels.pick_backward, threads_for(out.numel()), grads[0], logits, ctx.scale, columns, totals, out
        )
        return out, None, None


class _Tempering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, listed: int, scale: float32) -> Tensor:
        totals, ctx.given = torch.empty(logits.shape[0], 2), (scale, listed)
        launch(kernels.temper, threads_for(logits.numel()), logits, *ctx.given, totals)
        ctx.save_for_backward(logits, totals)
        return totals[:, 1] - totals[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        logits, totals = ctx.saved_tensors
        out = logits.new_empty(logits.shape)
        launch(kernels.temper_backward, threads_for(out.numel()), grads[0], logits, *ctx.given, totals, out)
        return out, None, None
