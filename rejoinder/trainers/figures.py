"""What is logged about each batch of episodes, over all ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.games import game_columns
from rejoinder.envs.rollout import Rollout
from rejoinder.metrics.diversity import commonest_share, distinct
from rejoinder.metrics.endings import Stop
from rejoinder.rewards.mixture import Mixture
from rejoinder.runtime import ranks


class Pooled(NamedTuple):
    """Every rank's episodes, on the CPU."""

    figures: dict[str, float]
    replies: Utterances
    labels: Tensor
    terms: dict[str, Tensor]


def pool(rollout: Rollout, mixture: Mixture, sampled: Tensor, reference: Tensor) -> Pooled:
    """`sampled` and `reference` are each token's log-probability, [utterances, width]."""
    values = _values(rollout, mixture, sampled, reference)
    sums = torch.stack([value.sum().float() for value in values.values()])
    own = (
        sums,
        rollout.replies.tokens,
        rollout.replies.lengths,
        rollout.context.label,
        torch.stack([*rollout.terms.values()]),
    )
    # One exchange, since each makes the ranks wait; and of arrays, which pickle much faster than tensors.
    parts = ranks.gather([np.array([len(v) for v in values.values()]), *(part.cpu().numpy() for part in own)])
    counts, totals, tokens, lengths, labels, terms = zip(*parts, strict=True)
    tallies = dict(zip(values, np.stack([sum(totals), sum(counts)], 1).tolist(), strict=True))
    replies = Utterances.cat(
        [
            Utterances(torch.from_numpy(ids), torch.from_numpy(sizes))
            for ids, sizes in zip(tokens, lengths, strict=True)
        ]
    )
    said = mixture.vocabulary.spell(replies)
    figures = {tag: total / count for tag, (total, count) in tallies.items() if count} | {
        "replies/distinct_1": distinct(said, 1),
        "replies/distinct_2": distinct(said, 2),
        "replies/commonest_share": commonest_share(said)[1],
        "tokens": tallies["length/tokens"][0],
    }
    return Pooled(
        figures,
        replies,
        torch.from_numpy(np.hstack(labels)),
        dict(zip(rollout.terms, torch.from_numpy(np.hstack(terms)), strict=True)),
    )


def _values(rollout: Rollout, mixture: Mixture, sampled: Tensor, reference: Tensor) -> dict[str, Tensor]:
    """Each figure is the mean of one of these."""
    weighted, lengths = mixture.weighted(rollout.terms), rollout.replies.lengths
    gap = (reference - sampled).clamp(max=10)
    return {
        "reward/total": sum(weighted.values(), torch.zeros_like(lengths)),
        "reward/episode": rollout.rewards.sum(1),
        # Unlike the plain log-ratio, this estimate of the KL is never negative.
        "policy/kl": (gap.expm1() - gap).clamp(min=0).sum(1),
        "policy/entropy": -sampled[rollout.replies.mask],
        "length/tokens": lengths,
        "length/steps": rollout.mask.sum(1),
        **{f"reward_raw/{name}": term[~term.isnan()] for name, term in rollout.terms.items()},
        **{f"reward_weighted/{name}": term for name, term in weighted.items()},
        **_of_games(rollout),
        **{f"stop/{stop.name.lower()}": rollout.stops == stop for stop in Stop if stop},
    }


def _of_games(rollout: Rollout) -> dict[str, Tensor]:
    if not rollout.games:
        return {}
    columns = game_columns(rollout.games)
    # Ranks must agree on the names, and a figure may apply to none of one rank's games.
    names = sorted({name for own in ranks.gather(list(columns)) for name in own})
    return {
        name: rollout.rewards.new_tensor([v for v in columns.get(name, ()) if v is not None])
        for name in names
    }
