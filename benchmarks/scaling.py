"""Throughput of two one-thread ranks under torchrun, against that of one, at the default size.

    python benchmarks/scaling.py [--corpus PATH]

It times the real `pretrain` and `train` jobs, from the end of a warm-up. Two independent processes share
the caches and the memory bus but never wait for each other, so theirs is the most that two ranks could reach
at the same batch a rank. Run it on an idle machine; it takes about three minutes.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import rejoinder
from rejoinder.runtime import ranks
from rejoinder.runtime.memory import keep_freed_memory
from rejoinder.settings import helper_models
from rejoinder.settings.pretrain import SIZES
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer
from rejoinder.trainers.supervised import SupervisedTrainer

JOBS = {"supervised": (), "policy gradient": ("length", "reuse"), "adversarial": ("discriminator",)}
ROUND = 2 * rejoinder.TrainSettings().discriminator_every
"""The clock is read after this many updates, so that each reading holds the same share of D-steps."""
ENDLESS = 10**6


class Measured(Exception):
    """Ends a job once it has been timed."""


@contextmanager
def timed(trainer: Any, result: Path, peers: int, seconds: float) -> Iterator[None]:
    """Writes updates a second to `result`. `peers` independent processes start their clocks together."""
    update, began, first = trainer.update, 0.0, None

    def timed_update(self: Any, step: int) -> Any:
        nonlocal began, first
        if step == 0:
            began = time.perf_counter()
        elif step % ROUND == 0:
            elapsed = time.perf_counter() - began
            over = ranks.total(torch.tensor(int(elapsed > (seconds / 3 if first is None else seconds))))
            if over and first is not None:
                result.write_text(json.dumps((step - first) / elapsed))
                raise Measured
            if over:
                result.touch()
                if len(list(result.parent.glob("*.json"))) >= peers:
                    began, first = time.perf_counter(), step
        return update(self, step)

    with mock.patch.object(trainer, "update", timed_update), suppress(Measured):
        yield


def run_job(job: str, scale: int, out: Path, options: argparse.Namespace, steps: int = ENDLESS) -> None:
    if rewards := JOBS[job]:
        usual = rejoinder.TrainSettings(rewards, steps=steps, on_collapse="continue")
        batches = ("prompts", "supervised_tokens", "discriminator_batch")
        settings = usual.changed(**{name: scale * getattr(usual, name) for name in batches})
        rejoinder.train(options.folder / "model", out, settings, device="cpu")
    else:
        tokens = scale * SIZES[options.size]["batch_tokens"]
        pretraining = rejoinder.PretrainSettings(size=options.size, steps=steps, batch_tokens=tokens)
        rejoinder.pretrain(options.corpus, out, pretraining, device="cpu")


def work(options: argparse.Namespace) -> None:
    keep_freed_memory()
    # A discriminator costs the same however well it has learnt.
    helper_models._READERS[options.size] |= {"steps": 4}
    if options.part == "prepare":
        run_job("supervised", 1, options.folder / "model", options, options.pretraining)
        run_job("adversarial", 1, options.folder / "helped", options, 1)
        return
    mode, _, member = options.part.partition("-")
    for job in JOBS:
        for scale in (1, 2) if mode == "ranks" else (1,):
            folder = options.folder / f"{mode} {job} {scale}"
            folder.mkdir(exist_ok=True)
            trainer = PolicyGradientTrainer if JOBS[job] else SupervisedTrainer
            result = folder / f"{member or os.environ.get('RANK', 0)}.json"
            with timed(trainer, result, 2 if mode == "apart" else 1, options.seconds):
                run_job(job, scale, folder / f"out{member}", options)
    ranks.leave()


def launch(folder: Path, *roles: str) -> None:
    command = [sys.executable]
    if roles == ("ranks",):
        with socket.create_server(("127.0.0.1", 0)) as free:
            command += ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
            command += ["--master-port", str(free.getsockname()[1])]
    command += [__file__, *sys.argv[1:], "--folder", str(folder)]
    one_thread = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
    environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]} | os.environ | one_thread
    processes = [subprocess.Popen([*command, "--part", role], env=environment) for role in roles]
    try:
        # One that has lost its peer would wait for ever.
        while not any(statuses := [process.poll() for process in processes]) and None in statuses:
            time.sleep(0.2)
    finally:
        for process in processes:
            process.terminate()
            process.wait()
    if any(statuses):
        sys.exit(f"Failed: {', '.join(roles)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--corpus", default="starter", help="one with acts, such as DailyDialog")
    parser.add_argument("--size", default="small", choices=("tiny", "small"))
    parser.add_argument("--seconds", type=float, default=6, help="of each of the twelve timings")
    parser.add_argument("--pretraining", type=int, default=50, help="updates of the model to be tuned")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return work(options)
    with tempfile.TemporaryDirectory() as folder:
        for roles in (["prepare"], ["alone"], ["ranks"], ["apart-0", "apart-1"]):
            launch(Path(folder), *roles)

        def rate(mode: str, job: str, scale: int = 1, member: int = 0) -> float:
            return scale * json.loads(Path(folder, f"{mode} {job} {scale}", f"{member}.json").read_text())

        print(
            "| Updates | One rank, updates/s | Two ranks, same global batch | Two ranks, same batch a rank "
            "| Two independent processes |\n|---|---|---|---|---|"
        )
        for job in JOBS:
            one, apart = rate("alone", job), rate("apart", job) + rate("apart", job, member=1)
            ratios = [f"{two / one:.2f}x" for two in (rate("ranks", job), rate("ranks", job, 2), apart)]
            print(f"| {job} | {one:.2f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
