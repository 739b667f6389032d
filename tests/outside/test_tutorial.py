import re
import runpy
import shlex
from pathlib import Path

from rejoinder.runtime.board import read_curves

TUTORIAL = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
BRIEF = "--set steps=3 --set prompts=4"
SMALLER = {
    "pretrain": "--set steps=40 --set width=32 --set embedding=32 --set max_tokens=16",
    "train": BRIEF,
    "evaluate": "--runs 1 --pairs 40 --openers 10",
    "sweep": f"{BRIEF} --pairs 40",
}


def test_every_step_works_in_an_empty_folder(cli, tmp_path, monkeypatch, capsys, small_children):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL, re.S):
        if language == "python":
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        for program, *words in map(shlex.split, block.replace("\\\n", "").splitlines()):
            if program == "python":
                runpy.run_path(words[0])
            elif program == "tensorboard":
                assert "reward_raw/polite" in read_curves(Path(words[-1], "polite"))
            else:
                result = cli(*words, *SMALLER.get(words[0], "").split(), stdin="Hello.\n/quit\n")
                assert result.status == 0, (words, result.err)
                printed[words[0]] = result.out
    assert "reward/polite ↑†" in printed["sweep"] and "Nothing won" in printed["sweep"]  # in three steps
    assert "Before tuning" in Path("report.html").read_text() and Path("runs/sweep/report.html").exists()
    assert capsys.readouterr().out.strip(), "use.py printed no reply"
