"""A user's policy, with a vocabulary of its own, goes through every job by public names alone."""

import shutil

import pytest
import torch
from torch import nn

import rejoinder
from rejoinder import (
    Policy,
    PretrainSettings,
    RejoinderError,
    State,
    Term,
    TextReward,
    TrainSettings,
    Vocabulary,
)


class Letters(Vocabulary):
    def __len__(self):
        return 4 + 95

    def ids_of(self, text):
        return [ord(letter) - 28 if " " <= letter <= "~" else 1 for letter in text]

    def text_of(self, ids):
        return "".join(chr(index + 28) for index in ids if index > 3)


class Speller(Policy):
    def __init__(self, words, labels):
        super().__init__(Letters(), labels, max_tokens=12)
        self.letters, self.acts = nn.Embedding(99, 16), nn.Embedding(len(labels) + 1, 16)
        self.cell, self.logits = nn.GRUCell(16, 16), nn.Linear(16, 99)

    def start(self, context):
        return State(hidden=self.letters(context.last().tokens[:, 0]) + self.acts(context.label + 1))

    def step(self, state, token):
        hidden = self.cell(self.letters(token), state["hidden"])
        return self.logits(hidden), State(hidden=hidden)


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    settings = PretrainSettings(steps=10, batch_tokens=500, micro_batches=2)
    return rejoinder.pretrain("starter", tmp_path_factory.mktemp("own") / "m", settings, policy=Speller)


def test_it_is_stored_without_code_and_opens_with_its_class(speller, cli):
    again = rejoinder.load_model(speller.directory, policy=Speller)
    assert again.reply("Hi", seed=0) == speller.reply("Hi", seed=0)
    assert "policy=TheClass" in cli("chat", speller.directory).err
    with pytest.raises(RejoinderError, match="--width would do nothing"):
        rejoinder.pretrain("starter", "unused", PretrainSettings(width=8), policy=Speller)


@pytest.mark.parametrize("env", ["token", "dialogue"])
def test_word_rewards_and_discriminators_tune_it(speller, tmp_path, env):
    seen = []
    spy = Term("spy", 0, TextReward(lambda history, reply: seen.append((history, reply))))
    rewards = ("discriminator", "coherence(backward=0)", "reuse", "overuse", "turn-repetition", "length")
    settings = TrainSettings(rewards, env=env, steps=2, prompts=3, discriminator_batch=4, algorithm="ppo")
    tuned = rejoinder.train(speller, tmp_path / "t", settings.changed(on_collapse="continue"), rewards=spy)
    assert not torch.equal(tuned.policy.logits.weight, speller.policy.logits.weight)
    train = rejoinder.load_corpus("starter").splits["train"]
    assert any(history[-1] in set(train.texts(train.replies())) for history, _ in seen[-30:])
    assert max(len(reply) for _, reply in seen[-10:]) <= 12
    rejoinder.write_report(tuned.directory, tmp_path / "r.html")


def test_it_is_measured_in_words_beside_a_built_in_model(speller, ncm):
    settings = rejoinder.EvaluateSettings(pairs=30, openers=5, runs=1, beam=2)
    results = rejoinder.evaluate([ncm, speller], settings)
    theirs, own = results["models"]
    assert own.keys() >= {"control_sampled", "turns_strict", "context_match_beam"}
    # A letter costs over a nat, and a word has several.
    assert own["perplexity"] > 30 * theirs["perplexity"] and "perplexity" not in own["p_values"]
    assert len(rejoinder.audit(speller, "length")["kinds"]) == 13


def test_training_needs_no_corpus(tmp_path):
    (corpus := tmp_path / "c.txt").write_text(
        "".join(f"ask {i}\nsay {i} please\n\nask {i} now\nno {i}\n\n" for i in range(30))
    )
    model = rejoinder.pretrain(corpus, tmp_path / "m", PretrainSettings(width=16, steps=60, max_tokens=5))
    corpus.unlink()
    (tmp_path / "p.txt").write_text("Ask 1\nask 2 NOW\n")
    heard, settings = (
        set(),
        TrainSettings(prompts_file=str(tmp_path / "p.txt"), steps=30, prompts=8, learning_rate=0.02),
    )
    polite = Term(
        "polite", 1, TextReward(lambda history, reply: heard.update(history) or float("please" in reply))
    )
    with pytest.raises(RejoinderError, match="no longer there"):
        rejoinder.train(model, tmp_path / "t", settings, rewards=polite)
    shutil.rmtree(tmp_path / "t", ignore_errors=True)
    settings = settings.changed(supervised=0, on_collapse="continue")
    tuned = rejoinder.train(model, tmp_path / "t", settings, rewards=polite)
    before, after = (
        sum("please" in r for r, _ in m.replies(["ask 2 now"] * 100, seed=0)) for m in (model, tuned)
    )
    assert heard == {"Ask 1", "ask 2 NOW"} and after > max(85, before + 10)
