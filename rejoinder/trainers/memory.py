"""Rewards that remember the policy's replies start empty, and would seem to fall as their memory filled."""

import numpy as np
import torch

from rejoinder.agents.decoding import generate
from rejoinder.agents.policy import Policy
from rejoinder.corpora.context import Context
from rejoinder.envs.prompts import Prompts
from rejoinder.rewards.mixture import Mixture
from rejoinder.settings.decoding import Decoding

ROUNDS = 8
"""The prompts are drawn in so many rounds, since each takes the policy's own dialogues a turn further."""


@torch.no_grad()
def fill_memory(
    mixture: Mixture,
    policy: Policy,
    prompts: Prompts,
    decoding: Decoding,
    samples: int,
    most: int,
    random: np.random.Generator,
) -> None:
    """Shows those rewards as many of the policy's replies as they remember, but at most `most`."""
    rewards = [term.reward for term in mixture.terms if term.reward.remembers]
    wanted = min(max((reward.remembers for reward in rewards), default=0), most, 2 * policy.batch_rows)
    if not (count := wanted // (ROUNDS * samples)):
        return
    context = Context.cat([prompts.draw(count, random).context for _ in range(ROUNDS)]).repeat(samples)
    replies = mixture.words.convert(generate(policy, context, decoding, random).to("cpu"), policy.vocabulary)
    order = torch.from_numpy(random.permutation(len(replies)))
    for reward in rewards:
        reward.observe(replies[rows := order[: reward.remembers]], context.label.cpu()[rows])
