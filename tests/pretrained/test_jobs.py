"""hf:NAME through every command."""

import json
import os
import signal
import subprocess
import sys

import gymnasium
import pytest
import torch

import rejoinder
from rejoinder import Decoding, PretrainSettings, Term, TextReward, TrainSettings
from rejoinder.errors import Interrupted
from rejoinder.runtime.board import read_curves
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

BRIEF = TrainSettings(("length",), steps=2, prompts=2, supervised_tokens=40, on_collapse="continue")
WORD_REWARDS = (
    *("discriminator", "implicit-discriminator", "classifier", "mutual-information", "coherence", "length"),
    *(
        "ease-of-answering",
        "information-flow",
        "stock-phrases",
        "repetition",
        "turn-repetition",
        "reuse",
        "overuse",
    ),
)


@pytest.fixture(autouse=True)
def brief_reviews(monkeypatch):
    monkeypatch.setattr(sys.modules[rejoinder.train.__module__], "REFERENCES", 8)


def test_a_stored_model_holds_the_adapter_and_names_its_base(adapted, bases):
    model = rejoinder.load_model(adapted)
    assert f"hf:{model.card.base.name}" == bases["llama"] and len(model.labels) == 4
    assert all("lora_" in name or name == "label_prior" for name in model.policy.state_dict())
    losses = list(read_curves(adapted)["validation/loss"].values())
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": WORD_REWARDS, "discriminator_batch": 4},
        {
            "reward": WORD_REWARDS,
            "env": "dialogue",
            "algorithm": "ppo",
            "own_prompts": 0.5,
            "micro_batches": 2,
        },
        {"algorithm": "reinforce", "completions": 2, "mixer": 2, "sampler_refresh": 2},
    ],
    ids=["token", "dialogue", "completions"],
)
def test_every_reward_and_algorithm_trains_it_from_a_kl_of_zero(adapted, tmp_path, settings):
    tuned = rejoinder.train(
        adapted, tmp_path, BRIEF.changed(**settings, precision="float32", learning_rate=0.01)
    )
    first, second = read_curves(tmp_path)["policy/kl"].values()
    assert first < 1e-5 < second
    assert tuned.fingerprint() != rejoinder.load_model(adapted).fingerprint()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_a_published_model_learns_a_reward_without_a_corpus(bases, tmp_path, kind):
    (tmp_path / "p.txt").write_text("Hello\nHow are you?\n")
    letters = Term(
        "letters",
        1,
        TextReward(lambda history, reply: sum(map(str.isalpha, reply.encode("ascii", "ignore").decode()))),
    )
    settings = TrainSettings(
        steps=25, prompts=4, samples=8, supervised=0, kl=0, learning_rate=0.02, max_tokens=3
    )
    settings = settings.changed(prompts_file=str(tmp_path / "p.txt"), on_collapse="continue")
    rejoinder.train(bases[kind], tmp_path / "t", settings, rewards=letters)
    first, *_, last = read_curves(tmp_path / "t")["validation/reward"].values()
    assert last > first + 1


def test_training_resumes_exactly(adapted, tmp_path, monkeypatch, cpu_only):
    settings = BRIEF.changed(steps=4, reward=("length", "reuse"), env="dialogue", turns=2)
    whole = rejoinder.train(adapted, tmp_path / "whole", settings)

    def update(self, step, update=PolicyGradientTrainer.update):
        if step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return update(self, step)

    monkeypatch.setattr(PolicyGradientTrainer, "update", update)
    with pytest.raises(Interrupted):
        rejoinder.train(adapted, tmp_path / "parts", settings)
    assert rejoinder.train(adapted, tmp_path / "parts", settings).card.files == whole.card.files


def test_two_ranks_make_the_same_update_as_one(adapted, tmp_path, cpu_only):
    command = f"train {adapted} --reward length --steps 2 --prompts 4 --supervised-tokens 60"
    command += " --precision float32 --on-collapse continue"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run(
        [*torchrun, "-m", "rejoinder", *command.split(), "--out", tmp_path / "two"],
        check=True,
        capture_output=True,
    )
    rejoinder.train(
        adapted, tmp_path / "one", BRIEF.changed(prompts=4, supervised_tokens=60, precision="float32")
    )
    one, two = (read_curves(tmp_path / name) for name in ("one", "two"))
    for tag in ("reward/total", "loss/supervised", "policy/kl"):
        assert two[tag] == pytest.approx(one[tag], rel=1e-2, abs=1e-5)


def test_the_commands_take_a_published_model(cli, bases, hred, tmp_path):
    name, short = bases["gpt2"], ("--max-tokens", 4)
    (tmp_path / "in.jsonl").write_text('{"context": ["Hi"], "reply": "Hello there"}')
    assert cli("chat", name, *short, stdin="Hello\n").out.startswith("bot: ")
    assert (
        cli("generate", name, "--input", tmp_path / "in.jsonl", *short, "--out", tmp_path / "o.jsonl").status
        == 0
    )
    assert (
        json.loads(cli("score", name, "--input", tmp_path / "in.jsonl", "--reward", "length(target=4)").out)[
            "reward"
        ]
        == 0.5
    )
    for pair in ((name,), (hred, bases["llama"], "--partner-prompt", "Be brief.")):
        assert (
            json.loads(cli("simulate", *pair, "--dialogues", 2, "--turns", 2, *short, "--json").out)[
                "dialogues"
            ]
            == 2
        )
    assert "Give one with --corpus" in cli("evaluate", name).err
    assert "Mean" in cli("audit", name, "--corpus", "starter", "--reward", "length").out
    out = cli("evaluate", hred, name, "--pairs", 20, "--openers", 3, "--runs", 1, "--beam", 2, *short).out
    assert "per word of our tokeniser" in out and "not tested for gpt2" in out
    env = gymnasium.make(
        "rejoinder/Dialogue-v0", model=name, corpus="starter", partner=bases["llama"], max_tokens=4
    )
    env.reset(seed=0)
    assert "length" in env.step(env.unwrapped.vocabulary.encode(["Yes"]).fit(4).tokens[0].numpy())[4]["terms"]


def test_a_recipe_a_sweep_and_a_report(cli, bases, tmp_path):
    changes = {
        "pretrained.init": bases["llama"],
        "pretrained.steps": 2,
        "pretrained.max_tokens": 4,
        "evaluate.pairs": 20,
    }
    changes |= {"tuned.steps": 2, "tuned.prompts": 2, "tuned.max_tokens": 4, "tuned.on_collapse": "continue"}
    results = rejoinder.run("controllable-lm", "starter", tmp_path / "run", changes=changes)
    assert [entry["stage"] for entry in results["models"]] == ["pretrained", "tuned"]
    assert (
        "LoRA of rank 32" in (page := (tmp_path / "run" / "report.html").read_text())
        and "Before tuning" in page
    )
    measuring = rejoinder.SweepSettings(rank_by=("perplexity",), pairs=10, jobs=1)
    found = rejoinder.sweep(
        bases["llama"], tmp_path / "s", BRIEF.changed(max_tokens=4), measuring, corpus="starter"
    )
    assert found["mixtures"][0]["trials"][0]["status"] != "failed"


@pytest.mark.parametrize(
    ("kind", "rank", "adapter"),
    [("llama", 4, False), ("llama", 4, True), ("gpt2", 4, False), ("gpt2", 0, False)],
)
def test_an_export_gives_the_same_greedy_replies_by_its_own_cards_code(
    cli, bases, tmp_path, kind, rank, adapter, capsys
):
    settings = PretrainSettings(steps=6, batch_tokens=200, learning_rate=0.02, max_tokens=8, lora_rank=rank)
    model = rejoinder.pretrain("starter", tmp_path / "m", settings, init=bases[kind], device="cpu")
    assert cli("export", model.directory, "--out", tmp_path / "x", *["--adapter"] * adapter).status == 0
    card = (tmp_path / "x" / "README.md").read_text()
    code = "\n".join(line[4:] for line in card.partition("greedy reply:")[2].splitlines())
    for label in (*model.labels[:2], None):
        asked = code.replace(f", label='{model.labels[0]}'", f", label='{label}'" if label else "")
        exec(asked, {"FOLDER": str(tmp_path / "x")})
        assert capsys.readouterr().out[:-1] == model.reply(
            "Any plans for tonight?", label, Decoding("greedy")
        )
    assert not any(path.suffix in (".bin", ".pt", ".py") for path in (tmp_path / "x").iterdir())


def test_an_export_replaces_only_an_export(cli, adapted, hred, tmp_path):
    assert "was not made from hf:NAME" in cli("export", hred, "--out", tmp_path).err
    assert "holds other files" in cli("export", adapted, "--out", adapted, "--overwrite").err
    assert cli("export", adapted, "--out", tmp_path).status == 0
    assert "--overwrite" in cli("export", adapted, "--out", tmp_path).err
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("export", adapted, "--out", tmp_path, "--adapter", "--overwrite").status == 0
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "model.safetensors").exists()


def test_options_that_do_not_apply_are_refused(cli, adapted, bases, tmp_path):
    for options in (f"--init {bases['llama']} --width 8", "--lora-rank 4", f"--init {adapted} --lora-rank 8"):
        assert "would do nothing" in cli("pretrain", *options.split(), "--out", tmp_path).err
    assert "word-level" in cli("chat", adapted, "--shortlist", 5, stdin="Hi\n").err


@pytest.mark.skipif(
    os.environ.get("REJOINDER_TEST_DOWNLOADS") != "1", reason="REJOINDER_TEST_DOWNLOADS is not 1"
)
def test_a_real_model_answers_and_trains(tmp_path):
    model = rejoinder.load_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    assert model.policy.base.is_fast
    assert "Paris" in model.reply(
        "What is the capital of France?", decoding=Decoding("greedy", max_tokens=12)
    )
    (tmp_path / "p.txt").write_text("Any plans?\n")
    settings = TrainSettings(
        ("length",), steps=1, prompts=1, supervised=0, max_tokens=4, prompts_file=str(tmp_path / "p.txt")
    )
    tuned = rejoinder.train(model, tmp_path / "t", settings.changed(reward="reuse", entropy=0.1))
    assert any(
        not torch.equal(*pair)
        for pair in zip(tuned.policy.parameters(), model.policy.parameters(), strict=True)
    )
