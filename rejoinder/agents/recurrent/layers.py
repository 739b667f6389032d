"""Layers over [rows, width], whose products and dropout are quicker on a CPU than PyTorch's."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rejoinder.agents.products import linear


class AutocastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], left in the precision of products."""
        return linear(input, self.weight, self.bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], back in the weights' precision."""
        return linear(input, self.weight, self.bias, exact=True)


class Norm(nn.LayerNorm):
    """Layer normalisation, in the weights' precision, and then dropout."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__(width)
        self.rate = dropout

    def forward(self, input: Tensor) -> Tensor:
        return dropout(super().forward(input.to(self.weight.dtype)), self.rate * self.training)


def dropout(inputs: Tensor, rate: float) -> Tensor:
    """On a CPU, PyTorch's own draws a random number for every value. Here one 64-bit number serves four."""
    if not rate or not inputs.is_cpu:
        return F.dropout(inputs, rate) if rate else inputs
    seed, count = int(torch.randint(2**62, ())), inputs.numel()
    bits = np.random.SFC64(seed).random_raw(count // 4 + 1).view(np.uint16)[:count]
    kept = torch.from_numpy((bits >= int(rate * 2**16)).view(np.uint8)).view(inputs.shape)
    return inputs * kept.to(inputs.dtype).mul_(1 / (1 - rate))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor, onto: Tensor | None = None) -> Tensor:
        """`input` after dropout, added to `onto` if there is one."""
        dropped = dropout(input, self.p * self.training)
        return dropped if onto is None else onto + dropped
