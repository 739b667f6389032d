"""The recurrence of a GRU or an LSTM layer on a CPU.

PyTorch's takes a dozen operations a time step, and as many again going back, the weights' gradient among
them. Here a step is one product and one kernel, and that gradient is one product over all steps.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rejoinder.agents.kernels import gates
from rejoinder.agents.kernels.launch import array, launch, threads_for
from rejoinder.agents.products import Matrix, prepared, weight_gradients


def recur(
    given: Tensor, weight: Tensor, bias: Tensor, last: Tensor, kept: Tensor, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    """From the inputs' packed product `given` [tokens, gates * width], and each row's `last` output and
    `kept` state, which are one in a GRU. Returns the outputs, and the final kept state without gradients."""
    return _Recurrence.apply(given, weight, bias, last, kept, sizes)


def _steps(sizes: list[int]) -> list[tuple[int, int]]:
    return list(zip(accumulate(sizes, initial=0), sizes, strict=False))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: Tensor, weight: Tensor, bias: Tensor, last: Tensor, kept: Tensor, sizes: list[int]
    ) -> tuple[Tensor, Tensor]:
        tokens, width = given.shape[0], weight.shape[1]
        matrix, before, hidden = prepared(weight, bias), torch.empty(tokens, width), torch.empty_like(given)
        earlier, out = torch.empty(tokens, width), torch.empty(tokens, width)
        kept = kept.clone(memory_format=torch.contiguous_format)
        products = [product.view(tokens, -1, width) for product in (given, hidden)]
        arrays = list(map(array, (*products, kept, earlier, out)))
        for start, size in _steps(sizes):
            hidden[start : start + size] = matrix(before[start : start + size].copy_(last[:size]))
            launch(gates.advance, threads_for(size * len(weight)), start, size, *arrays)
            last = out[start : start + size]
        ctx.save_for_backward(*products, earlier, before, weight)
        ctx.sizes = sizes
        ctx.mark_non_differentiable(kept)
        return out, kept

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        given, hidden, earlier, before, weight = ctx.saved_tensors
        grad, grad_kept = grads[0].clone(memory_format=torch.contiguous_format), torch.zeros(grads[1].shape)
        grad_given, grad_hidden = torch.empty_like(given), given.new_empty(len(given), len(weight))
        matrix = Matrix(weight.T, None, given.dtype)
        found = grad, grad_kept, grad_given, grad_hidden.view(-1, *given.shape[1:])
        arrays, back = list(map(array, (given, hidden, earlier, *found))), grad[:0]
        for start, size in reversed(_steps(ctx.sizes)):
            grad[start : start + len(back)] += back
            launch(gates.retreat, threads_for(size * len(weight)), start, size, *arrays)
            back = matrix(grad_hidden[start : start + size], grad.dtype)
        affine = weight_gradients(grad_hidden, before, given.dtype, biased=True)
        return grad_given.flatten(1), *affine, back, grad_kept, None
