"""A pretrained model's linear maps, through our own products.

The base model's weights never change, so they are packed once. PyTorch would pack them again in every call,
which is dear beside the arithmetic for the few rows of a decoding step. For an adapter's narrow maps, it
would spend most of the time compiling code for each new number of rows.
"""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from rejoinder.agents.products import Matrix, kernel_takes, linear
from rejoinder.runtime.devices import product_type

MOST_BYTES = 1 << 30
"""Packed weights are a second copy, so a larger model goes without."""


class Packed:
    """One frozen map, in both directions."""

    def __init__(self, part: Any) -> None:
        self.part, weight = part, part.weight.detach()
        self.forward = Matrix(weight if type(part) is nn.Linear else weight.T, part.bias, weight.dtype)

    @cached_property
    def backward(self) -> Matrix:
        return Matrix(self.forward.weight.T, None, self.forward.dtype)


def pack(network: nn.Module) -> dict[int, Packed]:
    """By the identity of each weight, which the result holds. Nothing is copied until a map is used."""
    if sum(weight.nbytes for weight in network.parameters()) > MOST_BYTES:
        return {}
    return {id(part.weight): Packed(part) for part in _maps(network)}


def use_packed(view: nn.Module, packed: dict[int, Packed]) -> None:
    """Changes `view`, a model over the packed weights, which may have an adapter."""
    for part in _maps(view):
        if id(part.weight) in packed:
            part.forward = partial(_frozen, packed[id(part.weight)], part.forward)
    for name, part in view.named_modules():
        if "lora_" in name and type(part) is nn.Linear:
            part.forward = partial(_adapter, part)  # type: ignore[method-assign]


def _maps(network: nn.Module) -> list[Any]:
    """transformers' Conv1D is a linear map whose weight is stored transposed."""
    return [part for part in network.modules() if type(part) is nn.Linear or type(part).__name__ == "Conv1D"]


def _frozen(packed: Packed, plain: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not kernel_takes(rows, packed.forward.dtype):
        return plain(inputs)
    learns = torch.is_grad_enabled() and inputs.requires_grad
    return (_Frozen.apply(rows, packed) if learns else packed.forward(rows)).view(*inputs.shape[:-1], -1)


def _adapter(part: nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not kernel_takes(rows, product_type(part.weight)):
        return nn.Linear.forward(part, inputs)
    return linear(rows, part.weight, part.bias).view(*inputs.shape[:-1], -1)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Packed) -> Tensor:
        ctx.packed, ctx.dtype = packed, rows.dtype
        return packed.forward(rows.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.packed.backward(grads[0], ctx.dtype), None
