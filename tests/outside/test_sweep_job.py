import json
import os
import shlex
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from rejoinder import RejoinderError, TrainSettings, train
from rejoinder.errors import Interrupted
from rejoinder.experiments import sweep_workers
from rejoinder.experiments.sweep import sweep
from rejoinder.runtime.board import read_curves
from rejoinder.settings.sweep import SweepSettings
from rejoinder.storage.model import read_card

pytestmark = pytest.mark.usefixtures("small_children")

BRIEF = TrainSettings(steps=4, prompts=4, samples=2, supervised_tokens=100, normalise=False)
MEASURES = SweepSettings(pairs=40, jobs=2)
CHEAP = replace(MEASURES, rank_by=("perplexity",))

# It cannot see its weight, so it goes by the name of the trial that its process runs.
FICKLE = """
import os, signal, sys

def fickle(history, reply):
    trial = " ".join(sys.argv)
    if "fickle=2," in trial:
        raise ValueError("<b>no</b>")
    if "fickle=3," in trial:
        os.kill(os.getpid(), signal.SIGKILL)
    return len(reply) / 100
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory, ncm, small_children):
    """Of three trials, one finishes, one raises and one is killed."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "fickle.py").write_text(FICKLE)
    model = shutil.copytree(ncm, folder / "a model", ignore=shutil.ignore_patterns("helpers"))
    training = replace(BRIEF, reward=(f"{folder / 'fickle.py'}:fickle=2,3,1", "classifier=0.5"), seed=3)
    return model, folder / "out", training, sweep(model, folder / "out", training, MEASURES)


def test_failed_trials_are_explained_and_never_chosen(swept):
    _, out, _, results = swept
    finished, raised, killed = (mixture["trials"][0] for mixture in results["mixtures"])
    assert (finished["status"], raised["status"], killed["status"]) == ("finished", "failed", "failed")
    assert "ValueError: <b>no</b>" in raised["cause"] and "signal 9" in killed["cause"]
    assert results["chosen"]["model"] == finished["name"] == "fickle=1,seed=3"
    measured = json.loads((out / finished["name"] / "evaluation.json").read_text())
    assert measured["split"] == "validation"
    assert finished["figures"]["control_any"] == measured["models"][0]["control_any"]
    page = (out / "report.html").read_text()
    assert 'class="front"' in page and "&lt;b&gt;no" in page and "<b>no" not in page


def test_helpers_are_trained_once_and_the_model_is_only_read(swept):
    model, out, _, _ = swept
    helpers = sorted(path.parent.relative_to(out) for path in out.rglob("helper.json"))
    assert [str(path).rpartition("-")[0] for path in helpers] == [
        f"helpers/{name}" for name in ("classifier", "judge", "ranker")
    ]
    assert not (model / "helpers").exists()
    assert not any(
        "classifier-" in log.read_text() or "judge:" in log.read_text() for log in out.glob("logs/*")
    )


def test_the_printed_command_repeats_the_chosen_trial(swept, cli, tmp_path, monkeypatch, request):
    model, out, _, results = swept
    words = shlex.split(results["chosen"]["command"])
    words[words.index(str(model))] = str(out / "start")  # the same weights, with the helpers beside them
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as a trial has, since sums round differently on more
    assert cli(*words[1:]).status == 0
    again, trial = read_card(tmp_path / "runs/chosen"), read_card(out / results["chosen"]["model"])
    assert (again.job, again.files) == (trial.job, trial.files)


def test_a_repeat_trains_nothing_and_other_settings_are_refused(swept, tmp_path, monkeypatch):
    model, original, training, results = swept
    out = shutil.copytree(original, tmp_path / "moved")
    monkeypatch.setattr(sweep_workers, "_start", None)
    healthy = replace(training, reward=(training.reward[0].replace("2,3,1", "1,1e0,1.0"), training.reward[1]))
    with pytest.raises(RejoinderError, match="weight was swept, now 1"):
        sweep(model, out, healthy, MEASURES)
    with pytest.raises(RejoinderError, match="steps was 4, now 5"):
        sweep(model, out, replace(training, steps=5), MEASURES)
    for name in ("fickle=2,seed=3", "fickle=3,seed=3"):
        shutil.copytree(out / "fickle=1,seed=3", out / name, dirs_exist_ok=True)
        card = json.loads((out / name / "model.json").read_text())
        (out / name / "model.json").write_text(json.dumps(card | {"collapse": "distinct-2 fell"}))
    again = sweep(model, out, training, MEASURES)
    assert again["chosen"] == results["chosen"]
    assert [m["trials"][0]["status"] for m in again["mixtures"]] == ["finished", "collapsed", "collapsed"]


def test_a_signal_saves_the_trials_and_a_repeat_resumes_them(hred, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, pathlib, stat, time\n"
        f"folder = pathlib.Path({str(tmp_path)!r})\n"
        "def slow(history, reply):\n"
        "    if not (folder / 'begun').exists():\n"
        "        (folder / 'begun').write_text(str(stat.S_ISFIFO(os.fstat(0).st_mode)))\n"
        "        time.sleep(1.5)\n"
        "    return len(reply) / 100\n"
    )
    training, out = replace(BRIEF, reward=(f"{tmp_path / 'slow.py'}:slow",), steps=12), tmp_path / "out"
    over = threading.Event()

    def interrupt():
        while not over.is_set():
            if (tmp_path / "begun").exists():
                return os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.02)

    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(Interrupted):
            sweep(hred, out, training, replace(CHEAP, seeds=(0, 1), jobs=1))
    finally:
        over.set()
    assert (out / "seed=0" / "checkpoint.safetensors").exists() and not (out / "seed=1").exists()
    assert (tmp_path / "begun").read_text() == "False"  # on Windows, imports hang on a pipe being read
    assert sweep(hred, out, training, CHEAP)["chosen"]["model"] == "seed=0"
    assert "Resuming seed=0" in (out / "logs" / "seed=0.log").read_text()
    assert list(read_curves(out / "seed=0")["reward/total"]) == list(range(1, 13))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rank-by", "reward"], "Unknown figure to rank by 'reward'"),
        (["--rank-by", "control_any"], "needs a model that takes labels"),
        (["--reward", "classifier=1,2"], "needs a model that takes labels"),
        (["--set", "jobs=0"], "Setting jobs = 0"),
        (["--set", "split=test"], "Unknown setting 'split'"),
        (["--env", "dialogue", "--partner", "nobody"], "nobody is not a model"),
    ],
)
def test_mistakes_are_found_before_anything_is_written(cli, hred, tmp_path, options, message):
    result = cli("sweep", hred, "--reward", "length=1,2", *options, "--out", tmp_path / "out")
    assert result.status == 1 and message in result.err
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_things_is_left_alone(cli, hred, tmp_path):
    (tmp_path / "start").write_text("mine")
    result = cli("sweep", hred, "--reward", "length=1,2", "--out", tmp_path, "--overwrite")
    assert "holds other files" in result.err and (tmp_path / "start").read_text() == "mine"


def test_more_weights_extend_a_sweep_and_only_overwrite_deletes_trials(hred, tmp_path, monkeypatch):
    def stop(*_):
        raise Interrupted

    def begin(reward, **options):
        with pytest.raises(Interrupted):
            sweep(hred, tmp_path, replace(BRIEF, reward=(reward,)), CHEAP, **options)

    monkeypatch.setattr(sys.modules[sweep.__module__], "run_trials", stop)
    begin("length=1,2")
    trial, notes = tmp_path / "length=1,seed=0", tmp_path / "notes"
    train(tmp_path / "start", trial, replace(BRIEF, steps=1, reward=("length=1",)))
    theirs = train(hred, tmp_path / "mine,seed=0", replace(BRIEF, steps=1, reward=("length=2",))).directory
    notes = [
        notes / "a.txt",
        tmp_path / "lr=1,seed=3" / "a.txt",
        tmp_path / "logs" / "a.log",
        trial / "a.txt",
    ]
    for path in notes:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    begin("length=1,2,3")
    with pytest.raises(RejoinderError, match="--overwrite"):
        begin("length(target=3)=1,2")
    assert trial.exists()
    begin("length(target=3)=1,2", overwrite=True)
    assert all(path.exists() for path in [*notes, theirs / "weights.safetensors"])
    assert [path.name for path in trial.iterdir()] == ["a.txt"]


def test_a_trial_that_cannot_start_does_not_hang_the_rest(hred, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("too many processes")

    monkeypatch.setattr(sweep_workers, "_start", refuse)
    with pytest.raises((OSError, RejoinderError), match="too many processes"):
        sweep(
            hred, tmp_path / "out", replace(BRIEF, reward=("length",)), replace(CHEAP, seeds=(0, 1), jobs=1)
        )


def test_each_gpu_gets_a_seat(monkeypatch):
    monkeypatch.setattr(sweep_workers, "choose_device", lambda _: sweep_workers.torch.device("cuda"))
    monkeypatch.setattr(sweep_workers.torch.cuda, "device_count", lambda: 2)
    assert sweep_workers.seats("auto", None) == ["cuda:0", "cuda:1"]
    assert sweep_workers.seats("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert sweep_workers.seats("cuda:1", 2) == ["cuda:1", "cuda:1"]
