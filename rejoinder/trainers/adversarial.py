"""The discriminators' side of adversarial training: the D-steps of Kawano et al. 2019, Algorithm 1."""

import numpy as np
import torch
from torch import Tensor, nn

from rejoinder.agents.decoding import extend, uniform
from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Adversary
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import SAMPLE, Decoding
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.learner import Learner, global_mean
from rejoinder.trainers.objectives import Sums


def rivals(policy: Policy, batch: Batch, decoding: Decoding, noise: Tensor) -> tuple[Utterances, Utterances]:
    """The real replies and the policy's, cut off alike so that length alone does not tell them apart."""
    blank = Utterances.blank(len(batch.context), noise.shape[1], noise.device)
    with torch.no_grad():
        fake = extend(policy, policy.start(batch.context), blank, decoding, noise)
    return batch.replies.fit(blank.width).trimmed(), fake.trimmed()


def discrimination(adversary: Adversary, policy: Policy, batch: Batch) -> Sums:
    """The supervised objective that pretrains a discriminator against a fixed `policy`."""
    noise = torch.rand(len(batch.context), policy.max_tokens, 2, device=policy.device)
    loss, _ = adversary.contest(batch.context, *rivals(policy, batch, SAMPLE, noise))
    return {"discriminator": (loss.sum(), loss.new_tensor(len(loss)))}


class Adversaries:
    def __init__(
        self, adversaries: dict[str, Adversary], examples: Examples, settings: TrainSettings
    ) -> None:
        self.adversaries, self.examples, self.settings = adversaries, examples, settings
        self.networks = nn.ModuleList(adversary.learned for adversary in adversaries.values())
        self.learner = Learner(
            self.networks,
            settings.discriminator_learning_rate,
            settings.discriminator_optimiser,
            precision=settings.precision,
        )

    def update(self, policy: Policy, max_tokens: int, random: np.random.Generator) -> dict[str, float]:
        """All the D-steps of one round. The policy does not change meanwhile, so it replies to all at once."""
        size, steps = self.settings.discriminator_batch, self.settings.discriminator_steps
        own = np.arange(size * steps).reshape(steps, size)[:, ranks.share(size)].ravel()
        batch = self.examples.batch(self.examples.draw(self.examples.replies, size * steps, random)[own])
        noise = uniform(random, size * steps, max_tokens, policy.device)[own]
        with mixed_precision(policy.device, self.settings.precision):
            real, fake = rivals(policy, batch, self.settings.decoding, noise)
        self.networks.train()
        figures: dict[str, float] = {}
        for rows in torch.arange(len(own), device=policy.device).chunk(steps):
            for tag, value in self._step(Batch(batch.context[rows], real[rows]), fake[rows]).items():
                figures[tag] = figures.get(tag, 0.0) + value / steps
        self.networks.eval()
        return figures

    def _step(self, real: Batch, fake: Utterances) -> dict[str, float]:
        accuracies = {}

        def losses() -> dict[str, Tensor]:
            terms = {}
            for name, adversary in self.adversaries.items():
                loss, right = adversary.contest(*real, fake)
                terms[name] = global_mean(loss, len(loss))
                accuracies[f"accuracy/{name}"] = ranks.total(global_mean(right, len(right))).item()
            return terms

        return {f"loss/{name}": value for name, value in self.learner.step(losses).items()} | accuracies
