"""Running a sweep's trials side by side, each on one thread."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue

import torch

from rejoinder.errors import Interrupted
from rejoinder.experiments import sweep_trial
from rejoinder.experiments.sweep_trial import Trial
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.terminal import log, progress
from rejoinder.trainers.loop import stop_requests

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def seats(device: str, jobs: int | None) -> list[str]:
    """The device of each trial that may run at once."""
    if choose_device(device).type == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return ["cpu"] * (jobs or cores or 1)
    gpus = (
        [device]
        if ":" in device or device == "mps"
        else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    )
    return [gpus[seat % len(gpus)] for seat in range(jobs or len(gpus))]


def run_trials(trials: Sequence[Trial], devices: Sequence[str]) -> dict[str, str]:
    """Runs those that have work left. Returns the cause of each failure, by the trial's folder."""
    waiting, failures = [trial for trial in trials if trial.outcome() is None], {}
    free: SimpleQueue[str] = SimpleQueue()
    for device in devices:
        free.put(device)

    def run(trial: Trial) -> int | None:
        if stop.is_set():
            return None
        device = free.get()
        try:
            # Leaving the block ends the trial's input, which is its sign to save and stop.
            with _start(trial, device) as process:
                while process.poll() is None and not stop.wait(0.1):
                    pass
        finally:
            free.put(device)
        return process.returncode

    with (
        stop_requests() as stop,
        progress("sweep", len(trials), len(trials) - len(waiting), "trial") as bar,
        ThreadPoolExecutor(len(devices)) as pool,
    ):
        for trial, status in zip(waiting, pool.map(run, waiting), strict=True):
            if status is not None and trial.outcome() is None and not stop.is_set():
                failures[trial.folder] = _cause(trial, status)
                log.warning("%s failed: %s", trial.directory.name, failures[trial.folder])
            bar.update()
    if stop.is_set():
        raise Interrupted("The sweep has stopped, and its trials have saved. Repeat the command to continue.")
    return failures


def log_of(trial: Path) -> Path:
    return trial.with_name("logs") / f"{trial.name}.log"


def _start(trial: Trial, device: str) -> "subprocess.Popen[bytes]":
    # A trial finds modules where this process does, and with -P nowhere else.
    imports = {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", sweep_trial.__name__, json.dumps(asdict(trial)), device]
    log_of(trial.directory).parent.mkdir(exist_ok=True)
    with log_of(trial.directory).open("ab") as output:
        environment = os.environ | ONE_THREAD | imports | {"PYTHONUNBUFFERED": "1"}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)


def _cause(trial: Trial, status: int) -> str:
    if status != 1:
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return f"Its process {how}; see {log_of(trial.directory)}."
    return log_of(trial.directory).read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
