"""The discriminators' side of adversarial training: the D-steps of Kawano et al. 2019, Algorithm 1."""

import numpy as np
import torch
from torch import Tensor, nn

from rejoinder.agents.decoding import uniform
from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.rewards.base import Adversary
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.learner import Learner


class DiscriminatorTrainer:
    def __init__(
        self, adversaries: dict[str, Adversary], examples: Examples, settings: TrainSettings
    ) -> None:
        """`examples` are in the rewards' ids."""
        self.adversaries, self.examples, self.settings = adversaries, examples, settings
        self.networks = nn.ModuleList(adversary.learned for adversary in adversaries.values())
        self.learner = Learner(
            self.networks,
            settings.discriminator_learning_rate,
            settings.discriminator_optimiser,
            precision=settings.precision,
        )

    def update(self, policy: Policy, max_tokens: int, random: np.random.Generator) -> dict[str, float]:
        """One round of D-steps. The policy does not change meanwhile, so it replies to all at once."""
        size, steps = self.settings.discriminator_batch, self.settings.discriminator_steps
        own = np.arange(size * steps).reshape(steps, size)[:, ranks.share(size)].ravel()
        batch = self.examples.batch(self.examples.draw(self.examples.replies, size * steps, random)[own])
        noise = uniform(random, size * steps, max_tokens, policy.device)[own]
        with torch.no_grad(), mixed_precision(policy.device, self.settings.precision):
            context = batch.context.converted(words := self.examples.vocabulary, policy.vocabulary)
            fake = words.convert(
                policy.sample(context, max_tokens, self.settings.decoding, noise), policy.vocabulary
            )
        # Cut off alike, so that length alone does not tell them apart.
        real = batch.replies.fit(max_tokens)
        self.networks.train()
        figures: dict[str, float] = {}
        for rows in torch.arange(len(own), device=policy.device).chunk(steps):
            for tag, value in self._step(Batch(batch.context[rows], real[rows]), fake[rows]).items():
                figures[tag] = figures.get(tag, 0.0) + value / steps
        self.networks.eval()
        return figures

    def _step(self, real: Batch, fake: Utterances) -> dict[str, float]:
        accuracies, judged = {}, 2 * self.settings.discriminator_batch

        def losses() -> dict[str, Tensor]:
            terms = {}
            for name, adversary in self.adversaries.items():
                loss, right = adversary.discriminator_loss(*real, fake)
                terms[name] = loss.sum() / judged
                accuracies[f"accuracy/{name}"] = ranks.total(right.sum()).item() / judged
            return terms

        return {f"loss/{name}": value for name, value in self.learner.step([losses]).items()} | accuracies
