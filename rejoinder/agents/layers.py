"""PyTorch's linear layer and dropout, without the overheads that they have on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] -> [rows, out], in bfloat16 under mixed precision."""
    if not (inputs.is_cpu and torch.is_autocast_enabled("cpu")):
        return F.linear(inputs, weight, bias)
    # oneDNN compiles a kernel for each new shape, and packed batches all differ: round the rows up.
    rows = len(inputs)
    extra = -rows % max(8, 1 << max(0, rows.bit_length() - 4))
    if not extra:
        return F.linear(inputs, weight, bias)
    return F.linear(F.pad(inputs.bfloat16(), (0, 0, 0, extra)), weight, bias)[:rows]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], back in the weights' precision."""
        return linear(input, self.weight, self.bias).to(self.weight.dtype)


class Dropout(nn.Dropout):
    """Draws one random byte a value, ten times faster; the rate is rounded down to 256ths."""

    def forward(self, input: Tensor) -> Tensor:
        dropped = int(self.p * 256)
        if not (self.training and dropped and input.is_cpu):
            return F.dropout(input, dropped / 256, self.training)
        words = torch.empty(-(-input.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.uint8)[: input.numel()].view(input.shape) >= dropped
        return input * kept.view(torch.uint8).to(input.dtype).mul_(256 / (256 - dropped))
