"""Muon (Jordan et al. 2024): momentum, made orthogonal, for the square-ish matrices inside a network.

It reaches a lower perplexity than Adam in the same time. `torch.optim.Muon` is not used because it makes
pretraining slower: it needs five Newton-Schulz steps for our three, repeats them on every rank, and
multiplies in bfloat16 even on processors that must emulate it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rejoinder.agents.products import batched
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import product_type

MOMENTUM = 0.9
STEPS = ((8.0629, -22.3795, 15.6215), (3.8207, -2.6895, 0.485), (3.1501, -2.2368, 0.4389))
"""The coefficients of each Newton-Schulz step: the odd quintic that comes closest to 1 on the range that the
step before leaves, widened by 3% for rounding. Together they take singular values from [0.005, 1] to
[0.47, 1.53]."""


class Muon(torch.optim.Optimizer):
    def __init__(
        self, weights: Iterable[Tensor], learning_rate: float, weight_decay: float, lowered: bool = False
    ) -> None:
        """If `lowered`, ranks send each other their directions in bfloat16."""
        super().__init__(weights, {"lr": learning_rate, "weight_decay": weight_decay})
        self.lowered = lowered

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            batches = _batches([weight for weight in group["params"] if weight.grad is not None])
            # Every rank keeps the momentum, for the checkpoint, but only one turns it into a direction.
            owners = ranks.dealt([len(b) * b[0].numel() * min(b[0].shape) for b in batches])
            found = [self._directions(*pair) for pair in zip(batches, owners, strict=True)]
            sent_as = torch.bfloat16 if self.lowered else group["params"][0].dtype
            for weights, directions in zip(batches, ranks.pooled(found, owners, sent_as), strict=True):
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                # Scaled to the size of a typical Adam step (Liu et al. 2025).
                size = group["lr"] * 0.2 * max(weights[0].shape) ** 0.5
                torch._foreach_add_(weights, directions.unbind(), alpha=-size)

    def _directions(self, weights: list[Any], owner: int) -> Tensor:
        """[weights, rows, columns], which is left blank on any rank but `owner`."""
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        grads, momenta = [w.grad for w in weights], [self.state[w]["momentum"] for w in weights]
        torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
        if owner != ranks.rank():
            return grads[0].new_empty(len(grads), *grads[0].shape)
        torch._foreach_lerp_(grads, momenta, MOMENTUM)
        # In the weights' type, which ranks agree on even where only some of them multiply in bfloat16.
        return orthogonalised(torch.stack(grads) if len(grads) > 1 else grads[0][None]).to(grads[0].dtype)


def _batches(weights: list[Tensor]) -> list[list[Tensor]]:
    """A GPU takes all of one shape at once. A CPU takes one at a time, which stays in its cache."""
    alike = defaultdict(list)
    for index, weight in enumerate(weights):
        alike[index if weight.is_cpu else weight.shape].append(weight)
    return list(alike.values())


def orthogonalised(matrices: Tensor) -> Tensor:
    """`matrices` [count, rows, columns] with singular values pushed towards 1 by Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    norms = matrices.flatten(1).norm(dim=1).clamp(min=1e-7)[:, None, None]
    result = (matrices * norms.reciprocal()).to(product_type(matrices))
    for a, b, c in STEPS:
        gram = batched(result.mT, result) if tall else batched(result, result.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        result = batched(result, factor) if tall else batched(factor, result)
    return result
