"""Tasks through each interface that users call."""

import json
import warnings
from collections import Counter
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from chat_server import server  # noqa: F401
from gymnasium.utils.env_checker import check_env
from tiny_models import tiny_llama
from toy_tasks import Rivals, Signal

import rejoinder
from rejoinder import EvaluateSettings, PretrainSettings, RejoinderError, SimulateSettings, TrainSettings
from rejoinder.errors import Interrupted
from rejoinder.runtime.board import read_curves
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

FIRM = "rejoinder.envs.tasks.negotiation:firm"
SHORT = ("--steps", 2, "--prompts", 3, "--on-collapse", "continue")


def test_the_recipe_leaves_three_models_and_the_stranger_has_its_own_seed(negotiation_run):
    models = {
        name: rejoinder.load_model(negotiation_run / name) for name in ("pretrained", "stranger", "tuned")
    }
    assert [model.card.job["seed"] for model in models.values()] == [3, 1003, 3]
    assert models["stranger"].fingerprint() not in json.dumps(models["tuned"].card.job)
    results = json.loads((negotiation_run / "results.json").read_text())
    assert Path(results["task"]["partner"]).name == "stranger" and len(results["task"]["cross_play"]) == 9
    assert not results["over_seeds"]
    events = b"".join(path.read_bytes() for path in (negotiation_run / "tuned").glob("events.*"))
    assert all(text in events for text in (b"samples/games", b"(a is told: ", b"(b is told: ", b"a gets "))
    page = (negotiation_run / "report.html").read_text()
    game = results["task"]["samples"][-1][0]
    assert all(
        text in page
        for text in (*game["briefs"].values(), *game["chosen"].values(), "Cross-play", "reward of a")
    )
    assert {"role/a", "task/agreed", "validation_task/agreed", "reward_raw/outcome"} <= read_curves(
        negotiation_run / "tuned"
    ).keys()


def test_simulate_goes_round_the_scenarios_evenly_and_its_file_can_be_pretrained_on(cli, bargainer, tmp_path):
    out = tmp_path / "games.jsonl"
    result = cli(
        "simulate",
        bargainer,
        FIRM,
        "--task",
        "negotiation",
        "--role",
        "B",
        "--dialogues",
        250,
        "--out",
        out,
        "--reward",
        "length",
        "--json",
    )
    games, summary = [json.loads(line) for line in out.read_text().splitlines()], json.loads(result.out)
    assert set(Counter(json.dumps(game["scenario"]) for game in games).values()) == {2, 3}
    assert summary["outcomes"]["b"] == pytest.approx(np.mean([game["rewards"]["b"] for game in games]))
    assert summary["rewards_by_speaker"].keys() == {"a", "b"}
    assert all(
        turn["text"].startswith(("I need", "Okay, that", "<sel"))
        for game in games
        for turn in game["turns"]
        if turn["speaker"] == "a"
    )
    model = rejoinder.pretrain(out, tmp_path / "m", PretrainSettings("hred", width=16, embedding=16, steps=2))
    assert {"worth", "choice", "="} <= set(model.words.words)


def test_pretraining_teaches_the_pick_from_the_brief_and_the_talk(tmp_path):
    colours = ("red", "green", "blue")
    dialogues = [
        {"briefs": {"sender": colour, "receiver": "gold"}, "chosen": {"receiver": colour}, "split": split}
        | {
            "turns": [
                {"speaker": "sender", "text": f"it is {colour}"},
                {"speaker": "receiver", "text": "i see"},
            ]
        }
        for split in ("train", "validation", "test")
        for colour in colours * 4
    ]
    settings = PretrainSettings("transformer", width=32, layers=1, steps=300, batch_tokens=100, dropout=0)
    model = rejoinder.pretrain(dialogues, tmp_path / "m", settings)
    games = rejoinder.simulate(
        model, settings=SimulateSettings(dialogues=6), decoding={"decode": "greedy"}, task=Signal
    )
    assert [game["rewards"] for game in games] == [{"sender": 1, "receiver": 1}] * 6


def test_evaluate_gives_the_means_of_the_games_that_simulate_plays(bargainer):
    [entry] = rejoinder.evaluate(bargainer, EvaluateSettings(runs=20), task=Signal())["models"]
    games = list(
        rejoinder.simulate(bargainer, settings=SimulateSettings(dialogues=60, precision="auto"), task=Signal)
    )
    assert entry["role/receiver"] == pytest.approx(
        np.mean([game["rewards"]["receiver"] for game in games]), abs=0.1
    )
    low, high = entry["intervals"]["role/receiver"]
    assert low <= entry["role/receiver"] <= high and entry["task/turns"] == 2 and entry["perplexity"] > 1


def test_evaluate_prints_each_role_the_cross_play_and_a_game(cli, negotiation_run):
    models = negotiation_run / "pretrained", negotiation_run / "tuned"
    result = cli(
        "evaluate",
        *models,
        "--task",
        "negotiation",
        "--partner",
        FIRM,
        "--games",
        4,
        "--look-ahead",
        2,
        "--playouts",
        1,
    )
    for text in (
        "reward of a ↑",
        "reward of b",
        "tuned v pretrained",
        "looking ahead over 2",
        "(b is told: ",
    ):
        assert text in result.out, result.err
    assert (
        "tuned,task/agreed,"
        in cli("evaluate", *models, "--task", "negotiation", "--games", 4, "--table", "csv").out
    )


def test_a_pool_and_past_selves_resume_exactly(bargainer, negotiation_run, tmp_path, monkeypatch, cpu_only):
    settings = TrainSettings(
        reward=("length=0.1",),
        task="negotiation",
        partner=(str(negotiation_run / "stranger"), FIRM),
        past_selves=2,
        steps=4,
        prompts=3,
        on_collapse="continue",
    )
    whole = rejoinder.train(bargainer, tmp_path / "whole", settings)
    assert list(whole.card.job["terms"]) == ["outcome", "length"]
    update = PolicyGradientTrainer.update

    def interrupted(self, step):
        if step == 3:
            raise Interrupted
        return update(self, step)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("rejoinder.trainers.loop.CHECKPOINT_SECONDS", 0)
        patch.setattr(PolicyGradientTrainer, "update", interrupted)
        rejoinder.train(bargainer, tmp_path / "parts", settings)
    resumed = rejoinder.train(bargainer, tmp_path / "parts", settings)
    assert resumed.fingerprint() == whole.fingerprint() and resumed.card.games == whole.card.games


@pytest.mark.parametrize("algorithm", ["reinforce", "ppo"])
def test_a_labelled_recurrent_model_trains_on_a_task_by_each_algorithm(cli, ncm, tmp_path, algorithm):
    result = cli(
        "train",
        ncm,
        "--task",
        "toy_tasks:Rivals",
        "--algorithm",
        algorithm,
        "--reward",
        "length",
        "--out",
        tmp_path / "m",
        *SHORT,
    )
    assert result.status == 0, result.err
    assert cli("report", tmp_path / "m", "--out", tmp_path / "r.html").status == 0
    assert (tmp_path / "r.html").read_text().count('class="chat game"') == 8


def test_a_pretrained_model_needs_no_corpus(cli, tmp_path):
    pytest.importorskip("peft")
    base, task = f"hf:{tiny_llama(tmp_path / 'llama')}", ("--task", "toy_tasks:Signal", "--max-tokens", 4)
    result = cli(
        "train", base, *task, "--role", "sender", "--reward", "length", "--out", tmp_path / "m", *SHORT
    )
    assert result.status == 0, result.err
    result = cli("evaluate", base, tmp_path / "m", *task)
    assert "reward of sender ↑" in result.out and "perplexity" not in result.out.lower(), result.err
    policy = rejoinder.load_model(base).policy
    context = rejoinder.Context.of([["hi"]], policy.vocabulary).briefed(policy.vocabulary.encode("Say red"))
    state = policy.start(context)
    assert "Say red" in policy.base.tokeniser.decode(state["ids"][0, : state["length"][0]])


def test_a_server_gets_its_own_brief_and_picks_by_number(bargainer, server):  # noqa: F811
    answers = iter(["Let me think.", *["2. green"] * 9])
    server.answer = lambda request: next(answers) if "1. red" in str(request["messages"]) else "Hm."
    settings = SimulateSettings(partner_prompt="Be brief.")
    games = list(rejoinder.simulate(bargainer, "api:toy", settings, task=Signal))
    assert [game["chosen"] for game in games] == [{"receiver": "green"}] * 3
    assert {request["messages"][0]["content"] for request in server.requests} == {"Be brief.\n\ngold"}


def test_a_person_plays_and_sees_the_models_brief_only_afterwards(cli, bargainer):
    result = cli(
        "chat", bargainer, "--task", "toy_tasks:Signal", "--seed", 0, stdin="which?\npurple\n2\n\nhm\n Blue\n"
    )
    first, second = result.out.split("You are receiver. gold")[1:]
    assert first.index("sender: ") < first.index("2. green") < first.index("(sender was told")
    assert ("receiver gets 1" in first) == ("was told: green" in first) and ("receiver gets 1" in second) == (
        "was told: blue" in second
    )
    assert result.status == 0 and "Type a number from 1 to 3" in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --task negotiation --role buyer", "Unknown role of negotiation: 'buyer'"),
        ("train --task negotiation --turns 5 --env dialogue", "--turns would do nothing"),
        ("train --reward outcome", "in training with --task"),
        (
            "train --task negotiation --reward outcome(figure=agred) --steps 1",
            "outcome-agred applied to no reply",
        ),
        ("simulate --look-ahead 3", "--look-ahead would do nothing"),
        ("simulate toy_tasks:no_picks --task negotiation", "choices=None"),
        ("evaluate --partner other", "they need --task"),
    ],
)
def test_what_cannot_work_is_refused(cli, bargainer, tmp_path, words, message):
    command, *rest = words.split()
    result = cli(command, bargainer, *rest, *(["--out", tmp_path / "m"] if command == "train" else []))
    assert result.status == 1 and message in result.err


def test_a_sweep_ranks_by_the_tasks_figures(cli, bargainer, tmp_path):
    options = (
        "--task",
        "negotiation",
        "--reward",
        "outcome(figure=agreed)=0,2",
        "--rank-by",
        "agreed",
        "outcome",
        "--pairs",
        10,
    )
    result = cli("sweep", bargainer, *options, *SHORT, "--out", tmp_path / "s")
    assert result.status == 0, result.err
    found = json.loads((tmp_path / "s" / "sweep.json").read_text())
    assert found["rank_by"] == ["task/agreed", "role/a"] and found["trained_on"] == ["task/agreed"]
    assert [mixture["figures"].keys() for mixture in found["mixtures"]] == [
        {"task/agreed", "role/a", "perplexity"}
    ] * 2


def test_gymnasium_plays_one_role_and_pays_the_outcome_after_the_partners_last_turn(bargainer):
    env = gymnasium.make("rejoinder/Dialogue-v0", model=bargainer, task=Signal)
    observation, _ = env.reset(options={"scenarios": [{"colour": "book"}]})
    assert env.unwrapped.vocabulary.text_of(observation["brief"][:1].tolist()) == "Book"
    checked = gymnasium.make(
        "rejoinder/Dialogue-v0", model=bargainer, task="negotiation", partner=FIRM, role="b"
    )
    with warnings.catch_warnings(action="ignore"):  # it advises actions from -1 to 1
        check_env(checked.unwrapped)
    observation, _ = checked.reset(seed=1)
    action, reward, done = checked.unwrapped.vocabulary.encode("Okay.").fit(12).tokens[0].numpy(), 0, False
    while not done:
        assert observation["role"] == 1 and reward == 0
        observation, reward, done, _, info = checked.step(action)
    assert (
        reward == info["game"]["rewards"]["b"]
        and info["stop"] == "finished"
        and info["game"]["turns"][-1]["speaker"] == "a"
    )


def test_in_pettingzoo_each_role_sees_its_own_brief_and_gets_its_own_outcome(ncm):
    api_test = pytest.importorskip("pettingzoo.test").api_test

    class Named(Rivals):
        roles = ("i", "you", "we")

    with warnings.catch_warnings(action="ignore"):  # it advises against dictionaries and plain names
        api_test(rejoinder.aec_env(ncm, task=Named), num_cycles=20)
    env, totals = rejoinder.aec_env(ncm, task=Named), Counter()
    env.reset(options={"scenarios": [["test", "you"]]})
    assert [env.vocabulary.words[env.observe(role)["brief"][0] - 4] for role in env.agents] == [
        "i",
        "you",
        "we",
    ]
    for role in env.agent_iter():
        observation, reward, done, _, info = env.last()
        totals[role] += reward
        env.step(None if done else observation["brief"][:16])
    assert totals == info["game"]["rewards"] == {"you": 2, "we": 2, "i": 1}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The seller speaks only of prices, the buyer only of wishes, and either may open."""
    path, lines = tmp_path_factory.mktemp("shop") / "shop.jsonl", []
    for number in range(120):
        said = {"Seller": f"price {number % 7}", "buyer": f"wish {number}"}
        lines.append(
            {"turns": [{"speaker": who, "text": said[who]} for who in ([*said] * 3)[number % 2 :][:4]]}
        )
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_role_fixes_the_side_in_pretraining_tuning_and_simulation(shop, tmp_path):
    settings = PretrainSettings(width=16, embedding=16, steps=200, batch_tokens=200, role="seller")
    model = rejoinder.pretrain(shop, tmp_path / "m", settings)
    assert {
        model.reply(heard, decoding=rejoinder.Decoding("greedy"))[:5] for heard in ("wish 1", "price 2")
    } == {"Price"}
    heard = []
    reward = rejoinder.Term("heard", 1, lambda history, reply: heard.append(history[-1]) or len(reply))
    tuning = TrainSettings(env="dialogue", steps=2, prompts=8, stop="none", on_collapse="continue")
    tuned = rejoinder.train(
        model, tmp_path / "t", tuning, rewards=reward, partner=lambda history: "wish more"
    )
    assert tuned.card.role == "Seller" and len(heard) > 100 and all(text.startswith("wish") for text in heard)
    for dialogue in rejoinder.simulate(
        tuned, lambda history: "wish more", SimulateSettings(dialogues=20, turns=2)
    ):
        assert [turn["speaker"] for turn in dialogue["turns"]][:2] == ["buyer", "Seller"]
        assert dialogue["turns"][0]["text"].startswith("wish")
    assert rejoinder.evaluate(tuned, EvaluateSettings(measure="perplexity"))["models"][0]["perplexity"] < 3
    with pytest.raises(RejoinderError, match="Did you mean 'Seller'"):
        rejoinder.pretrain(shop, tmp_path / "x", settings.changed(role="Seler"))
