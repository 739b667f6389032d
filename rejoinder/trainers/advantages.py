"""From rewards to advantages, as pure functions. Every tensor is [episodes, steps], zero where unplayed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rejoinder.runtime import ranks
from rejoinder.runtime.devices import in_float64


def discounted(rewards: Tensor, discount: float) -> Tensor:
    """Each step's return: its reward, plus the later ones, discounted."""
    if discount == 1:
        return rewards.flip(1).cumsum(1).flip(1)
    returns = rewards.clone()
    for step in reversed(range(rewards.shape[1] - 1)):
        returns[:, step] += discount * returns[:, step + 1]
    return returns


def leave_one_out(returns: Tensor, mask: Tensor, group: int | None = None) -> Tensor:
    """The mean return of the other episodes at the same step: of each `group` of adjacent ones, or of every
    rank's whole batch. An episode that has ended stands at its last step's return.

    No episode enters its own baseline, so the gradient stays unbiased.
    """
    steps = torch.arange(returns.shape[1], device=returns.device)
    held = in_float64(returns.gather(1, torch.minimum(steps, (mask.sum(1, keepdim=True) - 1).clamp(min=0))))
    if group is None:
        sums, count = ranks.total(held.sum(0)), ranks.total(steps.new_tensor(len(held))).item()
    else:
        sums, count = held.unflatten(0, (-1, group)).sum(1).repeat_interleave(group, 0), group
    return ((sums - held) / (count - 1)).to(returns.dtype).to(mask.device) * mask


def generalised(rewards: Tensor, values: Tensor, mask: Tensor, discount: float, decay: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016). With `decay` 1 it is return minus value."""
    values = values * mask
    return discounted(rewards + discount * F.pad(values[:, 1:], (0, 1)) - values, discount * decay)


def unit(advantages: Tensor, returns: Tensor, mask: Tensor, kl_weight: float) -> float:
    """What to divide advantages by, for a root mean square of 1 over all ranks. Rounding noise in the returns
    or in the KL is not blown up; since that floor grows with the weights, only their ratios matter."""
    sums = ranks.total(in_float64(torch.stack([advantages, returns, mask]) * mask).square().sum((1, 2)))
    spread, size = (sums[:2] / sums[2].clamp(min=1)).sqrt().tolist()
    return max(spread, 1e-4 * size + 0.05 * kl_weight, 1e-35)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> float | None:
    """1 - Var(returns - values) / Var(returns), over all ranks; None where the returns are all equal."""
    both = in_float64(torch.stack([returns - values, returns])[:, mask])
    sums, squares, count = ranks.total(
        torch.stack([both.sum(1), both.square().sum(1), both.new_full((2,), both.shape[1])])
    )
    left, whole = (squares / count - (sums / count).square()).tolist()
    return 1 - left / whole if whole > 1e-10 * squares[1].item() / count[1].item() else None
