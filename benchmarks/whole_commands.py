"""rejoinder's commands beside Joey NMT's, from launch to exit: one epoch of Seq2Seq, and then beam search.

The networks are those of `attention.py`. Joey gets its text already tokenised, and sorted by length within
pools of batches, since its command line cannot do that. On a CPU that command line has only float32.
"""

import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.attention import BEAM, joey_settings
from benchmarks.peers import installed
from benchmarks.report import EQUAL
from benchmarks.startup import launch
from benchmarks.supervised import PLAIN
from benchmarks.timing import Timing
from benchmarks.workload import Skipped, Workload
from rejoinder.corpora.tokeniser import tokenise
from rejoinder.settings.model import Architecture

DIALOGUES, HELD_OUT, LINES, ROWS, POOL = 1500, 40, 2000, 128, 2048
Pair = tuple[list[str], str]


def _pairs(dialogues: list[list[str]], turns: int) -> list[Pair]:
    return [(said[max(0, at - turns) : at], said[at]) for said in dialogues for at in range(1, len(said))]


def _words(texts: list[str]) -> list[str]:
    return [word for text in texts for word in tokenise(text)]


def _write_for_joey(stem: Path, pairs: list[Pair], most: int) -> None:
    rows = [(_words(history), _words([reply])[:most]) for history, reply in pairs]
    pools = (rows[first : first + POOL] for first in range(0, len(rows), POOL))
    rows = [row for pool in pools for row in sorted(pool, key=lambda row: (len(row[1]) // 4, len(row[0])))]
    for suffix, side in zip((".src", ".trg"), zip(*rows, strict=True), strict=True):
        stem.with_suffix(suffix).write_text("".join(" ".join(words) + "\n" for words in side), "utf-8")


def _joey_config(folder: Path, shape: Architecture, updates: int, longest: int) -> Path:
    words = dict.fromkeys(
        word for suffix in ("src", "trg") for word in (folder / f"train.{suffix}").read_text("utf-8").split()
    )
    (folder / "words").write_text("".join(f"{word}\n" for word in words), "utf-8")
    sides = {side: {"lang": side, "level": "word", "voc_file": f"{folder}/words"} for side in ("src", "trg")}
    training = {"batch_size": ROWS, "epochs": 1, "shuffle": False, "learning_rate": 1e-3}
    training |= {
        "scheduling": "exponential",
        "clip_grad_norm": 1.0,
        "normalization": "tokens",
        "print_valid_sents": [],
    }
    config = {
        "name": "peer",
        "model_dir": f"{folder}/joey",
        "use_cuda": False,
        "data": {"train": f"{folder}/train", "dev": f"{folder}/dev", **sides},
        "training": training | {"validation_freq": updates, "logging_freq": updates},
        "testing": {"beam_size": BEAM, "batch_size": 64, "max_output_length": longest},
        "model": joey_settings(shape),
    }
    (path := folder / "joey.yaml").write_text(json.dumps(config))
    return path


def _joey(*arguments: object, stdin: str = "") -> float:
    start, command = time.perf_counter(), [sys.executable, "-m", "joeynmt", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"joeynmt {arguments[0]} failed: {done.stderr.strip()[-1000:]}")
    return time.perf_counter() - start


def compare(load: Workload, case: str, peer: str, ours: float, theirs: float) -> None:
    timings = [Timing(1 / seconds, seconds, rates=[1 / seconds]) for seconds in (ours, theirs)]
    load.report.timings(case, "commands", dict(zip(("rejoinder", peer), timings, strict=True)))
    load.report.ratio(EQUAL, f"{case}, over {peer}", *timings, 2)


def seq2seq_commands(load: Workload) -> None:
    installed("joeynmt")
    if load.quick or load.device.type != "cpu":
        raise Skipped("takes minutes, and is set up for a CPU")
    shape, split, longest = load.plan("seq2seq", **PLAIN)[0], load.train.split, round(load.mean_length)
    ends = split.dialogue_offsets[: DIALOGUES + HELD_OUT + 1]
    dialogues = [split.texts(np.arange(*span)) for span in pairwise(ends)]
    train, held_out = (
        _pairs(part, shape.context_turns) for part in (dialogues[HELD_OUT:], dialogues[:HELD_OUT])
    )
    with TemporaryDirectory() as name:
        folder = Path(name)
        for stem, pairs in (("train", train), ("dev", held_out), ("lines", train[:LINES])):
            _write_for_joey(folder / stem, pairs, shape.max_tokens)
        config = _joey_config(folder, shape, len(train) // ROWS, longest)
        records = (
            {"turns": turns, "split": "validation" if number < HELD_OUT else "train"}
            for number, turns in enumerate(dialogues)
        )
        (corpus := folder / "corpus.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        lines = folder / "lines.jsonl"
        lines.write_text("".join(json.dumps({"context": history}) + "\n" for history, _ in train[:LINES]))
        options = [f"--{key}={value}" for key, value in PLAIN.items()]
        # As many updates as Joey's, which each hold as many tokens of replies.
        tokens = sum(min(len(tokenise(reply)), shape.max_tokens) + 1 for _, reply in train)
        options += [f"--steps={len(train) // ROWS}", f"--batch-tokens={tokens * ROWS // len(train)}"]
        options += ["--policy=seq2seq", f"--size={load.size}", "--precision=float32", "--device=cpu"]
        ours = launch("pretrain", "--corpus", corpus, *options, "--out", folder / "ours")
        case = f"Training on {len(train):,} pairs, launch to exit"
        compare(load, case, "Joey NMT", ours, _joey("train", config, "--skip-test"))
        search = ["--decode=beam", f"--beam={BEAM}", f"--max-tokens={longest}", "--device=cpu"]
        ours = launch("generate", folder / "ours", "--input", lines, *search, "--out", folder / "out.jsonl")
        theirs = _joey("translate", config, stdin=(folder / "lines.src").read_text("utf-8"))
        compare(load, f"Beam {BEAM} for {LINES:,} lines, launch to exit", "Joey NMT", ours, theirs)
