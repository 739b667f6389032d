"""REINFORCE, leave-one-out and PPO, in any environment, with or without adversaries.

One update: collect episodes without gradients, score them again once, sum log-probabilities within each
step, and weight them by advantages. The KL penalty and the entropy bonus enter as rewards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rejoinder.agents.policy import Policy, Scores
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.base import BatchedEnv
from rejoinder.envs.prompts import OwnPrompts
from rejoinder.envs.rollout import Rollout
from rejoinder.errors import RejoinderError
from rejoinder.rewards.base import Adversary
from rejoinder.rewards.frozen import Frozen
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for, seed_for
from rejoinder.settings.model import MOST_CONTEXT_TURNS
from rejoinder.settings.train import TrainSettings
from rejoinder.trainers.advantages import discounted, explained_variance, generalised, leave_one_out, unit
from rejoinder.trainers.adversarial import DiscriminatorTrainer
from rejoinder.trainers.batches import BatchSampler
from rejoinder.trainers.collapse import CollapseGuard
from rejoinder.trainers.collection import collect
from rejoinder.trainers.completions import action_values
from rejoinder.trainers.critic import Critic
from rejoinder.trainers.curricula import KLWeight, mixer_tokens, turns_at
from rejoinder.trainers.figures import pool
from rejoinder.trainers.learner import Learner, Losses, global_mean, split_rows, warm_then_decay
from rejoinder.trainers.loop import Review, Trainer
from rejoinder.trainers.memory import fill_memory
from rejoinder.trainers.objectives import likelihood, supervised_losses

CRITIC_LEARNING_RATE = 3e-3
PATIENCE = 20
"""A weighted reward must apply to some reply within this many updates at the full number of turns."""


@dataclass
class Experience:
    """A rollout, and what is worked out from it once, before the policy moves."""

    rollout: Rollout
    parts: list[slice]
    """The utterances of each micro-batch."""
    copied: Tensor
    """[utterances, width], true at the first tokens that MIXER took from the real reply."""
    chosen: Tensor
    """[utterances, width], true at the tokens that the policy chose itself."""
    reference: Tensor
    """[utterances, width]: their log-probabilities under the starting model."""
    action_values: Tensor | None = None
    sampled: Tensor | None = None
    """The same under the policy, from the first scoring."""
    advantages: Tensor | None = None
    """[episodes, steps]"""
    unit: float = 1.0
    """What they were divided by."""
    critic_loss: Losses | None = None
    explained_variance: float | None = None
    """Of the returns, by the learned baseline."""
    clipped: Tensor | int = 0
    """How many steps had a ratio outside the clip, over all epochs."""


class PolicyGradientTrainer(Trainer):
    shown = ("reward/total", "policy/kl")

    def __init__(
        self,
        policy: Policy,
        env: BatchedEnv,
        train: Examples | None,
        held_out: Batch | CollapseGuard,
        settings: TrainSettings,
        show: Callable[[], dict[str, str]] = dict,
        reference: Frozen | None = None,
        past_selves: Sequence[Policy] = (),
    ) -> None:
        """Without `train` there is no supervised term, and no D-step. `show` returns text to log at each
        review. `reference` is the starting policy, if a reward has it too, so that the two share a pass.
        `past_selves` are copies of the policy among the partners, which take its weights in turn."""
        self.policy, self.env, self.settings, self.show = policy.eval(), env, settings, show
        self.steps, self.seed, self.device = settings.steps, settings.seed, policy.device
        self.reference = reference or Frozen(policy.frozen())
        self.sampler = policy.frozen() if settings.sampler_refresh > 1 else policy
        self.learner = Learner(policy, settings.learning_rate, precision=settings.precision)
        self.kl = KLWeight(settings.kl, settings.kl_target)
        self.validator = (
            CollapseGuard(policy, env.mixture, held_out, settings)
            if isinstance(held_out, Batch)
            else held_out
        )
        self.past_selves = torch.nn.ModuleList(past_selves)
        alone = env.span == "token" and settings.chosen_baseline == "group" and not settings.mixer
        self.by_groups = alone and 1 < settings.micro_batches <= env.count // ranks.count()
        """Whether each micro-batch holds whole groups, whose baselines depend on nothing else."""
        self.batches = self.critic = self.adversaries = None
        if train and settings.supervised:
            seed = seed_for(self.seed, "tune")
            self.batches = BatchSampler(
                train, train.turns, settings.supervised_tokens, MOST_CONTEXT_TURNS, seed, choices=True
            )
        if settings.chosen_baseline == "learned":
            torch.manual_seed(seed_for(self.seed, "critic"))
            critic = Critic(policy.feature_width).to(self.device)
            self.critic = Learner(critic, CRITIC_LEARNING_RATE, precision="float32")
        learning = {
            term.name: term.reward for term in env.mixture.terms if isinstance(term.reward, Adversary)
        }
        if train and learning and settings.discriminator_steps:
            self.adversaries = DiscriminatorTrainer(learning, train.in_ids_of(env.mixture.words), settings)

    def begin(self) -> None:
        if (env := self.env).prompts is not None:
            most, random = self.steps * env.count * env.group // 4, random_for(self.seed, "memory")
            with mixed_precision(self.device, self.settings.precision):
                fill_memory(
                    env.mixture, self.policy, env.prompts, self.settings.decoding, env.group, most, random
                )

    def parts(self) -> dict[str, Any]:
        parts = {
            "learner": self.learner,
            "mixture": self.env.mixture,
            "kl": self.kl,
            "validator": self.validator,
            "critic": self.critic,
            "adversaries": self.adversaries and self.adversaries.learner,
            "sampler": None if self.sampler is self.policy else self.sampler,
            "past_selves": self.past_selves or None,
            "prompts": self.env.prompts if isinstance(self.env.prompts, OwnPrompts) else None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def update(self, step: int) -> dict[str, float]:
        settings, mixture = self.settings, self.env.mixture
        if self.sampler is not self.policy and step % settings.sampler_refresh == 0:
            self.sampler.load_state_dict(self.policy.state_dict())
        experience = self.experience(step)
        rate_scale = warm_then_decay(step, self.steps) if settings.schedule == "linear" else 1.0
        epochs = settings.ppo_epochs if settings.algorithm == "ppo" else 1
        for epoch in range(epochs):
            losses = self.learner.step(self.losses(experience, step * epochs + epoch), rate_scale)
        if self.by_groups and experience.advantages is not None:  # only now is its scale known
            losses["policy"] = -ranks.total(experience.advantages.sum()).item() / self.env.episodes
        if self.critic and experience.critic_loss:
            losses |= self.critic.step([experience.critic_loss])
        assert experience.sampled is not None
        figures, replies, labels, terms = pool(
            experience.rollout, mixture, experience.sampled, experience.reference
        )
        figures |= {f"loss/{name}": value for name, value in losses.items()}
        figures["policy/kl_weight"] = self.kl.value
        if settings.algorithm == "ppo":
            clipped, steps = ranks.total(
                torch.stack([torch.as_tensor(experience.clipped), experience.rollout.mask.sum()])
            )
            figures["policy/clip_fraction"] = clipped.item() / (epochs * steps.item())
        if experience.explained_variance is not None:
            figures["policy/explained_variance"] = experience.explained_variance
        self.kl.adapt(figures["policy/kl"])
        mixture.observe(replies, labels, terms)
        self._refuse_idle_rewards(step)
        for place, past in enumerate(self.past_selves):
            if step + 1 == place * self.steps // len(self.past_selves):
                past.load_state_dict(self.policy.state_dict())
        if self.adversaries and (step + 1) % settings.discriminator_every == 0:
            random = random_for(self.seed, "rivals", step)
            figures |= self.adversaries.update(self.policy, self.env.max_tokens, random)
        return figures

    def _refuse_idle_rewards(self, step: int) -> None:
        waited = step + 1 >= PATIENCE and turns_at(step + 1 - PATIENCE, self.settings) == self.settings.turns
        if (idle := self.env.mixture.never_applied) and (waited or step + 1 == self.steps):
            raise RejoinderError(
                f"The reward {idle[0]} applied to no reply in {step + 1} updates, so it teaches nothing. "
                "Remove it, or give it a weight of 0."
            )

    @torch.no_grad()
    def experience(self, step: int) -> Experience:
        settings, env, decoding = self.settings, self.env, self.settings.decoding
        with mixed_precision(self.device, settings.precision):
            env.reset(seed=seed_for(self.seed, "prompts", step), options={"turns": turns_at(step, settings)})
            random = random_for(self.seed, "samples", step)
            rollout, forced = collect(self.sampler, env, decoding, random, mixer_tokens(step, settings))
            context, replies = rollout.context, rollout.replies
            size, copied = env.group if self.by_groups else 1, Utterances(replies.tokens, forced).mask
            parts = [
                slice(part.start * size, part.stop * size)
                for part in split_rows(len(replies) // size, settings.micro_batches)
            ]
            chosen = replies.mask & ~copied
            reference = torch.cat([self.reference.log_probs(context[p], replies[p], decoding) for p in parts])
            experience = Experience(rollout, parts, copied, chosen, reference.where(chosen, 0))
            if settings.completions:
                random, totals = (
                    random_for(self.seed, "completions", step, ranks.rank()),
                    rollout.rewards.sum(1),
                )
                experience.action_values = action_values(
                    self.sampler,
                    env.mixture,
                    context,
                    replies,
                    totals,
                    settings.completions,
                    decoding,
                    random,
                )
            # Advantages need every part's scores. A single part gets them from the pass that it trains on.
            if len(parts) > 1 and not self.by_groups:
                self._add_advantages(experience, [self._scored(experience, rows)[1:] for rows in parts])
        return experience

    def losses(self, experience: Experience, batch: int) -> list[Losses]:
        """This rank's share of means over all ranks' utterances, so that their weights can be compared."""
        parts: list[Losses] = [partial(self._policy_loss, experience, rows) for rows in experience.parts]
        if self.batches:
            scale, (real, weight) = (
                self.settings.supervised * self.batches.mean_tokens,
                self.batches.batch(batch),
            )
            parts += supervised_losses(
                self.policy, _with_dropout, real, weight, self.settings.micro_batches, scale
            )
        return parts

    def _scored(self, experience: Experience, rows: slice) -> tuple[Scores, Tensor, Tensor | None]:
        """The pass over some utterances, its chosen tokens' log-probabilities, and the critic's input."""
        scores = self.policy.score(experience.rollout.context[rows], experience.rollout.replies[rows])
        log_probs = scores.log_probs(self.settings.decoding).where(experience.chosen[rows], 0)
        return scores, log_probs, scores.features() if self.critic else None

    def _policy_loss(self, experience: Experience, rows: slice) -> dict[str, Tensor]:
        settings, rollout, episodes = self.settings, experience.rollout, self.env.episodes
        scores, log_probs, features = self._scored(experience, rows)
        if self.by_groups:
            self._add_groups(experience, rows, log_probs.detach())
        elif experience.advantages is None:
            self._add_advantages(experience, [(log_probs.detach(), features)])
        assert experience.advantages is not None and experience.sampled is not None
        # At the first scoring the ratio is exactly 1, and its gradient is the log-probability's: REINFORCE.
        sampled = experience.sampled[rows] if settings.algorithm == "ppo" else log_probs.detach()
        ratio = rollout.per_step(log_probs - sampled, rows).clamp(max=20).exp()
        advantages = experience.advantages * (rollout.per_step(torch.ones_like(sampled), rows) > 0)
        gain = torch.minimum(
            ratio * advantages, ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages
        )
        experience.clipped += ((ratio - 1).abs() > settings.clip).sum()
        turns = rollout.rewards.shape[1] if self.env.span == "utterance" else 1
        losses = {"policy": -gain.sum() / (episodes * turns)}
        if settings.mixer:
            copied = experience.copied[rows]
            losses["mixer"] = (
                -(scores.log_probs() if copied.any() else log_probs).where(copied, 0).sum() / episodes
            )
        return losses

    @torch.no_grad()
    def _add_groups(self, experience: Experience, rows: slice, log_probs: Tensor) -> None:
        """These rows' advantages need no others', but for the spread that divides them all. So the earlier
        parts' gradient is corrected as that becomes known, which saves a pass over every part."""
        sampled, before = (
            experience.reference.clone() if experience.sampled is None else experience.sampled,
            experience.unit,
        )
        sampled[rows] = log_probs
        self._add_advantages(experience, [(sampled, None)])
        for weight in self.learner.weights:
            if weight.grad is not None:
                weight.grad *= before / experience.unit

    @torch.no_grad()
    def _add_advantages(self, experience: Experience, scored: list[tuple[Tensor, Any]]) -> None:
        settings, rollout = self.settings, experience.rollout
        mask, discount = rollout.mask, settings.chosen_discount
        sampled = experience.sampled = torch.cat([log_probs for log_probs, _ in scored])
        shaping = rollout.per_step(
            self.kl.value * (experience.reference - sampled) - settings.entropy * sampled
        )
        rewards = rollout.rewards + shaping
        if experience.action_values is None:
            returns = discounted(rewards, discount)
        else:
            returns = experience.action_values + discounted(shaping, 1)

        def scale_of(values: Tensor) -> float:
            return unit(values, returns, mask, self.kl.value) if settings.normalise else 1.0

        baseline = torch.zeros_like(returns)
        if settings.chosen_baseline != "none":
            baseline = leave_one_out(
                returns, mask, self.env.group if settings.chosen_baseline == "group" else None
            )
        if self.critic:
            # The critic works in units of the returns' spread, so it learns alike at any scale of reward.
            values = partial(self.critic.network, rollout, torch.cat([features for _, features in scored]))
            surplus = (returns - baseline) / (scale := scale_of(returns - baseline))
            baseline = baseline + scale * values()
            experience.explained_variance = explained_variance(baseline, returns, mask)
            experience.critic_loss = lambda: {
                "critic": global_mean((values() - surplus).square(), mask.sum())
            }
        if settings.algorithm == "ppo":
            advantages = generalised(rewards, baseline, mask, discount, settings.gae_lambda)
        else:
            advantages = (returns - baseline) * mask
        experience.unit = scale_of(advantages)
        experience.advantages = advantages / experience.unit

    def review(self, step: int) -> Review:
        review = self.validator.review(step)
        review.texts |= self.show()
        return review

    def finish(self) -> None:
        if self.settings.on_collapse == "stop":
            self.validator.restore()


def _with_dropout(policy: Policy, *examples: Any) -> Any:
    """The supervised term alone has dropout: sampled replies must score as they were sampled."""
    sums = likelihood(policy.train(), *examples)
    policy.eval()
    return sums
