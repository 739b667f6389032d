"""Muon (Jordan et al. 2024): momentum, made orthogonal, for the square-ish matrices inside a network.

It reaches a lower perplexity than Adam in the same time. PyTorch's own always multiplies in bfloat16,
which is many times slower on processors that lack it; this one follows the precision around it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                direction = orthogonalised(weight.grad.lerp(momentum, MOMENTUM))
                # Scaled to the size of a typical Adam step (Liu et al. 2025).
                rate = group["lr"] * 0.2 * max(weight.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(
                    direction.to(weight.dtype), alpha=-rate
                )


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values pushed towards 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    result = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = result.T @ result if tall else result @ result.T
        factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = torch.addmm(result, *((result, factor) if tall else (factor, result)), beta=3.4445)
    return result
