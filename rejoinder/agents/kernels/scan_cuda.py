"""The SRU's recurrence on a GPU: one launch for all time steps. The layout is that of `scan`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 128


@triton.jit
def _gates(product: tl.tensor, at: tl.tensor, columns: tl.tensor, inside: tl.tensor, width: int) -> tl.tuple:
    base = product + at * 3 * width + columns
    value = tl.load(base, inside).to(tl.float32)
    forget = tl.sigmoid(tl.load(base + width, inside).to(tl.float32))
    return value, forget, tl.sigmoid(tl.load(base + 2 * width, inside).to(tl.float32))


@triton.jit
def _forward(
    product: tl.tensor,
    skip: tl.tensor,
    first: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    earlier: tl.tensor,
    out: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    memory = tl.load(first + row * width + columns, inside)
    for time in range(tl.load(lengths + row).to(tl.int32)):
        at = tl.load(starts + time) + row
        cell = at * width + columns
        value, forget, reset = _gates(product, at, columns, inside, width)
        tl.store(earlier + cell, memory, inside)
        memory = value + forget * (memory - value)
        x = tl.load(skip + cell, inside)
        tl.store(out + cell, x + reset * (2 * tl.sigmoid(2 * memory) - 1 - x), inside)


@triton.jit
def _backward(
    grad: tl.tensor,
    product: tl.tensor,
    skip: tl.tensor,
    earlier: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    grad_product: tl.tensor,
    grad_skip: tl.tensor,
    grad_first: tl.tensor,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, length = columns < width, tl.load(lengths + row).to(tl.int32)
    carried = tl.zeros([BLOCK], tl.float32)
    for ago in range(length):
        at = tl.load(starts + length - 1 - ago) + row
        cell, gates = at * width + columns, grad_product + at * 3 * width + columns
        value, forget, reset = _gates(product, at, columns, inside, width)
        gap, given = tl.load(earlier + cell, inside) - value, tl.load(grad + cell, inside)
        squashed = 2 * tl.sigmoid(2 * (value + forget * gap)) - 1
        carried += given * reset * (1 - squashed * squashed)
        tl.store(grad_skip + cell, given * (1 - reset), inside)
        tl.store(gates, carried * (1 - forget), inside)
        tl.store(gates + width, carried * (1 - forget) * forget * gap, inside)
        tl.store(
            gates + 2 * width, given * (1 - reset) * reset * (squashed - tl.load(skip + cell, inside)), inside
        )
        carried *= forget
    tl.store(grad_first + row * width + columns, carried, inside)


def _launch(kernel: Any, rows: int, width: int, *tensors: Tensor) -> None:
    with torch.cuda.device(tensors[0].device):
        kernel[rows, triton.cdiv(width, BLOCK)](*(t.contiguous() for t in tensors), width, BLOCK)


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Tensor, skip: Tensor, first: Tensor, starts: Tensor, lengths: Tensor
    ) -> Tensor:
        earlier, out = skip.new_empty(skip.shape), skip.new_empty(skip.shape)
        _launch(_forward, *first.shape, product, skip, first, starts, lengths, earlier, out)
        ctx.save_for_backward(product, skip, earlier, starts, lengths)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        product, skip, *_, lengths = ctx.saved_tensors
        shape = len(lengths), skip.shape[1]
        found = product.new_empty(product.shape), skip.new_empty(skip.shape), skip.new_empty(shape)
        _launch(_backward, *shape, grads[0], *ctx.saved_tensors, *found)
        return *found, None, None
