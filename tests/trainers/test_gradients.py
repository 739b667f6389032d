"""The estimators against exact enumeration, on a vocabulary of two words."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import FixedPrompts, every_reply, text_mixture, toy_context, toy_examples, toy_policy

from rejoinder import TrainSettings
from rejoinder.corpora.utterances import Utterances
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.tokens import TokenEnv
from rejoinder.rewards.frozen import Frozen
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import mixed_precision
from rejoinder.settings.decoding import SAMPLE
from rejoinder.trainers import completions
from rejoinder.trainers.advantages import discounted, generalised, leave_one_out, unit
from rejoinder.trainers.curricula import KLWeight, mixer_tokens, turns_at
from rejoinder.trainers.muon import Muon, orthogonalised
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

PLAIN = {
    "supervised": 0.0,
    "kl": 0.0,
    "normalise": False,
    "precision": "float32",
    "discount": 1.0,
    "stop": "none",
}


def reward(history, reply):
    return 2 + reply.lower().count("red") * len(history) - reply.lower().endswith("green")


def trainer_for(policy, function=reward, **settings):
    settings = TrainSettings(**PLAIN | {"turns": 1} | settings)
    mixture = text_mixture(policy.vocabulary, only=function)
    common = (
        mixture,
        FixedPrompts(toy_context(policy)[1:2]),
        settings.prompts,
        policy.max_tokens,
        settings.samples,
    )
    env = TokenEnv(*common) if settings.env == "token" else DialogueEnv(*common, (), settings.turns, "none")
    examples = toy_examples(policy)
    return PolicyGradientTrainer(policy, env, examples, examples.batch(examples.replies), settings)


def gradient(policy, value):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(value, list(policy.parameters()), materialize_grads=True)]
    )


def loss(trainer, experience, name="policy"):
    return sum(part().get(name, 0) for part in trainer.losses(experience, 0))


def estimated(trainer):
    experience = trainer.experience(0)
    with mixed_precision(trainer.device, trainer.settings.precision):
        total = loss(trainer, experience)
    return gradient(trainer.policy, -total)


def small(**shape):
    return toy_policy("hred", words=2, cutoffs=(5,), spread=0.1, **{"max_tokens": 3} | shape)


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "reinforce", "baseline": "none", "prompts": 15_000},
        {"algorithm": "reinforce"},
        {"algorithm": "rloo"},
        {"algorithm": "rloo", "temperature": 0.7},
        {"algorithm": "rloo", "completions": 2, "prompts": 2000},
        {"algorithm": "rloo", "kl": 0.7, "entropy": 0.4},
        {"algorithm": "reinforce", "baseline": "learned"},
        {"algorithm": "ppo", "gae_lambda": 1.0},
        {"algorithm": "rloo", "env": "dialogue", "kl": 0.7},
    ],
    ids=str,
)
def test_the_mean_gradient_is_the_exact_one(settings):
    policy = small()
    trainer = trainer_for(policy, **{"prompts": 4000} | settings)
    trainer.reference, chosen = Frozen(small(seed=1)), trainer.settings
    replies = every_reply(policy, 3)
    context = toy_context(policy)[1:2].repeat(len(replies))
    own, theirs = (
        p.log_probs(context, replies, chosen.decoding).sum(1) for p in (policy, trainer.reference.policy)
    )
    worth = (
        trainer.env.mixture(context, replies).total
        - chosen.kl * (own - theirs.detach())
        - chosen.entropy * own
    )
    exact = gradient(policy, (own.exp() * worth).sum())
    assert (estimated(trainer) - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("algorithm", ["rloo", "reinforce", "ppo"])
def test_with_the_default_settings_the_update_is_the_exact_gradient_of_reward_and_likelihood(algorithm):
    """Normalising scales the policy gradient, and changes nothing else."""
    policy, defaults = small(), {name: getattr(TrainSettings(), name) for name in PLAIN}
    trainer = trainer_for(policy, **defaults, algorithm=algorithm, prompts=4000)
    trainer.reference, chosen = Frozen(small(seed=1)), trainer.settings
    replies = every_reply(policy, 3)
    context = toy_context(policy)[1:2].repeat(len(replies))
    own, theirs = (p.log_probs(context, replies, SAMPLE).sum(1) for p in (policy, trainer.reference.policy))
    worth = trainer.env.mixture(context, replies).total - chosen.kl * (own - theirs.detach())
    exact, found = gradient(policy, (own.exp() * worth).sum()), estimated(trainer)
    assert (found / found.norm() - exact / exact.norm()).norm() < 0.1

    real, _ = trainer.batches.batch(0)
    mean = -policy.log_probs(*real).sum() / real.replies.lengths.sum()
    exact = gradient(policy, chosen.supervised * trainer.batches.mean_tokens * mean)
    torch.testing.assert_close(gradient(policy, loss(trainer, trainer.experience(0), "supervised")), exact)


def weights_after_two_updates(function=reward, **settings):
    trainer = trainer_for(policy := small(), function, **{"normalise": True, "prompts": 12} | settings)
    trainer.reference = Frozen(small(seed=1))
    # Adam would blow up the rounding in a gradient that is really 0.
    for learner in filter(None, (trainer.learner, trainer.critic)):
        learner.optimisers = [torch.optim.SGD(learner.weights)]
    trainer.learner.learning_rate, trainer.steps = 0.1, 10
    figures = [trainer.update(step) for step in range(2)][-1]
    return torch.nn.utils.parameters_to_vector(policy.parameters()), figures


@pytest.mark.parametrize(
    "settings",
    [{}, {"algorithm": "ppo"}, {"completions": 2}, {"env": "dialogue", "turns": 3, "algorithm": "ppo"}],
    ids=str,
)
@pytest.mark.parametrize("parts", [2, 3, 1000])
def test_micro_batches_give_the_same_update(settings, parts):
    settings = settings | {"kl": 0.3, "supervised": 0.5, "supervised_tokens": 40}
    whole, split = (weights_after_two_updates(**settings, micro_batches=count) for count in (1, parts))
    assert not torch.equal(whole[0], torch.nn.utils.parameters_to_vector(small().parameters()))
    torch.testing.assert_close(whole, split, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("algorithm", ["rloo", "ppo"])
@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_only_the_ratios_of_the_weights_matter(algorithm, scale):
    plain, scaled = (
        weights_after_two_updates(lambda h, r, k=k: k * reward(h, r), kl=0.3 * k, algorithm=algorithm)[0]
        for k in (1, scale)
    )
    torch.testing.assert_close(plain, scaled, atol=1e-5, rtol=1e-4)


def test_the_gradient_over_two_turns_is_the_exact_one():
    policy = small(max_tokens=1)
    trainer = trainer_for(
        policy, lambda h, r: (r == "Red") + 3 * (h[-1] == "Green" == r), env="dialogue", turns=2, prompts=4000
    )
    replies, mixture = every_reply(policy, 1), trainer.env.mixture
    first, second = replies[torch.tensor([0, 0, 1, 1])], replies[torch.tensor([0, 1, 0, 1])]
    context = toy_context(policy)[1:2].repeat(4)
    turns = [(context, first), (context.then(first), second)]
    chance = sum(policy.log_probs(*turn, SAMPLE).sum(1) for turn in turns).exp()
    exact = gradient(policy, (chance * sum(mixture(*turn).total for turn in turns)).sum() / 2)
    assert (estimated(trainer) - exact).norm() < 0.1 * exact.norm()


def test_one_turn_of_dialogue_gives_the_token_environments_gradient():
    settings = {"algorithm": "reinforce", "baseline": "none"}
    token, dialogue = (estimated(trainer_for(small(), env=env, **settings)) for env in ("token", "dialogue"))
    assert token.norm() > 0
    torch.testing.assert_close(token, dialogue)


@pytest.mark.parametrize("env", ["token", "dialogue"])
@pytest.mark.parametrize("algorithm", ["reinforce", "rloo", "ppo"])
def test_a_constant_reward_gives_no_gradient(env, algorithm):
    trainer = trainer_for(
        small(), lambda h, r: 3.7, env=env, algorithm=algorithm, turns=2, normalise=True, kl=0.1
    )
    assert estimated(trainer).abs().max() < 1e-3


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5}, {"shortlist": 3}, {"mixer": 2}], ids=str)
def test_with_dropout_the_first_ratio_is_one_and_the_first_kl_zero(settings):
    trainer = trainer_for(toy_policy("hred", dropout=0.4), algorithm="ppo", supervised=1.0, **settings)
    experience = trainer.experience(0)
    first, second = (loss(trainer, experience) for _ in range(2))
    assert first == second
    torch.testing.assert_close(experience.sampled, experience.reference)
    assert trainer.update(0)["policy/kl"] == pytest.approx(0, abs=1e-6)
    assert min(trainer.update(step)["policy/kl"] for step in range(1, 4)) > 0


def test_ppo_stops_pushing_beyond_the_clip():
    trainer = trainer_for(small(), algorithm="ppo", env="dialogue")
    experience = trainer.experience(0)
    loss(trainer, experience)
    experience.sampled = experience.sampled - experience.advantages.sign() * experience.chosen
    assert gradient(trainer.policy, loss(trainer, experience)).norm() == 0


@pytest.mark.parametrize("rows", [4096, 1500])
@torch.no_grad()
def test_action_values_match_enumeration_row_by_row(rows, monkeypatch):
    monkeypatch.setattr(completions, "ROWS", rows)
    policy = toy_policy("seq2seq", words=3, cutoffs=(6,), spread=0.1, max_tokens=4)
    mixture, everything = text_mixture(policy.vocabulary, only=reward), every_reply(policy, 4)
    context, replies = toy_context(policy), everything[torch.tensor([50, 0, 7, 100, 20])]
    exact = torch.zeros(5, 4)
    for row in range(5):
        same = context[row : row + 1].repeat(len(everything))
        chance, worth = (
            policy.log_probs(same, everything, SAMPLE).sum(1).exp(),
            mixture(same, everything).total,
        )
        for size in range(1, replies.lengths[row] + 1):
            share = chance * (everything.tokens[:, :size] == replies.tokens[row, :size]).all(1)
            exact[row, size - 1] = share @ worth / share.sum()
    for order in (torch.arange(5), torch.tensor([3, 0, 4, 1, 2])):
        batch = context[order], replies[order]
        values = completions.action_values(
            policy, mixture, *batch, mixture(*batch).total, 1200, SAMPLE, np.random.default_rng(0)
        )
        assert ((values - exact[order]).abs() <= 0.07 * context.turn[order, None].clamp(min=1)).all()


episodes = st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=4), min_size=2, max_size=5)


def padded(rows):
    grid = Utterances(
        torch.tensor([row + [0] * (4 - len(row)) for row in rows]), torch.tensor(list(map(len, rows)))
    )
    return grid.tokens.float(), grid.mask


@given(episodes, st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 0.9, 1]))
def test_returns_and_gae_equal_their_sums(rows, discount, decay):
    (rewards, mask), values = padded(rows), torch.arange(4.0 * len(rows)).view(-1, 4).sin()
    returns, advantages = discounted(rewards, discount), generalised(rewards, values, mask, discount, decay)
    for index, row in enumerate(rows):
        value = [*values[index, : len(row)].tolist(), 0]
        errors = [reward + discount * value[t + 1] - value[t] for t, reward in enumerate(row)]
        for t in range(len(row)):
            assert returns[index, t] == pytest.approx(
                sum(r * discount**k for k, r in enumerate(row[t:])), abs=1e-5
            )
            assert advantages[index, t] == pytest.approx(
                sum(e * (discount * decay) ** k for k, e in enumerate(errors[t:])), abs=1e-5
            )


@given(episodes)
def test_no_episode_enters_its_own_baseline(rows):
    returns, mask = padded(rows)
    for group in (None, len(rows)):
        baseline = leave_one_out(returns, mask, group)
        for t in range(len(rows[0])):
            assert baseline[0, t] == pytest.approx(
                np.mean([row[min(t, len(row) - 1)] for row in rows[1:]]), abs=1e-5
            )


def test_the_curricula_run_their_course():
    settings = TrainSettings(steps=8, mixer=4, turns=5, first_turns=2)
    assert [mixer_tokens(step, settings) for step in range(8)] == [4, 3, 2, 1, 0, 0, 0, 0]
    assert [turns_at(step, settings) for step in range(8)] == [2, 2, 3, 3, 4, 4, 5, 5]


def test_the_adaptive_penalty_finds_its_target_and_the_fixed_one_stays():
    adaptive, fixed = KLWeight(0.01, 2.0), KLWeight(0.01, None)
    for _ in range(300):
        adaptive.adapt(1 / adaptive.value)
        fixed.adapt(50)
    assert (adaptive.value, fixed.value) == pytest.approx((0.5, 0.01), rel=0.01)


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 37
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalised(matrix[None])[0] @ right.T
    torch.testing.assert_close(middle, middle.diag().diag(), atol=1e-3, rtol=0)
    assert 0.47 < middle.diag().min() <= middle.diag().max() < 1.53


def test_muon_stays_bounded_in_bfloat16_whatever_the_spectrum():
    torch.manual_seed(0)
    spectra = torch.rand(200, 1, 1) ** torch.arange(16)
    matrices = torch.randn(200, 48, 16) * spectra @ torch.randn(200, 16, 16)
    with mixed_precision(matrices.device, "bfloat16"):
        found = orthogonalised(matrices)
    assert torch.linalg.matrix_norm(found.float(), 2).max() < 1.7


def test_the_largest_rewards_allowed_still_give_unit_advantages():
    advantages = torch.tensor([[1e21], [-1e21]])
    assert (
        advantages / unit(advantages, advantages, advantages != 0, 0)
    ).flatten().tolist() == pytest.approx([1, -1])


def test_jobs_are_dealt_evenly_among_ranks(monkeypatch):
    monkeypatch.setattr("rejoinder.runtime.ranks.count", lambda: 3)
    costs = [1, 5, 2, 3, 3, 4]
    owners = ranks.dealt(costs)
    assert [sum(c for c, owner in zip(costs, owners, strict=True) if owner == r) for r in range(3)] == [6] * 3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("lowered", "sent_as"), [(False, torch.float32), (True, torch.bfloat16)])
def test_ranks_exchange_muons_directions_in_one_type_whatever_they_multiply_in(
    precision, lowered, sent_as, monkeypatch
):
    weights, sent = [torch.randn(8, 8, requires_grad=True) for _ in range(2)], []
    sum(weight.sum() for weight in weights).backward()
    monkeypatch.setattr(ranks, "dealt", lambda costs: [0, 1])

    def pooled(tensors, owners, dtype):
        sent.append((dtype, [tensor.dtype for tensor in tensors]))
        return tensors

    monkeypatch.setattr(ranks, "pooled", pooled)
    with mixed_precision(torch.device("cpu"), precision):
        Muon(weights, 0.1, 0.0, lowered).step()
    assert sent == [(sent_as, [torch.float32] * 2)]
