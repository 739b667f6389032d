"""Linear layers, normalisation and dropout over [rows, width], without the overheads that PyTorch's have."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.kernels import norms
from rejoinder.agents.kernels.launch import fusible, launch, threads_for
from rejoinder.agents.products import linear
from rejoinder.runtime.devices import product_type

NOTHING = torch.empty(0, 0)


class AutocastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], left in the precision of products."""
        return linear(input, self.weight, self.bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], back in the weights' precision."""
        return linear(input, self.weight, self.bias, exact=True)


def _chance(rate: float, training: bool) -> tuple[float, int]:
    """The rate in force, and a seed from torch's generator."""
    return (float(rate), int(torch.randint(2**32, ()))) if training and rate else (0.0, 0)


class Norm(nn.LayerNorm):
    """Layer normalisation and then dropout, for a matrix product to read."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__(width, eps=norms.EPSILON)
        self.rate = dropout

    def forward(self, input: Tensor) -> Tensor:
        if not fusible(input):
            return F.dropout(super().forward(input), self.rate, self.training)
        if not torch.is_grad_enabled():
            return self.fused(input)[0]
        return _Norm.apply(self, input, self.weight, self.bias)

    def fused(self, inputs: Tensor) -> tuple[Tensor, tuple[float, int]]:
        """The outputs, and the dropout that `backward` must repeat."""
        chance, gain = _chance(self.rate, self.training), self.weight
        out = torch.empty(inputs.shape, dtype=product_type(gain))
        launch(norms.normalise, threads_for(inputs.numel()), inputs, gain, self.bias, *chance, out)
        return out, chance

    def backward(self, grad: Tensor, inputs: Tensor, chance: tuple[float, int], onto: Tensor) -> Tensor:
        """Adds the inputs' gradient to `onto`, and returns the gain's and the bias's, [2, width]."""
        threads = threads_for(inputs.numel())
        affine = torch.zeros(threads, 2, inputs.shape[1])
        launch(norms.normalise_backward, threads, grad, inputs, self.weight, *chance, onto, affine)
        return affine.sum(0)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, inputs: Tensor, *_: Tensor) -> Tensor:
        out, ctx.chance = norm.fused(inputs)
        ctx.norm = norm
        ctx.save_for_backward(inputs)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        grad_inputs = torch.zeros(inputs.shape)
        return None, grad_inputs, *ctx.norm.backward(grads[0], inputs, ctx.chance, grad_inputs)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor, onto: Tensor | None = None) -> Tensor:
        """The thinned `input`, added to `onto` if there is one."""
        if not fusible(input):
            thinned = super().forward(input)
            return thinned if onto is None else onto + thinned
        chance = _chance(self.p, self.training)
        if onto is None and not chance[0]:
            return input
        return (_Drop.apply if torch.is_grad_enabled() else _dropped)(input, onto, chance)


def _dropped(
    inputs: Tensor, onto: Tensor | None, chance: tuple[float, int], dtype: torch.dtype = torch.float32
) -> Tensor:
    out = torch.empty(inputs.shape, dtype=dtype)
    launch(norms.drop, threads_for(out.numel()), inputs, *chance, NOTHING if onto is None else onto, out)
    return out


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, onto: Tensor | None, chance: tuple[float, int]) -> Tensor:
        ctx.chance, ctx.dtype = chance, inputs.dtype
        return _dropped(inputs, onto, chance)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (
            _dropped(grads[0], None, ctx.chance, ctx.dtype),
            grads[0] if ctx.needs_input_grad[1] else None,
            None,
        )
