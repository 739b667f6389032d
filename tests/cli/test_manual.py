"""The manual's commands and code, run as written but for a few options that shrink them."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAIN = "--set steps=2 --set prompts=2 --set max_tokens=6"
SMALLER = {
    "run": "--set pretrained.steps=2 --set pretrained.width=16 --set tuned.steps=2 --set tuned.prompts=2"
    " --set evaluate.measure=perplexity --max-tokens 6",
    "pretrain": "--set steps=2 --set width=16 --set max_tokens=6",
    "train": TRAIN,
    "sweep": f"{TRAIN} --seeds 0 --rank-by perplexity --pairs 20",
    "evaluate": "--runs 1 --pairs 20 --openers 5",
}
IN_TASKS = {
    "run": "--set tuned.steps=2 --set tuned.prompts=2 --set evaluate.games=4 --max-tokens 4"
    + "".join(
        f" --set {stage}.{each}" for stage in ("pretrained", "stranger") for each in ("steps=2", "width=32")
    ),
    "evaluate": "--games 4",
    "simulate": "--seed 1",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


@pytest.fixture
def folder(finished_run, tmp_path, monkeypatch):
    """What the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 20)
    monkeypatch.setattr("rejoinder.trainers.game_guard.GAMES", 16)
    shutil.copytree(finished_run, "runs/demo")
    for name in ("pretrained", "polite", "sweep"):
        shutil.copytree(finished_run / "pretrained", f"runs/{name}")
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/polite.py", "polite.py")
    Path("replies.jsonl").write_text(json.dumps({"context": ["Any plans?"], "reply": "Not yet."}) + "\n")


def fill_in_sheets():
    heading, *rows = csv.reader(Path("sheet.csv").read_text(encoding="utf-8-sig").splitlines(keepends=True))
    for rater in "123":
        with Path(f"sheet-{rater}.csv").open("w", newline="", encoding="utf-8") as handle:
            csv.writer(handle).writerows([heading, *([*row[:-2], "1", "inform"] for row in rows)])


@pytest.mark.parametrize(
    "page", ["../README", "training", "rewards", "evaluation", "sweeps", "reports", "tensorboard", "tasks"]
)
def test_every_command_on_the_page_runs(cli, folder, page):
    lines = [
        line for block in blocks(f"docs/{page}.md", "sh") for line in block.replace("\\\n", "").splitlines()
    ]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rejoinder ")]
    # The demo run is there already, and runs on real corpora take minutes.
    commands = [
        words for words in commands if words[-1] != "runs/demo" and "dailydialog" not in " ".join(words)
    ]
    commands = [words for words in commands if page == "tasks" or "negotiation" not in words]
    assert commands
    if page == "rewards":
        shutil.rmtree("runs/polite")
    for words in commands:
        if words[:2] == ["ratings", "score"]:
            fill_in_sheets()
        if words[:2] == ["ratings", "export"]:
            words += ["--per-act", "2"]
        smaller = SMALLER | (IN_TASKS if page == "tasks" else {})
        result = cli(*words, *smaller.get(words[0], "").split(), stdin="Hello.\n")
        assert result.status == 0, (words, result.err)
    for code in blocks("docs/tasks.md", "python") if page == "tasks" else ():
        exec(code, {})


def test_the_python_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks("docs/python.md", "python")
    exec(code.replace("steps=50", "steps=3, width=16").replace("steps=5", "steps=1, prompts=2"), {})
    assert "'terms': {'length'" in capsys.readouterr().out
