"""Whole commands under this checkout and under another, such as the last release's, in turns.

    python benchmarks/versions.py path/to/other/checkout MODEL CORPUS

MODEL is one that both can open, with its helper models and judges already trained.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 2
TUNE = "train {model} --out {out} --steps 40 --reward coherence --reward reuse --on-collapse continue"
JOBS = {
    "pretrain": "pretrain --corpus {corpus} --steps 150 --out {out}",
    "train, token": f"{TUNE} --reward discriminator",
    "train, dialogue": f"{TUNE} --env dialogue --prompts 24 --own-prompts 0.5",
    "simulate": "simulate {model} --dialogues 2000 --out {out}.jsonl",
    "evaluate": "evaluate {model} --runs 1 --pairs 3000",
}


def seconds(checkout: Path, command: str, **paths: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = [word.format(out=f"{folder}/out", **paths) for word in command.split()]
        start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run(
            [sys.executable, "-P", "-m", "rejoinder", *words],
            env=environment,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - start


def main(other: str, model: str, corpus: str) -> None:
    sides = (Path(other).resolve(), Path(__file__).resolve().parent.parent)
    for name, command in JOBS.items():
        rounds = [
            [seconds(side, command, model=model, corpus=corpus) for side in sides] for _ in range(ROUNDS)
        ]
        theirs, ours = map(min, zip(*rounds, strict=True))  # the first round also fills each side's caches
        print(
            f"{name:<18}other {theirs:5.1f} s   this {ours:5.1f} s   {ours / theirs:.2f}x the time",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
