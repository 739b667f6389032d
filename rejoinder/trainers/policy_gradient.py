"""REINFORCE, leave-one-out and PPO, in either environment, with or without adversaries.

One update: collect episodes without gradients, score them again once, sum log-probabilities within each
step, and weight them by advantages. The KL penalty and the entropy bonus enter as rewards.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rejoinder.agents.packing import Packing
from rejoinder.agents.policy import Policy
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.base import BatchedEnv
from rejoinder.envs.prompts import OwnPrompts
from rejoinder.envs.rollout import Rollout
from rejoinder.rewards.base import Adversary
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for, seed_for
from rejoinder.runtime.terminal import log
from rejoinder.settings.model import MOST_CONTEXT_TURNS
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.advantages import discounted, generalised, leave_one_out, normalised
from rejoinder.trainers.adversarial import DiscriminatorTrainer
from rejoinder.trainers.batches import BatchSampler, means
from rejoinder.trainers.collection import collect
from rejoinder.trainers.completions import action_values
from rejoinder.trainers.critic import Critic
from rejoinder.trainers.curricula import KLWeight, mixer_tokens, turns_at
from rejoinder.trainers.figures import pool
from rejoinder.trainers.health import Watch
from rejoinder.trainers.learner import Learner, global_mean, warm_then_decay
from rejoinder.trainers.loop import Review, Trainer
from rejoinder.trainers.objectives import likelihood

CRITIC_LEARNING_RATE = 3e-3


@dataclass
class Experience:
    """A rollout, and what is worked out from it once, before the policy moves."""

    rollout: Rollout
    copied: Tensor
    """[utterances]: how many first tokens MIXER took from the real reply."""
    chosen: Tensor
    """[utterances, width], true at the tokens that the policy chose itself."""
    reference: Tensor
    """[utterances, width]: their log-probabilities under the starting model."""
    action_values: Tensor | None = None
    sampled: Tensor | None = None
    """The same under the policy, from the first scoring."""
    advantages: Tensor | None = None
    """[episodes, steps]"""
    critic_loss: Callable[[], dict[str, Tensor]] | None = None


class PolicyGradientTrainer(Trainer):
    shown = ("reward/total", "policy/kl")

    def __init__(
        self,
        policy: Policy,
        env: BatchedEnv,
        train: Examples,
        held_out: tuple[Examples, np.ndarray],
        settings: TrainSettings,
        show: Callable[[], dict[str, str]] = dict,
        reference: Policy | None = None,
    ) -> None:
        """`show` returns text to log at each review. `reference` is a frozen copy of the starting policy,
        if a reward has one, so that each context is read for both at once."""
        self.policy, self.env, self.settings, self.show = policy.eval(), env, settings, show
        self.steps, self.seed, self.device = settings.steps, settings.seed, policy.device
        self.reference = reference or copy.deepcopy(policy)
        self.sampler = copy.deepcopy(policy) if settings.sampler_refresh > 1 else policy
        self.learner = Learner(policy, settings.learning_rate, precision=settings.precision)
        self.feed = BatchSampler(
            train, train.turns, settings.supervised_tokens, MOST_CONTEXT_TURNS, seed_for(self.seed, "tune")
        )
        self.kl = KLWeight(settings.kl, settings.kl_target)
        self.watch = Watch(policy, env.mixture, *held_out, settings)
        self.critic = None
        if settings.chosen_baseline == "learned":
            torch.manual_seed(seed_for(self.seed, "critic"))
            critic = Critic(policy.output.embedding.width).to(self.device)
            self.critic = Learner(critic, CRITIC_LEARNING_RATE, precision="float32")
        rivals = {term.name: term.reward for term in env.mixture.terms if isinstance(term.reward, Adversary)}
        self.adversaries = (
            DiscriminatorTrainer(rivals, train, settings) if rivals and settings.discriminator_steps else None
        )

    def parts(self) -> dict[str, Any]:
        parts = {
            "learner": self.learner,
            "mixture": self.env.mixture,
            "kl": self.kl,
            "validator": self.watch,
            "critic": self.critic,
            "adversaries": self.adversaries and self.adversaries.learner,
            "sampler": None if self.sampler is self.policy else self.sampler,
            "prompts": self.env.prompts if isinstance(self.env.prompts, OwnPrompts) else None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def update(self, step: int) -> dict[str, float]:
        settings = self.settings
        if self.sampler is not self.policy and step % settings.sampler_refresh == 0:
            self.sampler.load_state_dict(self.policy.state_dict())
        experience = self.experience(step)
        rate_scale = warm_then_decay(step, self.steps) if settings.schedule == "linear" else 1.0
        epochs = settings.ppo_epochs if settings.algorithm == "ppo" else 1
        for epoch in range(epochs):
            losses = self.learner.step(lambda: self.losses(experience, step * epochs + epoch), rate_scale)  # noqa: B023
        if self.critic and experience.critic_loss:
            losses |= self.critic.step(experience.critic_loss)
        assert experience.sampled is not None
        figures, replies, labels, terms = pool(
            experience.rollout, self.env.mixture, experience.sampled, experience.reference
        )
        figures |= {f"loss/{name}": value for name, value in losses.items()} | {
            "policy/kl_weight": self.kl.value
        }
        for name in (name for name in terms if step == 0 and f"reward_raw/{name}" not in figures):
            log.warning("The reward %s applied to no reply in the first update.", name)
        self.kl.adapt(figures["policy/kl"])
        self.env.mixture.observe(replies, labels, terms)
        if self.adversaries and (step + 1) % settings.discriminator_every == 0:
            figures |= self.adversaries.update(
                self.policy, self.env.max_tokens, random_for(self.seed, "rivals", step)
            )
        return figures

    @torch.no_grad()
    def experience(self, step: int) -> Experience:
        settings, env = self.settings, self.env
        with mixed_precision(self.device, settings.precision):
            env.reset(seed=seed_for(self.seed, "prompts", step), options={"turns": turns_at(step, settings)})
            random = random_for(self.seed, "samples", step)
            rollout, copied = collect(
                self.sampler, env, settings.decoding, random, mixer_tokens(step, settings)
            )
            context, replies = rollout.context, rollout.replies
            chosen = replies.mask & ~Utterances(replies.tokens, copied).mask
            reference = self.reference.log_probs(context, replies, settings.decoding).where(chosen, 0)
            experience = Experience(rollout, copied, chosen, reference)
            if settings.completions:
                experience.action_values = action_values(
                    *(self.sampler, env.mixture, context, replies, rollout.rewards.sum(1)),
                    *(
                        settings.completions,
                        settings.decoding,
                        random_for(self.seed, "completions", step, ranks.rank()),
                    ),
                )
        return experience

    def losses(self, experience: Experience, batch: int) -> dict[str, Tensor]:
        """This rank's part of means over all ranks' utterances, so that their weights can be compared."""
        settings, rollout = self.settings, experience.rollout
        state, episodes = self.policy.start(rollout.context), self.env.count * self.env.group
        scores, features, packing = self.policy.score(state, rollout.replies, settings.decoding)
        scores = scores.where(experience.chosen, 0)
        if experience.sampled is None:
            experience.sampled = scores.detach()
            experience.advantages = self._advantages(
                experience, experience.sampled, features.detach(), packing
            )
        assert experience.advantages is not None
        # At the first scoring the ratio is exactly 1, and its gradient is the log-probability's: REINFORCE.
        ratio = rollout.per_step(scores - experience.sampled).clamp(max=20).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        gain = torch.minimum(ratio * experience.advantages, clipped * experience.advantages)
        turns = rollout.rewards.shape[1] if self.env.span == "utterance" else 1
        losses = {"policy": -gain.sum() / (episodes * turns)}
        if self.settings.mixer:
            rows = experience.copied.nonzero()[:, 0]
            prefixes = Utterances(rollout.replies.tokens, experience.copied)[rows]
            fit = self.policy.score(state.rows(rows), prefixes)[0] if len(rows) else scores * 0
            losses["mixer"] = -fit.sum() / episodes
        if settings.supervised:
            real, weight = self.feed.batch(batch)
            self.policy.train()
            sums = likelihood(self.policy, real)
            self.policy.eval()
            scale = settings.supervised * self.feed.mean_tokens
            losses |= {name: scale * loss for name, loss in means(sums, weight).items()}
        return losses

    @torch.no_grad()
    def _advantages(
        self, experience: Experience, sampled: Tensor, features: Tensor, packing: Packing
    ) -> Tensor:
        settings, rollout = self.settings, experience.rollout
        mask, discount = rollout.mask, settings.chosen_discount
        shaping = rollout.per_step(
            self.kl.value * (experience.reference - sampled) - settings.entropy * sampled
        )
        rewards = rollout.rewards + shaping
        if experience.action_values is None:
            returns = discounted(rewards, discount)
        else:
            returns = experience.action_values + discounted(shaping, 1)
        baseline = torch.zeros_like(returns)
        if settings.chosen_baseline != "none":
            baseline = leave_one_out(
                returns, mask, self.env.group if settings.chosen_baseline == "group" else None
            )
        if self.critic:
            critic, surplus = self.critic.network, returns - baseline
            baseline = baseline + critic(rollout, features, packing)
            experience.critic_loss = lambda: {
                "critic": global_mean((critic(rollout, features, packing) - surplus).square(), mask.sum())
            }
        if settings.algorithm == "ppo":
            advantages = generalised(rewards, baseline, mask, discount, settings.gae_lambda)
        else:
            advantages = (returns - baseline) * mask
        return normalised(advantages, mask) if settings.normalise else advantages

    def review(self, step: int) -> Review:
        health = self.watch.check(step)
        scalars = {f"validation/{name}": value for name, value in vars(health).items() if name != "commonest"}
        return Review(scalars, self.show(), self.settings.on_collapse == "stop" and self.watch.strikes >= 2)

    def finish(self) -> None:
        if self.settings.on_collapse == "stop":
            self.watch.best.restore()
