"""Linear layers, normalisation and dropout over [rows, width], which are quicker on a CPU than PyTorch's."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents import kernels
from rejoinder.agents.kernels import threads_for
from rejoinder.agents.products import linear
from rejoinder.runtime.devices import product_type


class AutocastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], left in the precision of products."""
        return linear(input, self.weight, self.bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], back in the weights' precision."""
        return linear(input, self.weight, self.bias, exact=True)


def _rate_and_seed(rate: float, training: bool) -> tuple[float, int]:
    """The kernels' dropout is a function of a seed, so the backward pass needs no stored mask."""
    return (float(rate), int(torch.randint(2**32, ()))) if training and rate else (0.0, 0)


class Norm(nn.LayerNorm):
    """Layer normalisation and then dropout. The result may be in the precision of matrix products."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__(width)
        self.rate = dropout

    def forward(self, input: Tensor) -> Tensor:
        gain = self.weight
        inputs = input.to(gain.dtype)
        if not (kernels.applies("norms", inputs) and inputs.shape[1:] == gain.shape):
            return dropout(super().forward(inputs), self.rate * self.training)
        normalise = _Norm.apply if torch.is_grad_enabled() else _normalised
        return normalise(inputs, gain, self.bias, _rate_and_seed(self.rate, self.training))


def _normalised(inputs: Tensor, gain: Tensor, bias: Tensor, dropout: tuple[float, int]) -> Tensor:
    out = torch.empty(inputs.shape, dtype=product_type(gain))
    kernels.norms.forward(threads_for(inputs.numel()), inputs, gain, bias, *dropout, out)
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, bias: Tensor, dropout: tuple[float, int]) -> Tensor:
        ctx.dropout = dropout
        ctx.save_for_backward(inputs, gain)
        return _normalised(inputs, gain, bias, dropout)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gain = ctx.saved_tensors
        threads = threads_for(inputs.numel())
        grad_inputs, grad_affine = inputs.new_empty(inputs.shape), torch.zeros(threads, 2, len(gain))
        kernels.norms.backward(threads, grads[0], inputs, gain, *ctx.dropout, grad_inputs, grad_affine)
        return grad_inputs, *grad_affine.sum(0), None


def dropout(inputs: Tensor, rate: float) -> Tensor:
    """On a CPU, PyTorch's own draws a random number for every value. Here one 64-bit number serves four."""
    if not rate or not inputs.is_cpu:
        return F.dropout(inputs, rate) if rate else inputs
    seed, count = int(torch.randint(2**62, ())), inputs.numel()
    bits = np.random.SFC64(seed).random_raw(count // 4 + 1).view(np.uint16)[:count]
    kept = torch.from_numpy((bits >= int(rate * 2**16)).view(np.uint8)).view(inputs.shape)
    return inputs * kept.to(inputs.dtype).mul_(1 / (1 - rate))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor, onto: Tensor | None = None) -> Tensor:
        """`input` after dropout, added to `onto` if there is one."""
        dropped = dropout(input, self.p * self.training)
        return dropped if onto is None else onto + dropped
