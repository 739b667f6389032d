"""Matrix products and their gradients, by whichever route is fastest on the device."""

from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents import kernels
from rejoinder.agents.kernels import threads_for
from rejoinder.runtime.devices import cached_for_weights, product_type

FEW_ROWS, MANY_ROWS = 16, 48


@cache
def _most_rows() -> float:
    """The most rows for our kernel. It needs AVX-512 BF16, and does not use AMX as PyTorch's oneDNN does."""
    from numba.core.registry import cpu_target

    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return -1 if "+avx512bf16" not in features else FEW_ROWS if "+amx-bf16" in features else np.inf


def kernel_takes(rows: Tensor, dtype: torch.dtype) -> bool:
    usable = dtype is torch.bfloat16 and kernels.applies("products", rows, or_bfloat16=True)
    return usable and rows.shape[0] <= _most_rows()


def _onednn_takes(rows: Tensor, dtype: torch.dtype) -> bool:
    """PyTorch multiplies float32 with MKL, which on an AMD CPU has a quarter of the speed of its oneDNN."""
    usable = dtype is torch.float32 and kernels.applies("products", rows) and _has_onednn()
    return usable and rows.shape[0] >= MANY_ROWS


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_f"))


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the operator that PyTorch's own compiler uses."""
    bias = None if bias is None else bias.expand(len(weight)).contiguous()
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


def _padded(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`rows` in `dtype`. oneDNN compiles code for each new shape, and packed batches all differ, so rows of
    zeros make their number up to a round one."""
    compiled = rows.is_cpu and (dtype is torch.bfloat16 or _onednn_takes(rows, dtype))
    extra = -len(rows) % max(8, 1 << max(0, len(rows).bit_length() - 5))
    return F.pad(rows.to(dtype), (0, 0, 0, extra)) if compiled and extra else rows.to(dtype)


class Matrix:
    """`weight` [out, in], and a `bias`, made ready for products in `dtype`, without gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.bias, self.dtype = weight, bias, dtype
        self.outputs, self.size = weight.shape[0], weight.numel()

    @cached_property
    def _rounded(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.to(self.dtype), None if self.bias is None else self.bias.to(self.dtype)

    @cached_property
    def _packed(self) -> tuple[np.ndarray, np.ndarray]:
        weight, threads, panel = self.weight, threads_for(self.size // 4), kernels.tiles.PANEL
        # Made by torch, whose memory is aligned to a cache line.
        panels = torch.empty(-(-len(weight) // panel), -(-weight.shape[1] // 2), panel, dtype=torch.uint32)
        if weight.is_contiguous():
            kernels.products.pack(threads, weight, panels)
        else:
            kernels.products.pack_transposed(threads, weight.T, panels)
        bias = torch.zeros(len(weight)) if self.bias is None else self.bias.float().expand(len(weight))
        return panels.numpy(), bias.contiguous().numpy()

    def __call__(self, inputs: Tensor, result: torch.dtype | None = None) -> Tensor:
        """[rows, in] -> [rows, out], of type `result` or else in the precision of the product."""
        rows, result = inputs.shape[0], result or self.dtype
        if not kernel_takes(inputs, self.dtype):
            multiply = _onednn if _onednn_takes(inputs, self.dtype) else F.linear
            out = multiply(_padded(inputs, self.dtype), *self._rounded)
            # Shrunk in place, because autograd would not let the caller change a slice.
            return (out if out.shape[0] == rows else out.resize_(rows, self.outputs)).to(result)
        if inputs.shape[1:] != self.weight.shape[1:]:  # the kernel would run past its buffers
            raise ValueError(f"Cannot multiply {list(inputs.shape)} by weights of {list(self.weight.shape)}.")
        out = torch.empty(rows, self.outputs, dtype=result)
        kernels.products.multiply(threads_for(self.size * (rows + 8) // 128), inputs, *self._packed, out)
        return out


def prepared(weight: Tensor, bias: Tensor | None = None) -> Matrix:
    """A `Matrix` in the current precision, reused while the weights stay the same."""
    dtype = product_type(weight)
    return cached_for_weights(
        [weight] if bias is None else [weight, bias], dtype, lambda: Matrix(weight, bias, dtype)
    )


def weight_gradients(
    grad: Tensor, inputs: Tensor, dtype: torch.dtype, biased: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a product's weight and bias, from its `inputs` and its outputs' `grad`."""
    if _onednn_takes(grad, dtype) and inputs.dtype is dtype:
        # Only the left operand is copied to be transposed, and `inputs` is the narrower.
        weight = _onednn(_padded(inputs, dtype).T, _padded(grad, dtype).T).T.contiguous()
        return weight, grad.sum(0) if biased else None
    if not kernel_takes(grad, dtype):
        grad = _padded(grad, dtype)
        return grad.T @ _padded(inputs, dtype), grad.sum(0) if biased else None
    weight, bias = torch.empty(grad.shape[1], inputs.shape[1]), torch.zeros(grad.shape[1] * biased)
    kernels.products.weight_gradient(
        threads_for(weight.numel() * len(grad) // 128), grad, inputs, weight, bias
    )
    return weight, bias if biased else None


def batched(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm` without gradients."""
    if len(left) > 1 or not kernel_takes(left[0], left.dtype):
        return left @ right
    if left.is_contiguous():
        return Matrix(right[0].T, None, left.dtype)(left[0])[None]
    return weight_gradients(left[0].T, right[0], left.dtype)[0].to(left.dtype)[None]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """[rows, in] -> [rows, out]. Under mixed precision the result is bfloat16, unless `exact`."""
    result = weight.dtype if exact else None
    if not torch.is_grad_enabled():
        return prepared(weight, bias)(inputs, result)
    if weight.is_cpu and ((dtype := product_type(weight)) is torch.bfloat16 or _onednn_takes(inputs, dtype)):
        return _Linear.apply(inputs, weight, bias, result)
    out = F.linear(inputs, weight, bias)
    return out.to(weight.dtype) if exact else out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, result: torch.dtype | None
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.dtype = product_type(weight)
        return prepared(weight, bias)(inputs, result)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted, grad = ctx.saved_tensors, ctx.needs_input_grad, grads[0].contiguous()
        back = Matrix(weight.T, None, ctx.dtype)(grad, inputs.dtype) if wanted[0] else None
        return back, *weight_gradients(grad, inputs, ctx.dtype, wanted[2]), None
