"""Matrix products and their gradients, by whichever route is fastest on the device."""

from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba.core.registry import cpu_target
from torch import Tensor

from rejoinder.agents.kernels import products as kernels
from rejoinder.agents.kernels.launch import Array, array, launch, threads_for
from rejoinder.agents.kernels.tiles import PANEL
from rejoinder.runtime.devices import cached_for_weights, product_type

FEW_ROWS = 16


@cache
def _most_rows() -> float:
    """That our kernel should take. It does not use AMX, so where there is that, oneDNN gets all but a few."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return -1 if "+avx512bf16" not in features else FEW_ROWS if "+amx-bf16" in features else np.inf


def _ours(rows: Tensor, dtype: torch.dtype) -> bool:
    return dtype is torch.bfloat16 and rows.is_cpu and rows.shape[0] <= _most_rows()


def _for_library(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """oneDNN compiles a bfloat16 kernel for each new shape, and packed batches all differ, so it gets zero
    rows up to a round number."""
    if dtype is not torch.bfloat16 or not rows.is_cpu:
        return rows.to(dtype)
    return F.pad(rows.to(dtype), (0, 0, 0, -len(rows) % max(8, 1 << max(0, len(rows).bit_length() - 5))))


class Matrix:
    """`weight` [out, in], and a `bias`, made ready for products in `dtype`, without gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias, self.dtype = weight, bias, dtype
        self.outputs, self.size = weight.shape[0], weight.numel()

    @cached_property
    def _rounded(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.to(self.dtype), None if self.bias is None else self.bias.to(self.dtype)

    @cached_property
    def _laid_out(self) -> tuple[Array, Array]:
        weight, threads = self.weight, threads_for(self.size // 4)
        # From torch, whose memory is aligned to a cache line.
        panels = array(
            torch.empty(-(-len(weight) // PANEL), -(-weight.shape[1] // 2), PANEL, dtype=torch.uint32)
        )
        if weight.is_contiguous():
            launch(kernels.lay_out, threads, weight, panels)
        else:
            launch(kernels.lay_out_across, threads, weight.T, panels)
        return panels, np.zeros(len(weight), np.float32) if self.bias is None else array(self.bias)

    def __call__(self, inputs: Tensor, result: torch.dtype | None = None) -> Tensor:
        """[rows, in] -> [rows, out], of type `result` or else in the precision of the product."""
        rows, result = inputs.shape[0], result or self.dtype
        if not _ours(inputs, self.dtype):
            out = F.linear(_for_library(inputs, self.dtype), *self._rounded)
            # Shrunk in place, because autograd would not let the caller change a slice.
            return (out if out.shape[0] == rows else out.resize_(rows, self.outputs)).to(result)
        if inputs.shape[1:] != self.weight.shape[1:]:  # the kernel would run past its buffers
            raise ValueError(f"Cannot multiply {list(inputs.shape)} by weights of {list(self.weight.shape)}.")
        out = torch.empty(rows, self.outputs, dtype=result)
        kernels.multiply(
            threads_for(self.size * (rows + 8) // 128), array(inputs), *self._laid_out, array(out)
        )
        return out


def prepared(weight: Tensor, bias: Tensor | None = None) -> Matrix:
    """In the precision in force."""
    dtype = product_type(weight)
    return cached_for_weights(
        [weight] if bias is None else [weight, bias], dtype, lambda: Matrix(weight, bias, dtype)
    )


def weight_gradients(
    grad: Tensor, inputs: Tensor, dtype: torch.dtype, biased: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Of a product's weight and bias, from its `inputs` and the gradient of its outputs."""
    if not _ours(grad, dtype):
        grad = _for_library(grad, dtype)
        return grad.T @ _for_library(inputs, dtype), grad.sum(0) if biased else None
    weight, bias = torch.empty(grad.shape[1], inputs.shape[1]), torch.zeros(grad.shape[1] * biased)
    launch(kernels.correlate, threads_for(weight.numel() * len(grad) // 128), grad, inputs, weight, bias)
    return weight, bias if biased else None


def batched(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm` without gradients."""
    if len(left) > 1 or not _ours(left[0], left.dtype):
        return left @ right
    if left.is_contiguous():
        return Matrix(right[0].T, None, left.dtype)(left[0])[None]
    return weight_gradients(left[0].T, right[0], left.dtype)[0].to(left.dtype)[None]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """[rows, in] -> [rows, out]. Under mixed precision the result is bfloat16, unless `exact`."""
    tracked, result = torch.is_grad_enabled(), weight.dtype if exact else None
    if not tracked:
        return prepared(weight, bias)(inputs, result)
    if weight.is_cpu and product_type(weight) is torch.bfloat16:
        return _Linear.apply(inputs, weight, bias, result)
    out = F.linear(inputs, weight, bias)
    return out.to(weight.dtype) if exact else out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, result: torch.dtype | None
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return prepared(weight, bias)(inputs, result)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted, grad = ctx.saved_tensors, ctx.needs_input_grad, grads[0].contiguous()
        back = Matrix(weight.T, None, torch.bfloat16)(grad, inputs.dtype) if wanted[0] else None
        return back, *weight_gradients(grad, inputs, torch.bfloat16, wanted[2]), None
