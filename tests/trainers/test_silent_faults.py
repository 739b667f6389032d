"""Mistakes that must stop a job, or be honoured, and never pass unnoticed."""

import json
import os
import signal
import sys
from dataclasses import dataclass

import gymnasium
import pytest
import torch

import rejoinder
from rejoinder import Decoding, RejoinderError, Reward, SimulateSettings, Term, TextReward, TrainSettings
from rejoinder.errors import Interrupted
from rejoinder.jobs import requests
from rejoinder.runtime.fingerprints import value_fingerprint

BRIEF = TrainSettings(("length",), steps=2, prompts=2, supervised_tokens=50)


@pytest.fixture(autouse=True)
def brief_reviews(monkeypatch):
    monkeypatch.setattr(sys.modules[rejoinder.train.__module__], "REFERENCES", 20)


@pytest.mark.parametrize("steps", [2, 500])
def test_a_reward_that_never_applies_stops_the_run(hred, tmp_path, steps):
    never = TextReward(lambda history, reply: None)
    with pytest.raises(RejoinderError, match=f"never applied to no reply in {min(steps, 20)} updates"):
        rejoinder.train(hred, tmp_path / "a", BRIEF.changed(steps=steps), rewards=Term("never", 1, never))
    assert not (tmp_path / "a" / "model.json").exists()
    assert rejoinder.train(hred, tmp_path / "b", BRIEF, rewards=Term("watched", 0, never)).card.steps_kept


class Scribbler(Reward):
    def __call__(self, context, replies):
        return replies.tokens.clamp_(max=5).sum(1) * 0.0


@pytest.mark.parametrize("reward", [Scribbler(), lambda history, reply: history.append(reply) or 1.0])
def test_a_reward_that_changes_its_arguments_fails_the_checker_and_cannot_spoil_training(
    hred, tmp_path, reward, cpu_only
):
    with pytest.raises(RejoinderError, match="changes its arguments"):
        rejoinder.check_reward(reward)
    watched = rejoinder.train(hred, tmp_path / "a", BRIEF, rewards=Term("x", 0, reward))
    assert watched.fingerprint() == rejoinder.train(hred, tmp_path / "b", BRIEF).fingerprint()


@dataclass
class Scaled(Reward):
    by: float = 1.0

    def __call__(self, context, replies):
        self.calls = getattr(self, "calls", 0) + 1
        return self.by * replies.lengths


def holding(word):
    seen = []
    return lambda history, reply: seen.append(reply) or float(word in reply)


@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        lambda k: TextReward(holding("ab"[k - 1])),
        lambda k: TextReward(lambda history, reply, by: by * len(reply), by=k),
        lambda k: TextReward((lambda h, r: len(r)) if k == 1 else (lambda h, r: -len(r))),
    ],
    ids=["field", "closure", "option", "code"],
)
def test_resuming_notices_a_changed_term_and_only_that(hred, tmp_path, make, monkeypatch):
    from rejoinder.trainers.policy_gradient import PolicyGradientTrainer as Trainer

    def update(self, step, update=Trainer.update):
        if step == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return update(self, step)

    monkeypatch.setattr(Trainer, "update", update)
    with pytest.raises(Interrupted):
        rejoinder.train(hred, tmp_path, BRIEF, rewards=(term := Term("own", 1, make(1))))
    with pytest.raises(RejoinderError, match="code or options of a reward have changed"):
        rejoinder.train(hred, tmp_path, BRIEF, rewards=Term("own", 1, make(2)))
    assert rejoinder.train(hred, tmp_path, BRIEF, rewards=term).card.steps_kept == 2
    assert value_fingerprint(make(1)) == value_fingerprint(term.reward)


def test_a_change_in_a_module_that_a_reward_imports_is_noticed(cli, hred, tmp_path):
    (tmp_path / "own.py").write_text(
        "from own_parts.first import SCALE\ndef f(history, reply):\n    return SCALE * len(reply)\n"
    )
    (tmp_path / "own_parts").mkdir()
    (tmp_path / "own_parts" / "first.py").write_text("from .second import SCALE\n")
    settings, second = BRIEF.changed(reward=f"{tmp_path}/own.py:f"), tmp_path / "own_parts" / "second.py"
    second.write_text("SCALE = 1\n")
    for _ in range(2):
        rejoinder.train(hred, tmp_path / "m", settings, reuse=True)
    second.write_text("SCALE = -1\n")
    with pytest.raises(RejoinderError, match="have changed"):
        rejoinder.train(hred, tmp_path / "m", settings, reuse=True)


@pytest.mark.parametrize(
    "command",
    [
        "train {hred} --reward length --ppo-epochs 2",
        "train {hred} --reward length --turns 3",
        "train {hred} --reward length --set stop=li",
        "train {hred} --reward length --supervised 0 --supervised-tokens 9",
        "train {hred} --reward length --discriminator-steps 3",
        "train {hred} --reward length --random-labels 1",
        "sweep {hred} --reward length=1,2 --clip 0.1",
        "run --set tuned.turns=2",
        "simulate {hred} --beam 5",
        "simulate {hred} --no-early-stop --stop li",
        "generate {hred} --input x --corpus starter",
    ],
)
def test_an_option_that_would_do_nothing_is_refused(cli, hred, tmp_path, command):
    result = cli(*command.format(hred=hred).split(), "--out", tmp_path / "out")
    assert result.status == 1 and "would do nothing" in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"turns": 3}, {"kl": 1}, {"steps": 5}])
def test_so_is_one_that_an_environment_has_no_use_for(hred, options):
    with pytest.raises(RejoinderError, match=next(iter(options))):
        gymnasium.make("rejoinder/Token-v0", model=hred, **options)


def test_reranking_and_labelling_find_a_moved_corpus(cli, tmp_path):
    turns = [[{"text": f"ask {i}", "act": "a"}, {"text": f"say {i}", "act": "ab"[i % 2]}] for i in range(40)]
    (tmp_path / "c.jsonl").write_text("".join(json.dumps({"turns": each}) + "\n" for each in turns))
    (tmp_path / "in.jsonl").write_text('{"context": ["ask 1"]}')
    settings = rejoinder.PretrainSettings(width=16, steps=2, max_tokens=3)
    model = rejoinder.pretrain(tmp_path / "c.jsonl", tmp_path / "m", settings).directory
    moved, rerank = (tmp_path / "c.jsonl").rename(tmp_path / "d.jsonl"), ("--decode", "beam", "--rerank", 1)
    commands = [
        ("generate", model, "--input", tmp_path / "in.jsonl", *rerank),
        ("chat", model, *rerank),
        ("simulate", model, "--dialogues", 1, *rerank),
        ("corpus", "label", moved, "--with", model, "--out", tmp_path / "l.jsonl"),
    ]
    assert all("--corpus" in cli(*command).err for command in commands)
    assert [cli(*command, "--corpus", moved).status for command in commands] == [0] * 4


def test_a_lone_text_is_never_read_letter_by_letter(hred, ncm, tmp_path):
    model, greedy = rejoinder.load_model(ncm), Decoding("greedy")
    expected = model.replies([["Any plans?"]], ["question"], greedy)
    assert (
        model.replies(["Any plans?"], "question", greedy)
        == model.replies("Any plans?", "question", greedy)
        == expected
    )
    (dialogue,) = rejoinder.simulate(
        ncm, None, SimulateSettings(turns=1, acts="question", reward="length"), openers="Hi there"
    )
    assert (dialogue["turns"][0]["text"], dialogue["turns"][1]["act"]) == ("Hi there", "question")
    assert list(rejoinder.audit(hred, "length")["weights"]) == ["length"]
    (scored,) = rejoinder.score(hred, {"context": "Hi", "reply": "Ho"}, "length")
    assert list(scored["terms"]) == ["length"]
    tuned = rejoinder.train(hred, tmp_path, TrainSettings("length", steps=1, prompts=2), rewards="repetition")
    assert list(tuned.card.job["terms"]) == ["length", "repetition"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.reply("Hi", decoding=Decoding("bean")), "decode = 'bean'"),
        (lambda m: m.reply("Hi", decoding=Decoding(temperature=-1)), "temperature"),
        (lambda m: m.reply("Hi", decoding=Decoding("greedy", top_k=3)), "--top-k"),
        (lambda m: m.reply("Hi", decoding="beam"), "decoding is 'beam'"),
        (lambda m: m.reply(["Hi", 3]), "history is"),
        (lambda m: m.reply("Hi", seed=-1), "seed"),
        (lambda m: m.replies(["a", "b", "c"], [None, None]), "2 acts for 3"),
        (lambda m: rejoinder.train(m, "x", {"steps": 1}), "settings is"),
        (lambda m: rejoinder.train(m, "x", BRIEF, rewards=[len]), "rewards is"),
        (lambda m: rejoinder.train(m, "x", BRIEF, rewards=Term("a", "1", len)), "A reward is"),
        (lambda m: rejoinder.train(m, "x", BRIEF, reward="length"), "reward"),
        (lambda m: rejoinder.evaluate(None), "models is"),
        (lambda m: rejoinder.simulate(m, 3), "partner is"),
        (lambda m: rejoinder.run(sead=1), "Did you mean 'seed'"),
        (lambda m: rejoinder.load_model(7), "directory is 7"),
    ],
)
def test_a_mistake_in_python_is_named(hred, call, message):
    with pytest.raises(RejoinderError, match=message):
        call(rejoinder.load_model(hred))


def test_reranking_works_from_python(hred):
    assert rejoinder.load_model(hred).reply("Any plans?", decoding=Decoding("beam", rerank=1))


def test_edits_to_a_loaded_models_weights_are_honoured(hred, tmp_path):
    model, measure = rejoinder.load_model(hred), rejoinder.EvaluateSettings(measure="perplexity", pairs=50)
    before = rejoinder.evaluate(model, measure)["models"][0]["perplexity"]
    rejoinder.train(model, tmp_path / "t", still := BRIEF.changed(learning_rate=1e-12))
    with torch.no_grad():
        model.policy.readout.weight.zero_()
    assert rejoinder.evaluate(model, measure)["models"][0]["perplexity"] > 1.5 * before
    with pytest.raises(RejoinderError, match="model was"):
        rejoinder.train(model, tmp_path / "t", still, reuse=True)
    tuned = rejoinder.train(model, tmp_path / "u", still)
    assert tuned.policy.readout.weight.abs().max() < 1e-6 > tuned.supervised().readout.weight.abs().max()
    assert not model.policy.readout.weight.any()


def test_long_lines_come_in_smaller_batches(hred):
    lines = [{"context": ["word " * 500] * 8}] * 200
    sizes = [len(batch) for batch in requests.read_requests(lines, rejoinder.load_model(hred))]
    assert sum(sizes) == 200 and max(sizes) * 8 * 2500 < 1.1 * requests.BATCH_CHARACTERS
