"""What happened in one batch of episodes.

A step is a span of tokens: one token, or one utterance. `step` says which step each token belongs to, which
is all that a trainer needs to treat the two environments alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import Utterances


@dataclass(frozen=True)
class Rollout:
    context: Context
    """[utterances]: what each of the learner's utterances answered, speakers included."""
    replies: Utterances
    """[utterances]"""
    terms: dict[str, Tensor]
    """Each raw reward term [utterances], with NaN where it does not apply."""
    step: Tensor
    """[utterances, width]: each token's place in the flattened grid of `rewards`."""
    rewards: Tensor
    """[episodes, steps]"""
    mask: Tensor
    """[episodes, steps], true for the steps that were played."""
    stops: Tensor
    """[episodes] of `Stop`."""
    games: Sequence[Mapping[str, Any]] = ()
    """In a task, the finished games. An episode is then one role's steps in one of them."""

    def per_step(self, per_token: Tensor, rows: slice = slice(None)) -> Tensor:
        """[utterances, width], or just `rows` of that, -> [episodes, steps], summing within each step."""
        inside = self.replies[rows].mask
        sums = per_token.new_zeros(self.rewards.numel()).index_add(
            0, self.step[rows][inside], per_token[inside]
        )
        return sums.view_as(self.rewards)
