"""N steps equal k steps, an interruption, and N - k more, bit for bit."""

import os
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rejoinder
from rejoinder import PretrainSettings, RejoinderError, TrainSettings
from rejoinder.errors import Interrupted
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer
from rejoinder.trainers.supervised import SupervisedTrainer

pytestmark = pytest.mark.usefixtures("cpu_only")
EVERYTHING = {
    "dialogue": TrainSettings(
        ("discriminator", "reuse", "ease-of-answering(standardise=true)"),
        **{
            "env": "dialogue",
            "algorithm": "ppo",
            "kl_target": 0.5,
            "own_prompts": 0.5,
            "mixer": 3,
            "first_turns": 1,
        },
    ),
    "token": TrainSettings(("implicit-discriminator",), completions=2, sampler_refresh=4, max_tokens=6),
}


def signal_at(monkeypatch, trainer, *steps):
    def update(self, step, update=trainer.update):
        if step in steps:
            os.kill(os.getpid(), signal.SIGTERM if step % 2 else signal.SIGINT)
        return update(self, step)

    monkeypatch.setattr(trainer, "update", update)


def check(job, trainer, tag, tmp_path, monkeypatch):
    whole = job(tmp_path / "whole", 0)
    signal_at(monkeypatch, trainer, 2, 9)
    for step in (3, 10):
        with pytest.raises(Interrupted, match=f"step {step}"):
            job(tmp_path / "parts", 0)
    with pytest.raises(RejoinderError, match=r"interrupted run with other settings.*seed was 0, now 1"):
        job(tmp_path / "parts", 1)
    assert job(tmp_path / "parts", 0).card.files == whole.card.files
    assert not (tmp_path / "parts" / "checkpoint.safetensors").exists()
    events = EventAccumulator(str(tmp_path / "parts"))
    events.Reload()
    assert [event.step for event in events.Scalars(tag)] == list(range(1, 13))


def test_pretraining_resumes_exactly(tmp_path, monkeypatch):
    settings = PretrainSettings(width=64, embedding=16, steps=12, batch_tokens=200, max_tokens=5)

    def job(out, seed):
        return rejoinder.pretrain("starter", out, settings.changed(seed=seed))

    check(job, SupervisedTrainer, "loss/supervised", tmp_path, monkeypatch)


@pytest.mark.parametrize("name", EVERYTHING)
def test_policy_gradient_resumes_exactly(ncm, name, tmp_path, monkeypatch):
    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 40)
    settings = EVERYTHING[name].changed(steps=12, prompts=4, discriminator_batch=8, on_collapse="continue")

    def job(out, seed):
        return rejoinder.train(ncm, out, settings.changed(seed=seed))

    check(job, PolicyGradientTrainer, "loss/policy", tmp_path, monkeypatch)
