"""The rules of play, the flow of information, and the rewards of each role."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toy_tasks import COLOURS, Rivals, Signal
from toys import every_reply, toy_policy, toy_transformer

from rejoinder import Decoding, Outcome, RejoinderError, Term, TextReward, TrainSettings
from rejoinder.agents.partners import FunctionPartner, PolicyPartner
from rejoinder.agents.picking import likeliest_choices
from rejoinder.corpora.context import Context
from rejoinder.corpora.examples import Batch
from rejoinder.envs.game_env import GameEnv, Scenarios
from rejoinder.envs.games import Games
from rejoinder.envs.look_ahead import LookAhead
from rejoinder.jobs.games import open_task
from rejoinder.rewards.mixture import Mixture
from rejoinder.rewards.outcome import OutcomeReward
from rejoinder.settings.decoding import SAMPLE
from rejoinder.trainers.collection import collect
from rejoinder.trainers.game_guard import GameGuard
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

CPU = torch.device("cpu")


def rng(seed=0):
    return np.random.default_rng(seed)


def env_for(policy, task, count, group, roles=None, partners=(), **terms):
    task = open_task(task)
    terms = [Term(name, *term) for name, term in ({"outcome": (1.0, OutcomeReward())} | terms).items()]
    mixture = Mixture(terms, SimpleNamespace(vocabulary=policy.vocabulary))
    scenarios = Scenarios(task, policy.vocabulary, CPU)
    return GameEnv(
        mixture,
        scenarios,
        count,
        policy.max_tokens,
        group,
        roles or task.roles,
        PolicyPartner(policy),
        partners,
    )


class Secrets(Rivals):
    def brief(self, scenario, role):
        return f"secretof{role}"

    def choices(self, scenario, role):
        return [f"pickof{role}", "nothing"]


class Spy(PolicyPartner):
    """Notes every text in whatever it is handed, whether or not a row points to it."""

    def __init__(self, policy):
        super().__init__(policy)
        self.seen, self.sides = set(), []

    def note(self, context, vocabulary):
        reachable = context.recent(context.slots)
        self.seen |= {word for words in vocabulary.spell(reachable.pool) for word in words}
        self.sides += [
            row[len(row) - turns :]
            for row, turns in zip(context.speakers.tolist(), context.turn.tolist(), strict=True)
        ]

    def reply(self, context, vocabulary, random):
        self.note(context, vocabulary)
        return super().reply(context, vocabulary, random)

    def choose(self, context, vocabulary, choices, random):
        self.note(context, vocabulary)
        return [offered[0] for offered in choices]


def test_a_role_sees_its_own_brief_and_never_anothers_brief_or_choice():
    policy, task = toy_transformer(labels=()), open_task(Secrets)
    spies = {role: Spy(policy) for role in task.roles}
    games = Games(task, task.scenarios("test") * 6, policy.vocabulary, CPU).played(spies, rng())
    assert {len(game["turns"]) for game in games} > {5} and games[0]["chosen"]["red"] == "pickofred"
    for role, spy in spies.items():
        assert {word for word in spy.seen if "of" in word} == {f"secretof{role}"}


@pytest.mark.parametrize("policy", [toy_transformer(labels=()), toy_policy("hred"), toy_policy("seq2seq")])
def test_a_policys_turns_and_pick_depend_on_its_own_brief_alone(policy):
    def played(own, other):
        class Told(Signal):
            max_turns = 4

            def brief(self, scenario, role):
                return own if role == "receiver" else other

        task = open_task(Told)
        players = {"sender": FunctionPartner(lambda history: "pink ?"), "receiver": PolicyPartner(policy)}
        games = Games(task, task.scenarios("test") * 10, policy.vocabulary, CPU).played(players, rng())
        return [(game["turns"], game["chosen"]) for game in games]

    assert played("red", "blue") == played("red", "teal teal") != played("gold ?", "blue")


def test_roles_speak_in_rotation_from_the_opener_and_know_their_own_turns():
    policy, task = toy_transformer(labels=()), open_task(Rivals)
    players = {role: FunctionPartner(lambda history, brief: brief) for role in task.roles} | {
        "green": Spy(policy)
    }
    players["green"].reply = lambda context, vocabulary, _: (
        players["green"].note(context, vocabulary),
        vocabulary.encode(["green"] * len(context)),
    )[1]
    games = Games(task, task.scenarios("test"), policy.vocabulary, CPU).played(players, rng())
    for game, first in zip(games, range(3), strict=True):
        order = [task.roles[(first + turn) % 3] for turn in range(5)]
        assert [tuple(turn.values()) for turn in game["turns"]] == list(zip(order, order, strict=True))
        assert game["rewards"] == {role: order.count(role) for role in task.roles} and game["stop"] == "cap"
    assert sorted(players["green"].sides, key=len) == [[], [1], [1, 1], [0, 1, 1], [1, 0, 1, 1]]


@pytest.mark.parametrize(("rule", "stop", "turns"), [("none", "cap", 5), ("strict", "dull", 1)])
def test_a_dull_turn_ends_a_game_only_if_its_task_asks(rule, stop, turns):
    task = open_task(type("Ruled", (Rivals,), {"stop": rule}))
    players = dict.fromkeys(task.roles, FunctionPartner(lambda history: "Yes."))
    [game] = Games(task, [["test", "red"]], toy_transformer().vocabulary, CPU).played(players, rng())
    assert (game["stop"], len(game["turns"])) == (stop, turns)


@pytest.mark.parametrize(
    "policy", [toy_transformer(labels=(), spread=0.5), toy_policy("hred", spread=1.5), toy_policy("hred")]
)
@pytest.mark.parametrize("count", [3, 20])
def test_a_pick_is_the_likeliest_choice(policy, count):
    texts = policy.vocabulary.texts(every_reply(policy, 3)[:72])
    choices = [[texts[index] for index in rng(row).permutation(len(texts))[:count]] for row in range(24)]
    choices = [[*own, *texts[:8]] if row % 2 and count > 3 else own for row, own in enumerate(choices)]
    context = Context.of([[text] for text in texts[:24]], policy.vocabulary).choosing(policy.vocabulary)
    expected = [
        max(
            own,
            key=lambda text: (
                policy.log_probs(context[row : row + 1], policy.vocabulary.encode(text)).sum().item()
            ),
        )
        for row, own in enumerate(choices)
    ]
    assert likeliest_choices(policy, context, choices) == expected


def test_each_episode_holds_one_roles_turns_and_rewards_in_one_game():
    policy = toy_transformer(labels=())
    words = (0.5, TextReward(lambda history, reply: len(reply.split())))
    env = env_for(policy, Rivals, 5, 4, words=words, others=(0.25, OutcomeReward(others=True)))
    env.reset(seed=0)
    rollout = collect(policy, env, SAMPLE, rng())[0]
    texts, episodes = policy.vocabulary.texts(rollout.replies), (rollout.step[:, 0] // env.turns).tolist()
    assert not rollout.mask.any(1).all(), "some game should end before a role has spoken"
    for episode, (scenario, role, sample) in enumerate(product(range(5), Rivals.roles, range(4))):
        game = rollout.games[4 * scenario + sample]
        own = [turn["text"] for turn in game["turns"] if turn["speaker"] == role]
        assert [text for text, its in zip(texts, episodes, strict=True) if its == episode] == own
        assert game["scenario"] == rollout.games[4 * scenario]["scenario"] and rollout.mask[
            episode
        ].sum() == len(own)
        others = (sum(game["rewards"].values()) - game["rewards"][role]) / 2
        expected = game["rewards"][role] + 0.25 * others + 0.5 * len(" ".join(own).split())
        assert rollout.rewards[episode].sum().item() == pytest.approx(expected)


class Duel(Signal):
    """The second role's reward depends on both turns; the first's is its opposite, shifted by scenario."""

    def choices(self, scenario, role):
        return ()

    def outcome(self, scenario, turns, chosen):
        second = float(turns[0].text == turns[1].text) + (turns[1].text == "Red")
        return Outcome({"sender": 10 * COLOURS.index(scenario["colour"]) - second, "receiver": second})


def test_in_self_play_the_mean_gradient_is_each_roles_own_exact_gradient():
    policy = toy_transformer(words=2, labels=(), max_tokens=1, layers=1, spread=0.03)
    weights, task, words = list(policy.parameters()), Duel(), policy.vocabulary

    def log_chance(brief, history, word):
        context = Context.of([history], words).briefed(words.encode(brief))
        return policy.log_probs(context, words.encode(word).fit(1), SAMPLE).sum()

    objective = 0
    for scenario, first, second in product(task.scenarios("train"), *[("Red", "Green")] * 2):
        sent, answered = log_chance(scenario["colour"], [], first), log_chance("gold", [first], second)
        rewards = task.outcome(
            scenario, [SimpleNamespace(text=first), SimpleNamespace(text=second)], {}
        ).rewards
        objective += (
            (sent + answered).exp().detach() * (rewards["sender"] * sent + rewards["receiver"] * answered) / 6
        )
    exact = torch.cat(
        [each.flatten() for each in torch.autograd.grad(objective, weights, materialize_grads=True)]
    )

    settings = TrainSettings(
        task="duel", prompts=1500, samples=4, kl=0, supervised=0, normalise=False, precision="float32"
    )
    held_out = Batch(Context.of([["red"]], words), words.encode("red"))
    trainer = PolicyGradientTrainer(policy, env_for(policy, Duel, 1500, 4), None, held_out, settings)
    loss = trainer.losses(trainer.experience(0), 0)[0]()["policy"]
    found = -torch.cat(
        [each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)]
    )
    assert (found - exact).norm() < 0.12 * exact.norm()


def test_in_self_play_each_role_learns_from_its_own_reward_and_validation_sees_it():
    policy = toy_transformer(labels=(), max_tokens=2, layers=1)
    settings = TrainSettings(
        task="rivals",
        steps=70,
        prompts=6,
        learning_rate=0.002,
        entropy=0.1,
        kl=0,
        supervised=0,
        on_collapse="continue",
    )
    env = env_for(policy, Rivals, 6, 4)
    guard = GameGuard(policy, env, 0, None, settings)
    PolicyGradientTrainer(policy, env, None, guard, settings).train()
    after = guard.health()
    assert guard.first.reward < 1 and after.reward > 2.5
    assert all(after.games[f"role/{role}"] > 2 for role in Rivals.roles)


def test_past_selves_stand_still_at_evenly_spaced_updates_and_all_get_games():
    policy, met = toy_transformer(labels=(), layers=1), set()
    past, weights = [policy.frozen() for _ in range(3)], [policy.readout.weight.clone()]
    env = env_for(policy, Rivals, 2, 4, ["red"], [PolicyPartner(each) for each in past])
    settings = TrainSettings(task="rivals", steps=9, prompts=2, supervised=0)
    trainer = PolicyGradientTrainer(
        policy, env, None, GameGuard(policy, env, 1, None, settings), settings, past_selves=past
    )
    for step in range(9):
        trainer.update(step)
        weights.append(policy.readout.weight.clone())
        met.add(id(env._others["green"].policy))
    assert all(torch.equal(each.readout.weight, weights[3 * at]) for at, each in enumerate(past))
    assert met == set(map(id, past)) and not torch.equal(weights[0], weights[3])


def test_a_role_that_never_gets_a_turn_is_refused():
    policy = toy_transformer(labels=())
    env = env_for(
        policy,
        type("Brief", (Signal,), {"max_turns": 1}),
        2,
        2,
        ["receiver"],
        [FunctionPartner(lambda history: "red")],
    )
    env.reset(seed=0)
    with pytest.raises(RejoinderError, match="before receiver had a turn"):
        collect(policy, env, SAMPLE, rng())


class Guess(Signal):
    """The first role is paid for the colour that only the second is told. In training that is always red."""

    def scenarios(self, split):
        return [{"colour": "red" if split == "train" else "blue"}]

    def brief(self, scenario, role):
        return scenario["colour"] if role == "receiver" else "gold"

    def choices(self, scenario, role):
        return ()

    def outcome(self, scenario, turns, chosen):
        return Outcome({"sender": turns[0].text.lower() == scenario["colour"], "receiver": 0})


def test_look_ahead_says_the_best_reply_by_what_its_role_knows_and_not_by_the_truth():
    policy, task = toy_transformer(labels=(), spread=0.0), open_task(Guess)
    own = PolicyPartner(policy, Decoding(max_tokens=1, temperature=100))
    players = {"sender": LookAhead(task, "sender", own, own, 80, 2), "receiver": own}
    games = Games(task, task.scenarios("test") * 8, policy.vocabulary, CPU).played(players, rng())
    assert {game["turns"][0]["text"] for game in games} == {"Red"}
