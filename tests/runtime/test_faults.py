"""Full disks, signals, damaged files and second writers, as they reach a user."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import pytest

import rejoinder
from rejoinder import RejoinderError
from rejoinder.runtime.board import Board, read_curves
from rejoinder.runtime.files import write_json
from rejoinder.runtime.outputs import new_file
from rejoinder.storage.helpers import backward_model
from rejoinder.storage.provenance import ModelCorpus
from rejoinder.trainers.supervised import SupervisedTrainer

PRETRAIN = ["pretrain", "--width", 16, "--embedding", 16, "--batch-tokens", 100, "--max-tokens", 4]


@contextmanager
def room_for(size):
    """As on a full disk, no file can grow beyond this."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        # Python would leave a cut-off .pyc of whatever it first imports meanwhile.
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.fixture
def interrupted(cli, tmp_path, monkeypatch):
    """A command that has left a checkpoint in tmp_path."""
    command = [*PRETRAIN, "--steps", 3, "--out", tmp_path]

    def update(self, step, update=SupervisedTrainer.update):
        signal.raise_signal(signal.SIGINT)
        return update(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(SupervisedTrainer, "update", update)
        assert cli(*command).status == 130
    return command


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_disk_too_full_for_the_log_is_named_and_the_run_goes_on_later(cli, interrupted, tmp_path):
    with room_for(200):
        result = cli(*interrupted)
    assert result.err.splitlines()[-1].startswith(f"Error: Cannot write {tmp_path}/events.out")
    assert "Resuming" in cli(*interrupted).err
    assert list(read_curves(tmp_path)["loss/supervised"]) == [1, 2, 3]


def test_a_model_survives_a_replacement_that_does_not_fit_the_disk(cli, hred, tmp_path):
    out = shutil.copytree(hred, tmp_path / "m")
    with room_for(20_000):
        result = cli(*PRETRAIN, "--steps", 1, "--max-words", 300, "--out", out, "--overwrite")
    assert "Cannot write" in result.err and ".safetensors" in result.err
    assert rejoinder.load_model(out).card == rejoinder.load_model(hred).card


def test_a_full_disk_in_simulate_gets_a_line_of_its_own(cli, hred, tmp_path):
    assert not cli("simulate", hred, "--turns", 2).status  # fills any cache
    with room_for(200):
        result = cli("simulate", hred, "--turns", 2, "--out", tmp_path / "d.jsonl")
    assert result.err.splitlines()[-1].startswith("Error: Cannot write")
    assert not list(tmp_path.iterdir())


def test_sigterm_outside_training_says_so_and_leaves_no_scratch_file(cli, hred, tmp_path):
    (plugin := tmp_path / "stop.py").write_text(
        "import signal\ndef stop(history):\n    signal.raise_signal(signal.SIGTERM)\n    return 'yes'\n"
    )
    # Ignored, so that without the command's own handler this test fails and the others still run.
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        result = cli("simulate", hred, f"{plugin}:stop", "--no-early-stop", "--out", tmp_path / "out" / "d")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (result.status, result.err.splitlines()[-1]) == (130, "Stopped.")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "job.json"])
def test_a_damaged_interrupted_run_is_named_and_overwrite_starts_again(cli, interrupted, tmp_path, name):
    truncate(tmp_path / name)
    assert f"{name} is damaged or truncated. Pass --overwrite" in cli(*interrupted).err
    assert not cli(*interrupted, "--overwrite").status


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_damaged_stage_is_never_reused_and_overwrite_makes_it_again(tmp_path, name, cpu_only):
    def stage(**options):
        settings = rejoinder.PretrainSettings(width=16, embedding=16, steps=1, max_tokens=4)
        return rejoinder.pretrain("starter", tmp_path, settings, reuse=True, **options).card

    first = stage()
    truncate(tmp_path / name)
    with pytest.raises(RejoinderError, match=f"{name} is damaged or missing. Pass --overwrite"):
        stage()
    assert stage(overwrite=True) == first


def test_a_damaged_helper_is_trained_again(hred, tmp_path, cpu_only):
    model = rejoinder.load_model(shutil.copytree(hred, tmp_path / "m", ignore=lambda *_: ["helpers"]))
    backward_model(ModelCorpus(model))
    [weights] = tmp_path.glob("m/helpers/*/weights.safetensors")
    whole = weights.read_bytes()
    truncate(weights)
    backward_model(ModelCorpus(model))
    assert weights.read_bytes() == whole


def test_a_runs_damaged_records_are_made_again(cli, tmp_path):
    (recipe := tmp_path / "brief.toml").write_text(
        'only = { width = 16, embedding = 16, steps = 1 }\nevaluate = { measure = "perplexity" }'
    )
    out = tmp_path / "run"
    first = json.loads(cli("run", recipe, "--out", out, "--json").out)
    truncate(out / "results.json")
    (out / "run.json").write_text("[]")
    assert json.loads(cli("run", recipe, "--out", out, "--json").out) == first


def test_of_two_commands_that_write_one_file_the_later_does_not_replace_the_earlier(tmp_path):
    with (
        pytest.raises(RejoinderError, match="already exists"),
        new_file(tmp_path / "d", False, bool) as handle,
    ):
        handle.write("later")
        (tmp_path / "d").write_text("earlier")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_only_a_dead_writers_scratch_file_is_cleared_away(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    scratch = [tmp_path / f".a[1].json.{pid}.partial" for pid in (dead.pid, os.getppid())]
    for path in scratch:
        path.touch()
    write_json(tmp_path / "a[1].json", 1)
    assert [path.exists() for path in scratch] == [False, True]


def test_a_run_resumed_where_the_clock_is_behind_shows_its_own_steps(tmp_path, monkeypatch):
    for now, first_step, value in ((time.time(), 0, 1.0), (time.time() - 3600, 2, 2.0)):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        board = Board(tmp_path, first_step)
        for step in range(first_step, 4):
            board.scalars({"loss": value}, step)
        board.close()
    assert read_curves(tmp_path)["loss"] == {0: 1, 1: 1, 2: 2, 3: 2}


def test_tensors_that_are_no_checkpoint_are_named(cli, interrupted, hred, tmp_path):
    shutil.copy(hred / "weights.safetensors", tmp_path / "checkpoint.safetensors")
    assert "checkpoint.safetensors is not a checkpoint of this job" in cli(*interrupted).err
