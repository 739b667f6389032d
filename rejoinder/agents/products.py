"""Matrix products, by whichever route is fastest in bfloat16 on a CPU."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.agents.kernels.launch import launch, threads_for
from rejoinder.agents.kernels.products import multiply
from rejoinder.runtime.devices import has_bfloat16, once, product_type

FEW_ROWS = 5
LARGE = 2_000_000
"""A matrix of this many weights is laid out for oneDNN once, and not in every product."""

_NO_BIAS = torch.empty(0, dtype=torch.bfloat16)
_ONEDNN = has_bfloat16("cpu") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def room(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """A CPU buffer whose rows past `rows` are zero. oneDNN compiles a bfloat16 kernel for each new shape,
    and packed batches all differ, so the rows are rounded up."""
    rounding = dtype is torch.bfloat16 and rows > FEW_ROWS
    extra = -rows % max(8, 1 << max(0, rows.bit_length() - 5)) if rounding else 0
    buffer = torch.empty(rows + extra, width, dtype=dtype)
    if extra:
        buffer[rows:].zero_()
    return buffer


def _roomy(values: Tensor) -> Tensor:
    rows, width = values.shape
    if rows <= FEW_ROWS or (buffer := room(rows, width, torch.bfloat16)).shape[0] == rows:
        return values.bfloat16()
    buffer[:rows] = values
    return buffer


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Without gradients."""
    return weight if weight.dtype is dtype else once(weight, dtype, lambda: weight.detach().to(dtype))


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without gradients, of operands that already have one type."""
    if not (inputs.is_cpu and inputs.dtype is torch.bfloat16 and weight.is_contiguous()):
        return F.linear(inputs, weight, bias)
    if inputs.shape[0] <= FEW_ROWS:
        out = inputs.new_empty(inputs.shape[0], weight.shape[0])
        launch(
            multiply,
            threads_for(weight.numel() // 8),
            inputs,
            weight,
            _NO_BIAS if bias is None else bias,
            out,
        )
        return out
    if bias is None or not _ONEDNN:
        return F.linear(inputs, weight, bias)
    if weight.numel() > LARGE:
        weight = once(weight, "laid out", partial(torch.ops.mkldnn._reorder_linear_weight, weight))
    # F.linear first fills the result with the bias, which can take as long as the product.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def column_sums(padded: Tensor) -> Tensor:
    """As a product, which in bfloat16 is several times faster than `sum`."""
    return (padded.new_ones(1, len(padded)) @ padded)[0]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] -> [rows, out], in bfloat16 under mixed precision."""
    if product_type(weight) is not torch.bfloat16 or (torch.is_grad_enabled() and not weight.is_cpu):
        return F.linear(inputs, weight, bias)
    if torch.is_grad_enabled():
        return _Linear.apply(inputs, weight, bias)
    return _lowered(inputs, weight, bias)[0]


def _lowered(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The product, and its two operands."""
    padded, weight = _roomy(inputs) if weight.is_cpu else inputs, rounded(weight, torch.bfloat16)
    out = product(padded, weight, None if bias is None else rounded(bias, torch.bfloat16))
    # Shrunk in place, because autograd would not let the caller change a slice.
    return out.resize_(inputs.shape[0], weight.shape[0]), padded, weight


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out, *operands = _lowered(inputs, weight, bias)
        ctx.save_for_backward(*operands)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (padded, weight), wanted, grad = ctx.saved_tensors, ctx.needs_input_grad, _roomy(grads[0])
        return (
            (grad @ weight).resize_(len(grads[0]), weight.shape[1]) if wanted[0] else None,
            grad.T @ padded if wanted[1] else None,
            column_sums(grad) if wanted[2] else None,
        )
