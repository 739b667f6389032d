"""Pretraining a discriminator against a fixed policy, whose replies are all made first, in large batches."""

import numpy as np
import torch

from rejoinder.agents.partners import PolicyPartner
from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Adversary
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import progress
from rejoinder.settings.model import MOST_CONTEXT_TURNS
from rejoinder.trainers.objectives import Sums


class RealAndFake(Examples):
    """Examples whose batches hold the real replies and then the policy's. It answers `count` of `turns`."""

    def __init__(self, examples: Examples, turns: np.ndarray, policy: Policy, count: int) -> None:
        vars(self).update(vars(examples))
        random, fakes, answered = random_for("rivals"), [], examples.at_most(turns, count)
        with mixed_precision(policy.device), progress("fakes", len(answered), unit="reply") as bar:
            for part in examples.in_batches(answered, 14 * policy.batch_rows):
                fakes.append(PolicyPartner(policy).reply(examples.context(part), examples.vocabulary, random))
                bar.update(len(part))
        # A context that was not answered takes another's reply.
        self._rows = random.integers(len(answered), size=len(examples.sizes))
        self._rows[answered] = np.arange(len(answered))
        self._fakes, self._cap = Utterances.cat(fakes), policy.max_tokens

    def batch(self, turns: np.ndarray, slots: int = MOST_CONTEXT_TURNS) -> Batch:
        context, real = super().batch(turns, slots)
        fake = self._fakes[torch.from_numpy(self._rows[turns])]
        # Cut off alike, so that length alone does not tell them apart.
        return Batch(context, Utterances.cat([real.fit(self._cap), fake]))


def discrimination(adversary: Adversary, batch: Batch) -> Sums:
    rows = len(batch.context)
    loss, _ = adversary.discriminator_loss(batch.context, batch.replies[:rows], batch.replies[rows:])
    return {"discriminator": (loss.sum(), loss.new_tensor(len(loss)))}
