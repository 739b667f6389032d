"""The recurrence of a GRU or an LSTM layer on a CPU.

PyTorch's own takes a dozen operations for each time step, and computes the weights' gradient step by step.
Here a step is one matrix product and one kernel, and that gradient is one product over all steps.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rejoinder.agents import kernels
from rejoinder.agents.kernels import threads_for
from rejoinder.agents.products import Matrix, prepared, weight_gradients


def recur(
    given: Tensor, weight: Tensor, bias: Tensor, last: Tensor, state: Tensor, sizes: list[int]
) -> tuple[Tensor, Tensor]:
    """`given` [tokens, gates * width] is the inputs' packed product. `last` is each row's last output and
    `state` an LSTM's cell, or a GRU's last output again. Returns the outputs and the final `state`."""
    if given.shape != (sum(sizes), len(weight)) or state.shape != (sizes[0], weight.shape[1]):
        raise ValueError(f"{len(given)} tokens and a state {list(state.shape)} do not fit the rows.")
    return _Recurrence.apply(given, weight, bias, last, state, sizes)


def _steps(sizes: list[int]) -> list[tuple[int, int]]:
    return list(zip(accumulate(sizes, initial=0), sizes, strict=False))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: Tensor, weight: Tensor, bias: Tensor, last: Tensor, state: Tensor, sizes: list[int]
    ) -> tuple[Tensor, Tensor]:
        tokens, width = given.shape[0], weight.shape[1]
        matrix, before, hidden = prepared(weight, bias), torch.empty(tokens, width), torch.empty_like(given)
        earlier, out = torch.empty(tokens, width), torch.empty(tokens, width)
        state = state.clone(memory_format=torch.contiguous_format)
        products = [product.view(tokens, -1, width) for product in (given, hidden)]
        arrays = *products, state, earlier, out
        for start, size in _steps(sizes):
            hidden[start : start + size] = matrix(before[start : start + size].copy_(last[:size]))
            kernels.gates.forward(threads_for(size * len(weight)), start, size, *arrays)
            last = out[start : start + size]
        ctx.save_for_backward(*products, earlier, before, weight)
        ctx.sizes = sizes
        return out, state

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        given, hidden, earlier, before, weight = ctx.saved_tensors
        grad, grad_state = (each.clone(memory_format=torch.contiguous_format) for each in grads)
        grad_given, grad_hidden = torch.empty_like(given), given.new_empty(len(given), len(weight))
        matrix = Matrix(weight.T, None, given.dtype)
        found = grad, grad_state, grad_given, grad_hidden.view(-1, *given.shape[1:])
        arrays, back = (given, hidden, earlier, *found), grad[:0]
        for start, size in reversed(_steps(ctx.sizes)):
            grad[start : start + len(back)] += back
            kernels.gates.backward(threads_for(size * len(weight)), start, size, *arrays)
            back = matrix(grad_hidden[start : start + size], grad.dtype)
        affine = weight_gradients(grad_hidden, before, given.dtype, biased=True)
        return grad_given.flatten(1), *affine, back, grad_state, None
