"""Throughput of two one-thread ranks under torchrun, against that of one, at the default size.

    python benchmarks/scaling.py [JOB ...] [--corpus PATH]

It runs the real `pretrain` and `train` jobs. All sides are started together and then woken in turns, so that
the machine's drift falls on them alike. Two independent processes share the caches and the memory bus but
never wait for each other, so theirs is the most that two ranks could reach at the same batch a rank.
"""

import argparse
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import rejoinder
from rejoinder.runtime.memory import keep_freed_memory
from rejoinder.settings import helper_models
from rejoinder.settings.pretrain import SIZES
from rejoinder.trainers.loop import Review
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer
from rejoinder.trainers.supervised import SupervisedTrainer

JOBS = {"supervised": (), "policy-gradient": ("length", "reuse"), "adversarial": ("discriminator",)}
PRETRAINED = "pretrained"
"""A job that is run only if named: policy gradient on a language model, with the batch below."""
JOBS[PRETRAINED], MODEL = ("length",), "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
ITS_BATCH = {"prompts": 8, "samples": 6, "supervised_tokens": 120, "max_tokens": 32}
SIDES = {
    "One rank, updates/s": (1, 1, 1),
    "Two ranks, same batch a rank": (1, 2, 2),
    "Two ranks, same global batch": (1, 2, 1),
    "Two independent processes": (2, 1, 1),
}
"""How many commands, the ranks of each, and its global batch as a multiple of a single rank's."""
WARM_UP, TURN_SECONDS, ENDLESS = 8, 1.5, 10**6


def run_job(job: str, out: Path, options: argparse.Namespace, steps: int = ENDLESS) -> None:
    if rewards := JOBS[job]:
        # A negligible rate costs the same, and keeps the replies equally long on all sides.
        usual = rejoinder.TrainSettings(rewards, steps=steps, learning_rate=1e-9, on_collapse="continue")
        usual, model = (
            (usual.changed(**ITS_BATCH), MODEL) if job == PRETRAINED else (usual, options.folder / "model")
        )
        batches = ["prompts", "supervised_tokens"] + ["discriminator_batch"] * (job == "adversarial")
        settings = usual.changed(
            **{name: options.batch * options.scale * getattr(usual, name) for name in batches}
        )
        rejoinder.train(model, out, settings, corpus=options.corpus, device="cpu")
    else:
        tokens = options.batch * options.scale * SIZES[options.size]["batch_tokens"]
        pretraining = rejoinder.PretrainSettings(size=options.size, steps=steps, batch_tokens=tokens)
        rejoinder.pretrain(options.corpus, out, pretraining, device="cpu")


def work(options: argparse.Namespace) -> None:
    """Once warm, suspends itself. From then on it writes the time to its tally file at each update."""
    keep_freed_memory()
    # A discriminator costs the same however well it has learnt.
    helper_models._READERS[options.size] |= {"steps": 4}
    if options.part == "prepare":
        run_job("supervised", options.folder / "model", options, options.pretraining)
        return run_job("adversarial", options.folder / "helped", options, 1)
    job, name = options.part.split()
    trainer: Any = PolicyGradientTrainer if JOBS[job] else SupervisedTrainer
    update, warm = trainer.update, 1 if job == PRETRAINED else WARM_UP

    def counted(self: Any, step: int) -> Any:
        if step >= warm:
            with (options.folder / f"{job}-{name}.{os.getpid()}").open("a") as tally:
                print(time.time(), file=tally)
        if step == warm:
            psutil.Process().suspend()
        return update(self, step)

    with mock.patch.multiple(trainer, update=counted, review=lambda *_: Review({})):
        run_job(job, options.folder / job / name, options)


def launch(folder: Path, part: str, ranks: int = 1, scale: int = 1) -> psutil.Popen:
    command = [sys.executable]
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
            command += [f"--master-port={free.getsockname()[1]}"]
    command += [__file__, *sys.argv[1:], "--folder", str(folder), "--part", part, "--scale", str(scale)]
    one_thread = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
    environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]} | os.environ | one_thread
    environment["PYTHONSAFEPATH"] = "1"  # or kernels.py here would hide a package that transformers imports
    with (folder / "log").open("a") as log:
        return psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)


def _rate(tally: Path, turns: list[float]) -> float:
    """Finished updates, for each second that the worker was awake. `turns` are the times of its wakings."""
    first, *later = map(float, tally.read_text().split())
    awake = sum(min(max(max(later, default=first) - start, 0), TURN_SECONDS) for start in turns)
    return len(later) / awake if later else math.nan


def race(folder: Path, job: str, rounds: int) -> list[float]:
    """Each side's single batches a second."""
    started = [
        launch(folder, f"{job} {side}-{copy}", ranks, scale)
        for side, (commands, ranks, scale) in enumerate(SIDES.values())
        for copy in range(commands)
    ]

    def check() -> None:
        if any(process.poll() is not None for process in started):
            sys.exit(f"{(folder / 'log').read_text()[-3000:]}\nFailed: {job}.")

    def workers(side: int | str) -> dict[Path, psutil.Process]:
        return {path: psutil.Process(int(path.suffix[1:])) for path in folder.glob(f"{job}-{side}-*")}

    try:
        expected = sum(commands * ranks for commands, ranks, _ in SIDES.values())
        while sum(worker.status() == psutil.STATUS_STOPPED for worker in workers("*").values()) < expected:
            check()
            time.sleep(0.5)
        turns: list[list[float]] = [[] for _ in SIDES]
        for side in [*range(len(SIDES))] * rounds:
            for worker in (awake := workers(side).values()):
                worker.resume()
            turns[side].append(time.time())
            time.sleep(TURN_SECONDS)
            for worker in awake:
                worker.suspend()
            check()
        rates = [sum(_rate(path, starts) for path in workers(side)) for side, starts in enumerate(turns)]
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(), process]:
                    member.kill()
                process.wait()
    return [rate * scale / ranks for rate, (_, ranks, scale) in zip(rates, SIDES.values(), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(JOBS)}")
    parser.add_argument("--corpus", default="starter", help="one with acts, such as DailyDialog")
    parser.add_argument("--size", default="small", choices=("tiny", "small"))
    parser.add_argument("--batch", type=int, default=1, help="every side's batch, over the default one")
    parser.add_argument("--rounds", type=int, default=10, help=f"turns of {TURN_SECONDS} s for each side")
    parser.add_argument("--pretraining", type=int, default=50, help="updates of the model to be tuned")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--scale", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return work(options)
    if strangers := [job for job in options.jobs if job not in JOBS]:
        parser.error(f"unknown job {strangers[0]!r}")
    with tempfile.TemporaryDirectory() as name:
        folder, jobs = Path(name), options.jobs or [job for job in JOBS if job != PRETRAINED]
        if any(JOBS[job] and job != PRETRAINED for job in jobs) and launch(folder, "prepare").wait():
            sys.exit((folder / "log").read_text()[-3000:])
        print(f"| Updates | {' | '.join(SIDES)} |\n{'|---' * (len(SIDES) + 1)}|")
        for job in jobs:
            one, *others = race(folder, job, options.rounds)
            print(
                f"| {job} | {one:.2f} | {' | '.join(f'{rate / one:.2f}x' for rate in others)} |", flush=True
            )


if __name__ == "__main__":
    main()
