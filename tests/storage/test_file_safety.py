"""A command replaces only what rejoinder wrote for that purpose, with or without --overwrite."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import rejoinder
from rejoinder import PretrainSettings, RejoinderError, TrainSettings
from rejoinder.errors import Interrupted
from rejoinder.runtime.board import read_curves
from rejoinder.trainers.supervised import SupervisedTrainer

BRIEF = PretrainSettings(width=16, embedding=16, steps=3, max_tokens=4)
WRITERS = {
    "generate": "generate m --input in.jsonl",
    "score": "score m --input in.jsonl --reward length",
    "simulate": "simulate m --dialogues 1 --turns 1",
    "convert": "corpus convert data",
    "label": "corpus label data --with m",
    "report": "report m",
    "ratings": "ratings export m --per-act 1",
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "data").mkdir()
    turns = [[{"text": f"ask {i}", "act": "a"}, {"text": f"say {i}", "act": "ab"[i % 2]}] for i in range(80)]
    lines = (json.dumps({"id": str(i), "turns": each}) + "\n" for i, each in enumerate(turns))
    (folder / "data" / "c.jsonl").write_text("".join(lines))
    (folder / "in.jsonl").write_text('{"context": ["hi"], "reply": "ho", "reward": 1, "terms": {}}\n')
    (folder / "thesis.txt").write_text("Chapter 1")
    rejoinder.pretrain(folder / "data", folder / "m", BRIEF)
    return folder


@pytest.mark.parametrize("name", WRITERS)
def test_out_replaces_only_this_commands_own_output(cli, home, name, monkeypatch):
    monkeypatch.chdir(home)
    command, own = WRITERS[name].split(), f"{name}.{'csv' if name == 'ratings' else 'out'}"
    assert [cli(*command, "--out", own, "--overwrite").status for _ in range(2)] == [0, 0]
    (home / f"{name}.link").symlink_to("in.jsonl")
    before = contents(home)
    targets = ["in.jsonl", f"{name}.link", "data/c.jsonl", "data/new.jsonl", "thesis.txt", *contents("m")]
    for target in (target for target in targets if "helpers" not in str(target)):
        result = cli(*command, "--out", target, "--overwrite")
        assert result.status == 1 and str(target) in result.err, target
    assert contents(home) == before


def test_a_sheet_that_somebody_has_filled_in_is_kept(cli, home, tmp_path):
    command = ("ratings", "export", home / "m", "--per-act", 1, "--out", tmp_path / "s.csv", "--overwrite")
    assert cli(*command).status == 0
    (tmp_path / "s.csv").write_bytes(filled := (tmp_path / "s.csv").read_bytes().replace(b",,\r", b",2,\r"))
    assert cli(*command).status == 1 and (tmp_path / "s.csv").read_bytes() == filled


@pytest.mark.parametrize(
    "record", ['{"format": 1, "job": {"command": "train"}, "recipe": "soup"}', "[1, 2]", ""]
)
@pytest.mark.parametrize("name", ["model.json", "run.json", "job.json", "sweep.json"])
def test_a_strangers_folder_is_left_alone_whatever_its_files_are_called(cli, home, tmp_path, name, record):
    (tmp_path / name).write_text(record)
    (tmp_path / "events.out.tfevents.1700000000.laptop").write_text("theirs")
    before, tune = contents(tmp_path), f"{home}/m --reward length"
    for command in ("run", "pretrain", f"train {tune}", f"sweep {tune}=1,2"):
        assert "holds other files" in cli(*command.split(), "--out", tmp_path, "--overwrite").err
    assert contents(tmp_path) == before


def test_a_folder_of_one_kind_is_not_taken_for_another(cli, home, finished_run):
    assert "holds other files" in cli("run", "--out", home / "m", "--overwrite").err
    assert "holds other files" in cli("pretrain", "--out", finished_run, "--overwrite").err


def test_nothing_is_written_inside_the_corpus(cli, home, monkeypatch):
    monkeypatch.chdir(home / "data")
    tune = "../m --reward length"
    for command in (
        "run --corpus .",
        "pretrain --corpus . --out x",
        f"train {tune} --out x",
        f"sweep {tune}=1,2 --out x",
    ):
        assert "inside the corpus" in cli(*command.split()).err
    assert os.listdir() == ["c.jsonl"]  # noqa: PTH208


def test_an_interrupted_overwrite_keeps_the_finished_models_curves(home, tmp_path, monkeypatch):
    out = shutil.copytree(home / "m", tmp_path / "m", ignore=lambda *_: ["helpers"])
    theirs = [out / "events.out.tfevents.1700000000.laptop", out / "projector" / "notes.txt"]
    for path in theirs:
        path.write_text("mine")
    before = contents(out)

    def update(self, step, update=SupervisedTrainer.update):
        if step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return update(self, step)

    monkeypatch.setattr(SupervisedTrainer, "update", update)
    with pytest.raises(Interrupted):
        rejoinder.pretrain(home / "data", out, BRIEF.changed(steps=5), overwrite=True)
    assert contents(out).items() >= before.items() and list(read_curves(out)["loss/supervised"]) == [1, 2, 3]
    rejoinder.pretrain(home / "data", out, BRIEF.changed(steps=5), overwrite=True)
    assert list(read_curves(out)["loss/supervised"]) == [1, 2, 3, 4, 5]
    assert [path.read_text() for path in theirs] == ["mine"] * 2 and not (out / ".unfinished").exists()


def test_a_tilde_means_home_in_python_toml_and_options(cli, home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    (home / "list.txt").write_text("say 1\n")
    (home / "t.toml").write_text(
        'reward = "stock-phrases(file=~/list.txt)"\nprompts-file = "~/list.txt"\nsteps = 1\nprompts = 2'
    )
    (home / "r.toml").write_text('only = { width = 16, steps = 1 }\nevaluate = { measure = "perplexity" }')
    rejoinder.pretrain("~/data", "~/p", BRIEF)
    rejoinder.train(
        "~/p", "~/t", TrainSettings(("length",), steps=1, env="dialogue", partner="~/m", prompts=2)
    )
    rejoinder.run("~/r.toml", "~/data", "~/r")
    rejoinder.write_report("~/t", "~/page.html")
    assert len(list(rejoinder.score("~/m", "~/in.jsonl", "length"))) == 1
    assert cli("train", "~/m", "--config=~/t.toml", "--out=~/u").status == 0
    assert all((home / name).exists() for name in ("p", "t", "r", "page.html", "u")) and not list(
        tmp_path.iterdir()
    )
    with pytest.raises(RejoinderError, match=f"{home}/none.vec"):
        rejoinder.evaluate("~/m", rejoinder.EvaluateSettings(vectors="~/none.vec"))
