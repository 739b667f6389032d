"""Users' own figures, seeds, and tables for a paper."""

import csv
import json
import re
import statistics

import pytest

import rejoinder
from rejoinder import EvaluateSettings, Term, TextReward, TrainSettings
from rejoinder.evaluation.tables import exported
from rejoinder.runtime.board import read_curves

BRIEF = ("--steps", 2, "--prompts", 2, "--supervised-tokens", 50, "--on-collapse", "continue")
MEASURE = ("--measure", "perplexity", "--pairs", 60)


@pytest.fixture(autouse=True)
def brief_reviews(monkeypatch):
    monkeypatch.setattr("rejoinder.jobs.train.REFERENCES", 20)


def test_any_reward_is_a_figure_with_an_interval_and_a_test(hred, ncm):
    seen = []
    asks = TextReward(
        lambda history, reply: seen.append(reply) or (reply.endswith("?") if len(reply) > 9 else None)
    )
    settings = EvaluateSettings(measure="perplexity", pairs=80, runs=2, reward="length")
    first, second = rejoinder.evaluate([hred, ncm], settings, rewards=Term("asks", 0, asks))["models"]
    for entry, replies in ((first, seen[:160]), (second, seen[160:])):
        assert entry["reward/asks"] == pytest.approx(
            statistics.fmean(r.endswith("?") for r in replies if len(r) > 9)
        )
        assert (
            entry["intervals"]["reward/asks"][0] < entry["reward/asks"] < entry["intervals"]["reward/asks"][1]
        )
    assert {"reward/asks", "reward/length"} <= second["p_values"].keys() and not second["trained_on"]


def test_seeds_are_grouped_and_what_was_rewarded_is_marked(cli, hred, tmp_path):
    assert (
        cli(
            "train",
            hred,
            "--reward",
            "length",
            *BRIEF,
            "--learning-rate",
            0.001,
            "--seeds",
            0,
            1,
            2,
            "--out",
            tmp_path / "s",
        ).status
        == 0
    )
    assert cli("train", hred, "--reward", "length=2", *BRIEF, "--out", tmp_path / "other").status == 0
    command = (
        "evaluate",
        hred,
        *sorted(tmp_path.glob("s/seed=*")),
        tmp_path / "other",
        *MEASURE,
        "--reward",
        "length",
        "--runs",
        1,
    )
    results = json.loads(cli(*command, "--json").out)
    assert [group["count"] for group in results["over_seeds"]] == [1, 3, 1]
    values, group = [entry["perplexity"] for entry in results["models"][1:4]], results["over_seeds"][1]
    assert (group["perplexity"], group["spread"]["perplexity"]) == pytest.approx(
        (statistics.fmean(values), statistics.stdev(values))
    )
    assert len(set(values)) == 3 and [entry["trained_on"] for entry in results["models"][:2]] == [
        [],
        ["reward/length"],
    ]
    assert re.search(r"s \(3 seeds\).*± [\d.]+†", cli(*command, "--table", "markdown").out, re.S)
    rejoinder.write_report(tmp_path, tmp_path / "r.html")
    assert "(3 seeds)" in (tmp_path / "r.html").read_text()


def test_a_run_takes_seeds_and_its_report_exports_the_table(cli, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(
        'base = { width = 16, steps = 2, max_tokens = 4 }\nevaluate = { measure = "perplexity" }\n'
        'tuned = { from = "base", reward = "length", steps = 1, prompts = 2 }'
    )
    assert "base (2 seeds)" in cli("run", recipe, "--seeds", 3, 4, "--out", tmp_path / "run").out
    assert rejoinder.load_model(tmp_path / "run" / "tuned,seed=4").card.earlier_jobs[0]["seed"] == 4
    assert "Over seeds" in (tmp_path / "run" / "report.html").read_text()
    rows = list(csv.DictReader(cli("report", tmp_path, "--table", "csv").out.splitlines()))
    assert [(row["model"], row["seeds"]) for row in rows if row["figure"] == "perplexity"] == [
        ("base", "2"),
        ("tuned", "2"),
    ]


def test_names_stay_text_in_every_format():
    name = "=1+1 | a_b & \\input{x} 50% <i>"
    results = {"models": [{"model": name, "perplexity": 12.345, "intervals": {"perplexity": [11, 13]}}]}
    (row,) = csv.DictReader(exported(results, "csv").splitlines())
    assert (row["model"], row["value"], row["low"]) == (f"'{name}", "12.345", "11")
    assert exported(results, "markdown").splitlines()[0] == r"|  | =1+1 \| a\_b \& \\input{x} 50% \<i\> |"
    latex = exported(results, "latex")
    assert r"=1+1 \textbar{} a\_b \& \textbackslash{}input\{x\} 50\% \textless{}i\textgreater{}" in latex
    assert r"perplexity $\downarrow$ & 12.35 {[}11.00, 13.00{]} \\" in latex and latex.isascii()


def test_a_tuned_model_carries_on_with_its_mixture_but_never_imports_it(cli, hred, tmp_path):
    (tmp_path / "own.py").write_text("def f(history, reply):\n    return len(reply)\n")
    for name, reward in (("a", "length(target=3)=2"), ("b", f"{tmp_path}/own.py:f")):
        cli("train", hred, "--reward", reward, *BRIEF, "--out", tmp_path / name)
    assert cli("train", tmp_path / "a", *BRIEF, "--out", tmp_path / "c").status == 0
    assert rejoinder.load_model(tmp_path / "c").card.job["settings"]["reward"] == ["length(target=3)=2"]
    assert (
        f"name them again: --reward {tmp_path}/own.py:f"
        in cli("train", tmp_path / "b", *BRIEF, "--out", tmp_path / "d").err
    )


def test_pretraining_ends_with_its_perplexity(cli, tmp_path):
    out = cli("pretrain", "--width", 16, "--steps", 3, "--out", tmp_path).out
    assert f"perplexity is {read_curves(tmp_path)['pretraining/perplexity'][3]:.2f} a word" in out


def test_a_reward_with_a_memory_starts_as_it_goes_on(hred, tmp_path):
    settings = TrainSettings(("reuse(memory=200)",), steps=30, prompts=8, learning_rate=1e-9, supervised=0)
    rejoinder.train(hred, tmp_path, settings)
    curve = list(read_curves(tmp_path)["reward_raw/reuse"].values())
    assert (
        statistics.fmean(curve[:3]) == pytest.approx(statistics.fmean(curve[-15:]), rel=0.25) and curve[0] < 0
    )


@pytest.mark.parametrize(("rate", "clipped"), [(1e-9, False), (0.01, True)])
def test_ppo_logs_its_clip_fraction_and_explained_variance(hred, tmp_path, rate, clipped):
    settings = TrainSettings(
        ("length",), algorithm="ppo", steps=2, prompts=8, learning_rate=rate, on_collapse="continue"
    )
    rejoinder.train(hred, tmp_path, settings.changed(precision="float32"))
    curves = read_curves(tmp_path)
    # Nothing is clipped in the first of the two epochs.
    assert (0 < curves["policy/clip_fraction"][1] <= 0.5) == clipped and curves["policy/explained_variance"][
        2
    ] < 1
