"""The simple recurrent unit (Lei et al. 2018), in the form of Kawano et al. 2019, eq. 11-15.

Its gates do not depend on the previous state, so a layer is one matrix product over all tokens and then
a linear scan, which a kernel does in one pass.
"""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents import kernels
from rejoinder.agents.kernels import threads_for
from rejoinder.agents.packing import Packing
from rejoinder.agents.products import linear
from rejoinder.agents.recurrent.layers import Norm
from rejoinder.runtime.devices import cached_for_weights

NOT_KEPT = np.empty((0, 0), np.float32)


class SRULayer(nn.Module):
    """Normalises and drops out the input of the matrix product, but not the highway around it."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm = Norm(width, dropout)
        self.weight = nn.Parameter(torch.randn(3 * width, width) * width**-0.5)
        self.gate_bias = nn.Parameter(torch.zeros(2 * width))

    def forward(self, inputs: Tensor, first: Tensor, packing: Packing) -> Tensor:
        """[tokens, width], packed, from the memory `first` [rows, width], longest row first."""
        inputs, first = inputs.to(self.weight.dtype), first.to(self.weight.dtype)
        if kernels.applies("scan", inputs):
            product, layout = linear(self.norm(inputs), self.weight), (packing.starts, packing.ranked)
            given: Any = product, self.gate_bias, inputs, first, *(each.numpy() for each in layout)
            return _Scan.apply(*given) if torch.is_grad_enabled() else _scan(*given)[0]
        product = self._biased_product(inputs)
        if inputs.is_cuda and inputs.dtype is torch.float32 and "scan" in kernels.enabled and _has_triton():
            return kernels.scan_cuda.Scan.apply(product, inputs, first, packing.starts, packing.ranked)
        return _plain_scan(product, inputs, first, packing.sizes)[0]

    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, width] each -> the outputs and the next memory"""
        weight = self.weight
        inputs, memory = inputs.to(weight.dtype), memory.to(weight.dtype)
        # The kernel's backward pass takes no gradient for the last memory.
        if torch.is_grad_enabled() or not kernels.applies("scan", inputs):
            return _plain_scan(self._biased_product(inputs), inputs, memory, [len(inputs)])
        product, lengths = linear(self.norm(inputs), weight), np.ones(inputs.shape[0], np.int64)
        return _scan(product, self.gate_bias, inputs, memory, np.zeros(1, np.int64), lengths)

    def _biased_product(self, inputs: Tensor) -> Tensor:
        bias = self.gate_bias
        padded = cached_for_weights([bias], "padded", lambda: F.pad(bias, (len(bias) // 2, 0)))
        return linear(self.norm(inputs), self.weight, padded)


def _plain_scan(product: Tensor, skip: Tensor, memory: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """The outputs, and the memory after each token."""
    value, forget, reset = (part.to(skip.dtype) for part in product.chunk(3, 1))
    memories = []
    for now, gate in zip(value.split(sizes), forget.sigmoid().split(sizes), strict=True):
        memories.append(memory := torch.lerp(now, memory[: len(now)], gate))
    memory = torch.cat(memories) if len(sizes) > 1 else memory
    return torch.lerp(skip, memory.tanh(), reset.sigmoid()), memory


@cache
def _has_triton() -> bool:
    """Triton builds each kernel's launcher from C, on first use."""
    compiler = any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
    return bool(find_spec("triton")) and compiler and Path(sysconfig.get_path("include"), "Python.h").exists()


def _scan(
    product: Tensor,
    bias: Tensor,
    skip: Tensor,
    first: Tensor,
    starts: np.ndarray,
    lengths: np.ndarray,
    earlier: Tensor | np.ndarray = NOT_KEPT,
) -> tuple[Tensor, Tensor]:
    """The outputs, and each row's last memory. `earlier` gets the memory before each token."""
    if first.shape != (lengths.shape[0], skip.shape[1]) or lengths.sum() != skip.shape[0]:
        raise ValueError(f"Inputs {list(skip.shape)} and a state {list(first.shape)} do not fit the rows.")
    memory, out = first.clone(memory_format=torch.contiguous_format), torch.empty(skip.shape)
    width = skip.shape[1]
    given = product.view(-1, 3, width), bias.view(2, width), skip, starts, lengths
    kernels.scan.forward(threads_for(product.numel()), *given, memory, earlier, out)
    return out, memory


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        product, bias, skip, first, starts, lengths = given
        earlier, ctx.layout = product.new_empty(skip.shape), (starts, lengths)
        ctx.save_for_backward(product, bias, skip, first, earlier)
        return _scan(product, bias, skip, first, starts, lengths, earlier)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        product, bias, skip, first, earlier = ctx.saved_tensors
        threads, width = threads_for(product.numel()), skip.shape[1]
        grad_product, grad_skip = product.new_empty(len(skip), 3, width), torch.empty(skip.shape)
        grad_first, grad_bias = torch.zeros(first.shape), torch.zeros(threads, 2, width)
        given = product.view(-1, 3, width), bias.view(2, width), skip, *ctx.layout, earlier
        kernels.scan.backward(threads, grads[0], *given, grad_product, grad_skip, grad_first, grad_bias)
        return grad_product.flatten(1), grad_bias.sum(0).flatten(), grad_skip, grad_first, None, None
