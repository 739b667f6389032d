"""What is logged about each batch of episodes."""

import torch
from torch import Tensor

from rejoinder.envs.rollout import Rollout
from rejoinder.metrics.diversity import commonest_share, distinct
from rejoinder.metrics.endings import Stop
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks


def rollout_figures(
    rollout: Rollout, mixture: Mixture, sampled: Tensor, reference: Tensor
) -> dict[str, float]:
    """Over all ranks. `sampled` and `reference` are each token's log-probability, [utterances, width]."""
    weighted, lengths = mixture.weighted(rollout.terms), rollout.replies.lengths
    gap = (reference - sampled).clamp(max=10)
    values = {
        "reward/total": sum(weighted.values(), torch.zeros_like(lengths)),
        "reward/episode": rollout.rewards.sum(1),
        # Unlike the plain log-ratio, this estimate of the KL is never negative.
        "policy/kl": (gap.expm1() - gap).clamp(min=0).sum(1),
        "policy/entropy": -sampled[rollout.replies.mask],
        "length/tokens": lengths,
        "length/steps": rollout.mask.sum(1),
        **{f"reward_raw/{name}": term[~term.isnan()] for name, term in rollout.terms.items()},
        **{f"reward_weighted/{name}": term for name, term in weighted.items()},
        **{f"stop/{stop.name.lower()}": rollout.stops == stop for stop in Stop if stop},
    }
    sums = torch.stack([value.sum().float() for value in values.values()])
    totals, counts = ranks.total(
        torch.stack([sums, sums.new_tensor([len(v) for v in values.values()])])
    ).tolist()
    figures = {tag: total / count for tag, total, count in zip(values, totals, counts, strict=True) if count}
    said = [reply for part in ranks.gather(mixture.vocabulary.spell(rollout.replies)) for reply in part]
    return figures | {
        "replies/distinct_1": distinct(said, 1),
        "replies/distinct_2": distinct(said, 2),
        "replies/commonest_share": commonest_share(said)[1],
        "tokens": totals[list(values).index("length/tokens")],
    }
