import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from toys import WORDS, FixedPrompts, text_mixture, toy_context, toy_policy

import rejoinder
from rejoinder.agents.partners import FunctionPartner, PolicyPartner
from rejoinder.corpora.context import Context
from rejoinder.corpora.utterances import END, PAD
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.envs.dialogue import DialogueEnv
from rejoinder.envs.tokens import TokenEnv
from rejoinder.metrics.endings import Endings, Stop
from rejoinder.metrics.match import context_match
from rejoinder.settings.decoding import GREEDY, SAMPLE
from rejoinder.trainers.collection import collect

VOCABULARY = WordVocabulary(WORDS)
RED, GREEN, BLUE = VOCABULARY.ids(WORDS[:3])


def openers(*texts):
    return FixedPrompts(Context.of([[text] for text in texts], VOCABULARY))


@pytest.mark.parametrize("name", ["Token", "Dialogue"])
@pytest.mark.parametrize("model", ["ncm", "seq2seq"])
def test_the_registered_environments_pass_gymnasiums_checker(name, model, request):
    rewards = ["length=1", "repetition=0.5", "information-flow=0.1"]
    env = gymnasium.make(
        f"rejoinder/{name}-v0", model=request.getfixturevalue(model), reward=rewards, render_mode="ansi"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*symmetric and normalized")  # advice for continuous actions
        check_env(env.unwrapped)
    env.reset(seed=1)
    env.action_space.seed(1)
    terminated = False
    while not terminated:
        observation, _, terminated, truncated, info = env.step(env.action_space.sample())
        assert observation in env.observation_space
        assert not truncated
    assert info["stop"] in ("end", "cap")
    assert "length" in info["terms"]
    assert env.render().startswith("A: ")


def test_the_reward_is_conserved_for_empty_ordinary_and_cut_off_replies():
    calls = []
    mixture = text_mixture(
        VOCABULARY, size=lambda history, reply: calls.append(reply) or 1 + len(reply.split())
    )
    env = TokenEnv(mixture, openers("red"), 4, max_tokens=3)
    env.reset()
    actions = [[END, RED, RED, PAD], [BLUE, GREEN, RED, END], [BLUE, END, RED, RED]]
    steps = [env.step(torch.tensor(action)) for action in [*actions, actions[0]]]
    assert [step[2].all().item() for step in steps] == [False, False, True, True]
    assert sum(step[1] for step in steps).tolist() == [1, 3, 4, 2]
    assert len(calls) == 4
    rollout = env.rollout()
    assert rollout.rewards.tolist() == [[1, 0, 0], [0, 0, 3], [0, 0, 4], [0, 2, 0]]
    assert rollout.mask.sum(1).tolist() == [1, 3, 3, 2]
    assert rollout.stops.tolist() == [Stop.END, Stop.END, Stop.CAP, Stop.END]


@pytest.mark.parametrize(
    ("history", "reply", "li", "strict"),
    [
        (["hello"], "I DON'T know!", "DULL", "DULL"),
        (["hello"], "I don't know him", "GOING", "GOING"),
        (["a b c d e f", "x"], "f, e d c b g", "REPEAT", "REPEAT"),
        (["a b c d e", "x"], "a b c d z", "GOING", "GOING"),
        (["a b c"], "a b c c c", "GOING", "REPEAT"),
        (["a b c", "x", "y", "z"], "a b c", "GOING", "REPEAT"),
        (["a b c d e f g h", "x"], "a b c", "GOING", "GOING"),
        (["...", "x"], "?", "REPEAT", "REPEAT"),
    ],
)
def test_the_two_stop_rules(history, reply, li, strict):
    batch = Context.of([history], VOCABULARY), VOCABULARY.encode([reply])
    assert [Stop(Endings(VOCABULARY)(*batch, rule).item()).name for rule in ("li", "strict")] == [li, strict]


def test_ending_early_never_escapes_negative_rewards():
    mixture = text_mixture(VOCABULARY, cost=lambda history, reply: -1 if "ok" in reply else -2)
    mixture.calibrate(openers("red").context, VOCABULARY.encode(["blue"]))
    env = DialogueEnv(mixture, openers("red", "red"), 2, 4, turns=3)
    observation, _ = env.reset()
    assert observation["turns_left"].tolist() == [[3], [3]]
    observation, rewards, terminated, _, _ = env.step(VOCABULARY.encode(["ok", "blue"]))
    assert (rewards.tolist(), terminated.tolist()) == ([-1 - 2 * 2, -2], [True, False])
    assert observation["turns_left"].tolist() == [[0], [2]]
    env.step(torch.tensor([[RED, END, 0, 0], [GREEN, END, RED, RED]]))
    _, _, terminated, _, info = env.step(VOCABULARY.encode(["gold"]))
    assert terminated.all()
    assert info["stop"].tolist() == [Stop.DULL, Stop.CAP]
    assert env.rollout().rewards.tolist() == [[-5, 0, 0], [-2, -2, -2]]
    assert env.render() == ("A: red\nB: ok\n[dull]", "A: red\nB: blue\nA: Green\nB: gold\n[cap]")


def test_a_partner_with_another_vocabulary_is_heard_word_for_word():
    partner, heard = toy_policy("seq2seq"), []
    partner.vocabulary = WordVocabulary(["un", "deux", "trois", "quatre", "cinq", "six", "blue", "sept"])
    mixture = text_mixture(VOCABULARY, spy=lambda history, reply: heard.append(history))
    env = DialogueEnv(
        mixture, openers("red"), 1, 4, turns=2, rule="none", partners=[PolicyPartner(partner, GREEDY)]
    )
    env.reset()
    observation = env.step(VOCABULARY.encode(["blue"]))[0]
    env.step(VOCABULARY.encode(["gold"]))
    own = rejoinder.agents.decoding.generate(
        partner, Context.of([["red", "blue"]], partner.vocabulary), GREEDY
    )
    assert heard[-1] == ["red", "blue", *partner.vocabulary.texts(own)]
    assert observation["history"].max() < len(VOCABULARY)
    assert env.rollout().replies.ids() == [[BLUE], VOCABULARY.ids(["gold"])]


def test_a_partners_dull_turn_ends_the_dialogue_and_a_faulty_partner_is_named():
    mixture = text_mixture(VOCABULARY, none=lambda history, reply: 0)
    env = DialogueEnv(mixture, openers("red"), 1, 4, partners=[FunctionPartner(lambda history: "I see.")])
    env.reset()
    assert env.step(VOCABULARY.encode(["blue"]))[4]["stop"].tolist() == [Stop.DULL]
    env = DialogueEnv(mixture, openers("red"), 1, 4, partners=[FunctionPartner(lambda history: None)])
    env.reset()
    with pytest.raises(rejoinder.RejoinderError, match="partner must return text"):
        env.step(VOCABULARY.encode(["blue"]))


def test_acts_follow_the_script():
    policy = toy_policy()
    label_chooser, mixture = (
        PolicyPartner(policy, script=["loud", "loud", "calm"]),
        text_mixture(policy.vocabulary, none=lambda h, r: 0),
    )
    env = DialogueEnv(
        mixture,
        FixedPrompts(toy_context(policy)[:1]),
        1,
        4,
        1,
        policy.labels,
        4,
        "none",
        None,
        label_chooser,
        True,
    )
    env.reset()
    assert collect(policy, env, SAMPLE, np.random.default_rng(0))[0].context.label.tolist() == [1, 1, 0, 1]


def test_context_match_is_one_for_a_perfect_reply_and_chance_for_a_stock_one():
    vectors = np.random.default_rng(0).normal(size=(3000, 16))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    dialogues = np.arange(3000) % 500
    assert context_match(vectors, vectors, dialogues).mean() == 1
    stock = np.tile(vectors[0], (3000, 1))
    assert context_match(vectors, stock, dialogues).mean() == pytest.approx(0.1, abs=0.02)
    assert context_match(stock, stock, dialogues).mean() == pytest.approx(0.1)
    # Were a rival ever drawn from the same dialogue, it would tie.
    assert context_match(vectors[dialogues], vectors[dialogues], dialogues).mean() == 1


def test_several_tokens_in_one_call_are_the_same_steps():
    policy, actions = toy_policy(), torch.tensor([[4, 3, 5, 3, 6, 7], [5, 6, 7, 8, 9, 4], [6, 7, 8, 3, 4, 4]])
    ends = []
    for span in (1, 2, 6):
        env = TokenEnv(text_mixture(policy.vocabulary, size=lambda history, reply: len(reply)), None, 3, 5)
        env.reset(options={"context": toy_context(policy)[:3]})
        paid = sum(env.step(part)[1] for part in actions.split(span, 1))
        ends.append((paid.tolist(), env.rollout().replies.tokens.tolist()))
    assert ends[0][1] == [[4, 3, 0, 0, 0], [5, 6, 7, 8, 9], [6, 7, 8, 3, 0]]
    assert ends[0] == ends[1] == ends[2]


@pytest.mark.parametrize("kind", [TokenEnv, DialogueEnv])
def test_fractional_actions_and_partial_resets_are_refused(kind):
    env = kind(text_mixture(VOCABULARY, size=lambda history, reply: len(reply)), openers("red", "blue"), 2, 4)
    env.reset(options={"reset_mask": [True, True]})
    for actions in ([[4.5], [5.0]], [[float("nan")], [4]], [["red"], ["blue"]]):
        with pytest.raises(rejoinder.RejoinderError, match="whole numbers"):
            env.step(actions)
    env.step([[4.0], [5.0]])
    with pytest.raises(rejoinder.RejoinderError, match="reset_mask"):
        env.reset(options={"reset_mask": [True, False]})
