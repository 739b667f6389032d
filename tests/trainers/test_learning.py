import copy
import math
import random

import numpy as np
import pytest
import torch
from toys import POLICIES, text_mixture, toy_examples, toy_policy

import rejoinder
from rejoinder import Collapsed, RejoinderError, Term, TextReward, TrainSettings
from rejoinder.agents.decoding import generate
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.prompts import CorpusPrompts, OwnPrompts
from rejoinder.envs.tokens import TokenEnv
from rejoinder.jobs.environments import build_env, corpus_prompts
from rejoinder.metrics.endings import Endings, Stop
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.provenance import ModelCorpus
from rejoinder.trainers.learner import Learner
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

TOY = {
    "steps": 50,
    "prompts": 16,
    "learning_rate": 0.02,
    "supervised": 0.0,
    "kl": 0.0,
    "random_labels": 0.0,
    "turns": 2,
}
TOY |= {"precision": "float32", "on_collapse": "continue", "discount": 1.0}


def answers(history, reply):
    """Say the other colour than the one that ended the last turn. Without the context, half is the most."""
    wanted = "green" if history[-1].lower().endswith("red") else "red"
    return float(reply.lower().startswith(wanted))


def toy_trainer(policy, function, **settings):
    settings, examples = TrainSettings(**TOY | settings), toy_examples(policy)
    common = (
        text_mixture(policy.vocabulary, task=function),
        CorpusPrompts(examples, examples.replies),
        settings.prompts,
        policy.max_tokens,
        4,
    )
    env = TokenEnv(*common) if settings.env == "token" else DialogueEnv(*common, (), settings.turns, "none")
    return PolicyGradientTrainer(policy, env, examples, examples.batch(examples.replies), settings)


def learned(kind, function, **settings):
    policy = toy_policy(
        kind, words=2, cutoffs=(5,), spread=0, max_tokens=2, width=16, layers=1, context_turns=1
    )
    trainer = toy_trainer(policy, function, **settings)
    for step in range(trainer.steps):
        trainer.update(step)
    context = trainer.env.prompts.examples.context(trainer.env.prompts.examples.replies)
    replies = generate(policy, context, SAMPLE, np.random.default_rng(0))
    return text_mixture(policy.vocabulary, task=answers)(context, replies).total.mean()


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("env", ["token", "dialogue"])
@pytest.mark.parametrize("algorithm", ["reinforce", "rloo", "ppo"])
def test_every_policy_environment_and_algorithm_learns_the_toy_task(kind, env, algorithm):
    assert (
        learned(kind, answers, env=env, algorithm=algorithm, learning_rate=0.01, entropy=0.1, steps=80) > 0.75
    )


def test_a_shuffled_reward_teaches_nothing():
    coins = random.Random(0)
    assert learned("hred", lambda history, reply: coins.random()) < 0.65


def test_a_nan_reward_or_loss_stops_before_any_weight_changes():
    policy = toy_policy()
    before = copy.deepcopy(policy.state_dict())
    with pytest.raises(RejoinderError, match="reward task gave nan, for the reply '"):
        toy_trainer(policy, lambda history, reply: math.nan if "red" in reply else 0).update(0)
    weight = next(policy.parameters())
    with pytest.raises(RejoinderError, match="The odd loss is not finite"):
        Learner(policy, 0.1).step([lambda: {"fine": weight.sum(), "odd": weight.sum() * math.nan}])
    with pytest.raises(RejoinderError, match="gradient is not finite"):
        Learner(policy, 0.1).step([lambda: {"steep": (weight * 0).sum().sqrt()}])
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)


def test_mixer_starts_replies_with_real_tokens_and_does_not_reinforce_them():
    trainer = toy_trainer(toy_policy(), answers, mixer=2)
    experience, real = trainer.experience(0), trainer.env.references
    assert torch.equal(experience.rollout.replies.tokens[:, :2], real.tokens[:, :2])
    assert not experience.chosen[:, :2].any()
    assert experience.chosen[:, 2].any()
    expected = -trainer.policy.log_probs(experience.rollout.context, real.fit(2)).sum(1).mean()
    torch.testing.assert_close(trainer.losses(experience, 0)[0]()["mixer"], expected)


def test_own_prompts_follow_greedy_self_play():
    policy = toy_policy("hred", seed=3)
    examples, generator = toy_examples(policy), np.random.default_rng(0)
    prompts = OwnPrompts(policy, CorpusPrompts(examples, examples.replies), 0.5)
    first, second = (prompts.draw(40, generator).context[:20] for _ in range(2))
    replies = generate(policy, first, GREEDY)
    alive = Endings(policy.vocabulary)(first, replies, "strict") == Stop.GOING
    expected = first.then(replies)[alive].texts(policy.vocabulary)
    assert expected
    assert second.texts(policy.vocabulary)[: len(expected)] == expected
    assert (second.turn[len(expected) :] == 1).all()


def real_trainer(model, **settings):
    settings = TrainSettings(**{"prompts": 6, "discriminator_batch": 8, "precision": "float32"} | settings)
    source = ModelCorpus(model := rejoinder.load_model(model))
    mixture, (validation, turns) = build_mixture(parse_terms(settings.reward), source), source.data.held_out
    env = build_env(model.policy, model.supervised(), mixture, corpus_prompts(source, settings), settings)
    return PolicyGradientTrainer(
        model.policy, env, source.data.split("train"), validation.batch(turns), settings
    )


@pytest.mark.parametrize("model", POLICIES)
@pytest.mark.parametrize("env", ["token", "dialogue"])
def test_frozen_scorers_work_everywhere_and_do_not_drift(model, env, request):
    rewards = (
        "mutual-information",
        "coherence",
        "ease-of-answering",
        "information-flow",
        "stock-phrases",
        "repetition",
    )
    trainer = real_trainer(
        request.getfixturevalue(model),
        env=env,
        reward=(*rewards, "turn-repetition", "length"),
        learning_rate=0.01,
    )
    examples = trainer.env.prompts.examples

    def scores():
        batch = examples.batch(examples.replies[:20])
        return trainer.env.mixture(*batch).terms, trainer.policy.log_probs(*batch)

    before = scores()
    assert all(map(math.isfinite, trainer.update(0).values()))
    after = scores()
    torch.testing.assert_close(before[0], after[0], atol=0, rtol=0, equal_nan=True)
    assert not torch.equal(before[1], after[1])


def test_algorithm_one_alternates_g_steps_from_a_frozen_copy_with_d_steps(ncm):
    paper = {
        "sampler_refresh": 4,
        "discriminator_every": 4,
        "discriminator_steps": 20,
        "discriminator_optimiser": "sgd",
    }
    trainer = real_trainer(
        ncm, reward=("discriminator",), algorithm="reinforce", samples=1, completions=5, **paper
    )
    learner, d_steps, copies = trainer.adversaries.learner, [], []
    learner.step = lambda losses, step=learner.step: d_steps.append(len(copies)) or step(losses)
    for step in range(8):
        policy = trainer.policy.readout.weight.clone()
        trainer.update(step)
        copies.append(torch.equal(trainer.sampler.readout.weight, policy))
    assert copies == [True, False, False, False] * 2
    assert d_steps == [3] * 20 + [7] * 20
    assert isinstance(learner.optimisers[0], torch.optim.SGD)


@pytest.mark.parametrize("name", ["discriminator", "implicit-discriminator"])
def test_a_discriminator_learns_to_spot_the_policy(ncm, name):
    trainer = real_trainer(
        ncm, reward=(name,), discriminator_steps=40, discriminator_batch=32, discriminator_learning_rate=5e-3
    )
    rounds = [
        trainer.adversaries.update(trainer.policy, 16, np.random.default_rng(seed)) for seed in range(3)
    ]
    assert rounds[-1][f"loss/{name}"] < rounds[0][f"loss/{name}"]
    assert rounds[-1][f"accuracy/{name}"] > 0.65


def test_opener_filtering_keeps_the_prompts_least_likely_to_draw_a_dull_reply(hred, monkeypatch):
    monkeypatch.setattr("rejoinder.jobs.environments.RANKED_OPENERS", 400)
    trainer = real_trainer(hred, reward=("ease-of-answering",), openers_kept=0.1)
    examples, kept = trainer.env.prompts.examples, trainer.env.prompts.turns

    def ease(turns):
        return trainer.env.mixture(*examples.batch(turns - 1)).total

    assert len(kept) == 40
    assert ease(kept).min() > ease(examples.replies[:400]).median()


@pytest.mark.parametrize("on_collapse", ["stop", "continue"])
def test_a_collapse_is_diagnosed_and_never_handed_over_as_a_success(hred, tmp_path, on_collapse):
    one_word = Term("mantra", 1, TextReward(lambda history, reply: reply.lower().split().count("the")))
    settings = TrainSettings(
        steps=60, prompts=8, learning_rate=0.05, kl=0, supervised=0, on_collapse=on_collapse
    )
    if on_collapse == "stop":
        with pytest.raises(Collapsed, match=r"perplexity rose from .* the starting model"):
            rejoinder.train(hred, tmp_path / "out", settings, rewards=[one_word])
    else:
        rejoinder.train(hred, tmp_path / "out", settings, rewards=[one_word])
    saved, start = rejoinder.load_model(tmp_path / "out"), rejoinder.load_model(hred)
    assert "perplexity rose" in saved.card.collapse
    assert torch.equal(saved.policy.readout.weight, start.policy.readout.weight) == (on_collapse == "stop")
    assert torch.equal(saved.supervised().readout.weight, start.policy.readout.weight)


def test_training_inside_another_precision_block_sees_its_own_updates():
    layer, inputs = torch.nn.Linear(4, 1, bias=False), torch.eye(4)
    learner = Learner(layer, 0.1, precision="bfloat16")
    with torch.autocast("cpu", enabled=False):
        losses = [
            learner.step([lambda: {"fit": (layer(inputs).float() - 1).square().mean()}]) for _ in range(30)
        ]
    assert losses[-1]["fit"] < 0.1 * losses[0]["fit"]
