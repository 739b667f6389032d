"""Resident memory at each tenth of a long `train` and of a long `simulate`, each in a fresh process.

    python benchmarks/memory.py

The model and the batches are tiny, so that a leak has nothing to hide behind. Training is the real command:
the dialogue environment, a discriminator that learns, logging, reviews, and a checkpoint every two seconds.
"""

import argparse
import shlex
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import count
from multiprocessing import get_context
from typing import Any

import psutil
import torch

from rejoinder.cli.main import main as command_line
from rejoinder.evaluation.simulation_summary import Summary
from rejoinder.settings import helper_models
from rejoinder.trainers import loop
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

PRETRAIN = "--size tiny --width 16 --embedding 16 --batch-tokens 300 --max-tokens 6 --steps 100"
TRAIN = (
    "--env dialogue --turns 2 --prompts 2 --samples 2 --supervised-tokens 40 --discriminator-batch 4 "
    "--reward discriminator --reward reuse --reward length --on-collapse continue"
)
COUNTED = {"train": (PolicyGradientTrainer, "update"), "simulate": (Summary, "add")}
"""The method that each command calls once for every update or dialogue."""


def measure(command: str, total: int = 0) -> list[float]:
    """Megabytes at each tenth of `total`."""
    torch.set_num_threads(1)
    helper_models._READERS["tiny"] |= {"width": 16, "embedding": 16, "steps": 20}
    loop.CHECKPOINT_SECONDS = 2.0
    words, readings = shlex.split(command), []
    if total:
        owner, name = COUNTED[words[0]]
        method, calls = getattr(owner, name), count(1)

        def counted(*arguments: Any) -> Any:
            result = method(*arguments)
            if next(calls) * 10 >= total * (len(readings) + 1):
                readings.append(psutil.Process().memory_info().rss / 1e6)
            return result

        setattr(owner, name, counted)
    with redirect_stdout(sys.stderr):
        command_line([*words, "--device", "cpu"])
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--updates", type=int, default=5000)
    parser.add_argument("--dialogues", type=int, default=100_000)
    options = parser.parse_args()
    updates, dialogues = max(10, options.updates), max(10, options.dialogues)
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        folder = shlex.quote(name)
        fresh.submit(measure, f"pretrain {PRETRAIN} --out {folder}/start").result()
        train = f"train {folder}/start {TRAIN} --steps {updates} --out {folder}/tuned"
        simulate = (
            f"simulate {folder}/tuned --dialogues {dialogues} --turns 4 --show 0 --out {folder}/d.jsonl"
        )
        rows = {
            f"{updates:,} policy updates": fresh.submit(measure, train, updates).result(),
            f"{dialogues:,} dialogues": fresh.submit(measure, simulate, dialogues).result(),
        }
    print(f"| Resident MB after | {' | '.join(f'{tenth}0%' for tenth in range(1, 11))} |\n{'|---' * 11}|")
    for job, readings in rows.items():
        print(f"| {job} | {' | '.join(f'{megabytes:.1f}' for megabytes in readings)} |")


if __name__ == "__main__":
    main()
