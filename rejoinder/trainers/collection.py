"""Playing one batch of episodes, without gradients."""

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.decoding import uniform
from rejoinder.agents.policy import Policy
from rejoinder.corpora.utterances import END, Utterances
from rejoinder.envs.base import BatchedEnv
from rejoinder.envs.rollout import Rollout
from rejoinder.settings.decoding import Decoding


@torch.no_grad()
def collect(
    policy: Policy, env: BatchedEnv, decoding: Decoding, random: np.random.Generator, mixer: int = 0
) -> tuple[Rollout, Tensor]:
    """Steps `env`, just reset, to its end. The first reply starts with up to `mixer` tokens of the real one.

    Also returns how many of each utterance's tokens were real ones, and so not the policy's choice.
    """
    forced = _prefixes(env, mixer) if mixer else None
    copied = torch.zeros_like(env.rows) if forced is None else forced.lengths
    while len(env.rows):
        # Noise for every rank's rows, so that a row samples the same however the batch is shared out.
        noise = uniform(random, env.count * env.group, env.max_tokens, env.device)
        noise = noise[env.share.start * env.group + env.rows]
        replies = policy.sample(env.context, env.max_tokens, decoding, noise, forced).trimmed()
        env.step(replies.tokens if env.span == "token" else replies)
        forced = None
    rollout = env.rollout()
    return rollout, torch.cat([copied, copied.new_zeros(len(rollout.replies) - len(copied))])


def _prefixes(env: BatchedEnv, tokens: int) -> Utterances:
    real = env.references.fit(env.max_tokens)
    # The environment would not take a word that the policy lacks.
    sayable = ((real.tokens >= END) & (real.tokens < len(env.vocabulary))).cumprod(1).sum(1)
    return Utterances(real.tokens, torch.minimum(real.lengths, sayable).clamp(max=tokens))
