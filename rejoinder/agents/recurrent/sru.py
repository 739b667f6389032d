"""The simple recurrent unit (Lei et al. 2018), in the form of Kawano et al. 2019, eq. 11-15.

Its gates do not depend on the previous state, so a layer is one matrix product over all tokens and then
a linear scan, which a kernel does in one pass.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.kernels.launch import fusible, launch, threads_for
from rejoinder.agents.kernels.scan import scan, scan_backward
from rejoinder.agents.packing import Packing
from rejoinder.agents.products import Matrix, linear, prepared, weight_gradients
from rejoinder.agents.recurrent.layers import NOTHING, Norm
from rejoinder.runtime.devices import cached_for_weights, product_type

_AT_ONCE = torch.zeros(1, dtype=torch.long)


class SRULayer(nn.Module):
    """Normalises and drops out the input of the matrix product, but not the highway around it."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.norm = Norm(width, dropout)
        self.weight = nn.Parameter(torch.randn(3 * width, width) * width**-0.5)
        self.gate_bias = nn.Parameter(torch.zeros(2 * width))

    def forward(self, inputs: Tensor, first: Tensor, packing: Packing) -> Tensor:
        """[tokens, width], packed, from the memory `first` [rows, width], longest row first."""
        if fusible(inputs):
            if not torch.is_grad_enabled():
                return self.fused(inputs, first, packing.starts, packing.ranked)[0]
            return _Layer.apply(
                self, packing, inputs, first, self.weight, self.gate_bias, *self.norm.parameters()
            )
        gates = self._product(inputs)
        if inputs.is_cuda and inputs.dtype is torch.float32 and _has_triton():
            from rejoinder.agents.kernels.scan_cuda import Scan

            return Scan.apply(gates, inputs, first, packing.starts, packing.ranked)
        outputs, memory = [], first
        for now, skip in zip(gates.split(packing.sizes), inputs.split(packing.sizes), strict=True):
            output, memory = _cell(now, skip, memory[: len(skip)])
            outputs.append(output)
        return torch.cat(outputs)

    @torch.no_grad()
    def step(self, inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, width] each -> the outputs and the next memory"""
        if fusible(inputs):
            return self.fused(inputs, memory, _AT_ONCE, torch.ones(inputs.shape[0], dtype=torch.long))[:2]
        return _cell(self._product(inputs), inputs, memory)

    def _product(self, inputs: Tensor) -> Tensor:
        bias = cached_for_weights(
            [self.gate_bias], "bias", lambda: F.pad(self.gate_bias, (inputs.shape[1], 0))
        )
        return linear(self.norm(inputs), self.weight, bias)

    def fused(
        self, inputs: Tensor, first: Tensor, starts: Tensor, lengths: Tensor, earlier: Tensor = NOTHING
    ) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
        """The layer on a CPU: its outputs, the last memory, and what the backward pass needs."""
        normed, chance = self.norm.fused(inputs)
        width = inputs.shape[1]
        memory, out = first.clone(memory_format=torch.contiguous_format), torch.empty(inputs.shape)
        given = (
            prepared(self.weight)(normed).view(-1, 3, width),
            self.gate_bias.view(2, width),
            inputs,
            starts,
            lengths,
        )
        launch(scan, threads_for(3 * out.numel()), *given, memory, earlier, out)
        return out, memory, (normed, chance, given)


def _cell(given: Tensor, skip: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    value, gates = given.to(skip.dtype).tensor_split([skip.shape[1]], 1)
    forget, reset = gates.sigmoid().chunk(2, 1)
    memory = torch.lerp(value, memory, forget)
    return torch.lerp(skip, memory.tanh(), reset), memory


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


class _Layer(torch.autograd.Function):
    """One node for the whole layer, so that each kernel writes straight into the next product's buffer."""

    @staticmethod
    def forward(
        ctx: Any, layer: SRULayer, packing: Packing, inputs: Tensor, first: Tensor, *_: Tensor
    ) -> Tensor:
        earlier = torch.empty(inputs.shape, dtype=product_type(layer.weight))
        out, _, (normed, ctx.chance, given) = layer.fused(  # type: ignore[assignment]
            inputs, first, packing.starts, packing.ranked, earlier
        )
        ctx.norm = layer.norm
        ctx.save_for_backward(normed, layer.weight, *given, earlier)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        normed, weight, *given = ctx.saved_tensors
        (tokens, width), inputs, lengths = grads[0].shape, given[2], given[4]
        threads = threads_for(3 * tokens * width)
        grad_product, grad_inputs = normed.new_empty(tokens, 3 * width), torch.empty(tokens, width)
        grad_first, grad_bias = torch.zeros(len(lengths), width), torch.zeros(threads, 2, width)
        found = grad_product.view(-1, 3, width), grad_inputs, grad_first, grad_bias
        launch(scan_backward, threads, grads[0], *given, *found)
        grad_normed = Matrix(weight.T, None, normed.dtype)(grad_product)
        affine = ctx.norm.backward(grad_normed, inputs, ctx.chance, grad_inputs)
        grad_weight = weight_gradients(grad_product, normed, normed.dtype)[0]
        return None, None, grad_inputs, grad_first, grad_weight, grad_bias.sum(0).flatten(), *affine
