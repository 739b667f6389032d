"""Times every command once, from launch to exit, at the tiny size and with few steps.

So these figures are mostly fixed costs: imports, opening the corpus, reviews and saving. `run` also trains
the helper models and judges, which the later commands find beside its models.
"""

import csv
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.startup import launch
from benchmarks.workload import Workload
from rejoinder.cli.main import COMMANDS

STEPS, LINES = 10, 1024


def _lines(load: Workload, path: Path, count: int) -> Path:
    context, replies = load.prompts(count, 0)
    pairs = zip(context.texts(load.data.vocabulary), load.data.vocabulary.texts(replies), strict=True)
    path.write_text("".join(json.dumps({"context": turns, "reply": reply}) + "\n" for turns, reply in pairs))
    return path


def _fill_in(sheet: Path, act: str) -> None:
    with sheet.open(newline="", encoding="utf-8-sig") as handle:
        heading, *rows = csv.reader(handle)
    with sheet.open("w", newline="", encoding="utf-8") as handle:
        csv.writer(handle).writerows([heading, *([*row[:-2], "2", act] for row in rows)])


def _plan(load: Workload, folder: Path) -> list[tuple[str, str, list[object]]]:
    """Each command, a remark and its arguments, in an order in which each finds its inputs."""
    run, sheet, corpus = folder / "run", folder / "sheet.csv", load.corpus
    model, tuned = run / "pretrained", run / "tuned"
    device, steps = ["--device", load.device], ["--steps", STEPS]
    fresh = ["--corpus", corpus, "--size", "tiny", *device]
    brief = [f"pretrained.steps={STEPS}", f"tuned.steps={STEPS}", "tuned.on_collapse=continue"]
    brief += ["evaluate.pairs=200", "evaluate.openers=50", "evaluate.runs=1"]
    sets = [word for change in brief for word in ("--set", change)]
    # So young a model collapses at once under a real rate, and a sweep would then end with an error.
    tuning = [*steps, "--learning-rate", 1e-9, *device]
    few = ["--pairs", 200, "--openers", 50, "--runs", 1]
    grid = ["--reward", "length=1", "--reward", "reuse=0,1", "--jobs", 1]
    plan: list[tuple[str, str, list[object]]] = [
        ("corpus inspect", "", [corpus]),
        ("corpus convert", "", [corpus, "--out", folder / "clean.jsonl"]),
        ("rewards", "", []),
        ("tasks", "checking negotiation", ["--check", "negotiation"]),
        ("pretrain", f"{STEPS} steps", [*fresh, *steps, "--out", folder / "pretrained"]),
        ("run", f"self-play, {STEPS} steps a stage", ["self-play", *fresh, *sets, "--out", run]),
        ("train", f"{STEPS} steps", [model, "--reward", "length", *tuning, "--out", folder / "trained"]),
        ("chat", "one line", [model, *device]),
        ("simulate", "100 dialogues", [model, *device, "--out", folder / "dialogues.jsonl"]),
        ("evaluate", "200 pairs, and its judges", [model, tuned, *few, *device]),
        ("audit", "", [model, "--reward", "length", "--reward", "coherence(backward=0)", *device]),
        ("sweep", "2 trials", [model, *grid, *tuning, *few, "--out", folder / "sweep"]),
        ("report", "", [run, "--out", folder / "report.html"]),
    ]
    for count in (1, load.scaled(LINES)):
        given = [model, "--input", _lines(load, folder / f"{count}.jsonl", count), *device]
        plan.append(("generate", f"{count:,} lines", [*given, "--out", folder / f"replies-{count}.jsonl"]))
        plan.append(("score", f"{count:,} lines", [*given, "--reward", "coherence(backward=0)"]))
    if load.data.labels:
        labelled = folder / "pretrained"
        plan += [
            (
                "corpus label",
                "and its classifier",
                [corpus, "--with", labelled, "--out", folder / "acts.jsonl"],
            ),
            ("ratings export", "", [labelled, "--per-act", 1, "--split", "train", *device, "--out", sheet]),
            ("ratings score", "", [sheet, "--key", folder / "sheet.key.json"]),
        ]
    return plan


def commands(load: Workload) -> None:
    failed = []
    with TemporaryDirectory() as name:
        folder = Path(name)
        plan = _plan(load, folder)
        if left := [command for command in COMMANDS if command not in {entry[0] for entry in plan}]:
            load.report.note(f"not timed{'' if load.data.labels else ' (no labels)'}: {', '.join(left)}")
        for command, remark, arguments in plan:
            try:
                if command == "ratings score":
                    _fill_in(folder / "sheet.csv", load.data.labels[0])
                seconds = launch(*command.split(), *arguments, stdin="hello\n")
                load.report.figure(f"rejoinder {command}{remark and f' ({remark})'}", seconds, "s")
            except (RuntimeError, OSError) as error:
                load.report.note(str(error))
                failed.append(command)
    if failed:
        raise RuntimeError(f"These commands failed: {', '.join(failed)}.")
