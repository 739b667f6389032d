"""The simple recurrent unit (Lei et al. 2018), in the form of Kawano et al. 2019, eq. 11-15.

Its gates do not depend on the previous state, so a layer is one matrix product over all tokens and then
a linear scan. Autograd would record every step of the scan; the backward pass here is one reverse scan.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rejoinder.agents.layers import Dropout, linear


def _scan(product: Tensor, skip: Tensor, first: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """The outputs and the memory, then what the backward pass needs; each [tokens, width]."""
    value, forget, reset = (part.to(skip.dtype, copy=True) for part in product.chunk(3, 1))
    forget.sigmoid_()
    reset.sigmoid_()
    memory, previous = torch.empty_like(value), first
    for size, v, f, c in zip(sizes, *(part.split(sizes) for part in (value, forget, memory)), strict=True):
        previous = torch.lerp(v, previous[:size], f, out=c)
    squashed = (memory * 2).sigmoid_().mul_(2).sub_(1)  # tanh, whose own kernel is several times slower
    return torch.lerp(skip, squashed, reset), memory, value, forget, reset, squashed


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Tensor, skip: Tensor, first: Tensor, sizes: list[int]) -> Tensor:
        outputs, memory, value, forget, reset, squashed = _scan(product, skip, first, sizes)
        ctx.save_for_backward(torch.sub(memory, value, out=value), forget, reset, squashed, skip)
        ctx.sizes, ctx.dtype = sizes, product.dtype
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (grad,) = grads
        carried, forget, reset, squashed, skip = ctx.saved_tensors
        grad_squashed = grad * reset
        grad_skip = grad - grad_squashed
        grad_memory = torch.ops.aten.tanh_backward(grad_squashed, squashed)
        steps, gates = grad_memory.split(ctx.sizes), forget.split(ctx.sizes)
        for time in range(len(steps) - 1, 0, -1):
            steps[time - 1][: ctx.sizes[time]].addcmul_(steps[time], gates[time])
        grad_first = steps[0] * gates[0]
        grad_value = grad_memory.addcmul_(grad_memory, forget, value=-1)
        grad_product = grad.new_empty(len(grad), 3, grad.shape[1], dtype=ctx.dtype)
        grad_product[:, 0] = grad_value
        # forget * (previous - value) is memory - value, so the previous states need no gathering.
        grad_product[:, 1] = grad_value.mul_(carried)
        grad_product[:, 2] = torch.sub(squashed, skip, out=grad_squashed).mul_(grad_skip).mul_(reset)
        return grad_product.flatten(1), grad_skip, grad_first, None


class SRULayer(nn.Module):
    """Normalises and drops out the input of the matrix product, but not the highway around it."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)
        self.weight = nn.Parameter(torch.randn(3 * width, width) * width**-0.5)
        self.gate_bias = nn.Parameter(torch.zeros(2 * width))

    def _product(self, inputs: Tensor) -> Tensor:
        bias = nn.functional.pad(self.gate_bias, (inputs.shape[1], 0))
        return linear(self.dropout(self.norm(inputs)), self.weight, bias)

    def forward(self, inputs: Tensor, first: Tensor, sizes: list[int]) -> Tensor:
        """[tokens, width], packed, from the memory `first` [rows, width] -> [tokens, width]"""
        return _Scan.apply(self._product(inputs), inputs, first, sizes)

    @torch.no_grad()
    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, width] each -> the outputs and the next memory"""
        outputs, memory, *_ = _scan(self._product(inputs), inputs, memory, [len(inputs)])
        return outputs, memory
