"""Linear layers, normalisation and dropout over [rows, width], without the overheads that PyTorch's have."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.kernels import norms
from rejoinder.agents.kernels.launch import fusible, launch, threads_for
from rejoinder.runtime.devices import once, product_type

NOTHING = torch.empty(0, 0)


def room(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """A CPU buffer whose rows past `rows` are zero. oneDNN compiles a bfloat16 kernel for each new shape,
    and packed batches all differ, so the rows are rounded up."""
    extra = -rows % max(8, 1 << max(0, rows.bit_length() - 5)) if dtype is torch.bfloat16 else 0
    buffer = torch.empty(rows + extra, width, dtype=dtype)
    if extra:
        buffer[rows:].zero_()
    return buffer


def _roomy(values: Tensor, dtype: torch.dtype) -> Tensor:
    buffer = room(*values.shape, dtype)  # type: ignore[call-arg]
    if buffer.shape == values.shape and values.dtype is dtype:
        return values
    buffer[: len(values)].copy_(values)
    return buffer


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Without gradients."""
    return weight if weight.dtype is dtype else once(weight, dtype, lambda: weight.detach().to(dtype))


def _product(padded: Tensor, weight: Tensor, bias: Tensor | None, rows: int) -> Tensor:
    # Shrunk in place, because autograd would not let the caller change a slice.
    return F.linear(padded, weight, bias).resize_(rows, len(weight))


def column_sums(padded: Tensor) -> Tensor:
    """As a product, which in bfloat16 is several times faster than `sum`."""
    return (padded.new_ones(1, len(padded)) @ padded)[0]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        padded, weight = _roomy(inputs, dtype), rounded(weight, dtype)
        ctx.save_for_backward(padded, weight)
        return _product(padded, weight, None if bias is None else rounded(bias, dtype), inputs.shape[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (padded, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad = _roomy(grads[0], weight.dtype)
        return (
            (grad @ weight).resize_(len(grads[0]), weight.shape[1]) if wanted[0] else None,
            grad.T @ padded if wanted[1] else None,
            column_sums(grad) if wanted[2] else None,
            None,
        )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] -> [rows, out], in bfloat16 under mixed precision."""
    dtype = product_type(weight)
    if dtype is not torch.bfloat16 or (torch.is_grad_enabled() and not weight.is_cpu):
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        return _Product.apply(inputs, weight, bias, dtype)
    padded = _roomy(inputs, dtype) if weight.is_cpu else inputs
    bias = None if bias is None else rounded(bias, dtype)
    return _product(padded, rounded(weight, dtype), bias, inputs.shape[0])


class Product(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], left in the precision of products."""
        return linear(input, self.weight, self.bias)


class Linear(Product):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], back in the weights' precision."""
        return super().forward(input).to(self.weight.dtype)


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
            return self.into_room(input)[0].resize_(input.shape)
        return _Norm.apply(self, input, self.weight, self.bias)

    def into_room(self, inputs: Tensor) -> tuple[Tensor, tuple[float, int]]:
        """The outputs, in a `room`, and the dropout that `backward` must repeat."""
        chance, gain = _chance(self.rate, self.training), self.weight
        out = room(*inputs.shape, product_type(gain))  # type: ignore[call-arg]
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
        out, ctx.chance = norm.into_room(inputs)
        ctx.norm = norm
        ctx.save_for_backward(inputs)
        return out.resize_(inputs.shape)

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
