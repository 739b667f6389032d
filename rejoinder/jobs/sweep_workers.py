"""Running a sweep's trials side by side, each on one thread."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from rejoinder.errors import Interrupted
from rejoinder.jobs import sweep_trial
from rejoinder.jobs.sweep_trial import Trial
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.terminal import log, progress
from rejoinder.trainers.loop import stop_requests

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def seats(device: str, jobs: int | None) -> list[str]:
    """The device of each trial that may run at once."""
    if choose_device(device).type == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return ["cpu"] * (jobs or cores or 1)
    gpus = [device] if ":" in device else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [gpus[seat % len(gpus)] for seat in range(jobs or len(gpus))]


def run_trials(trials: Sequence[Trial], devices: Sequence[str]) -> dict[str, str]:
    """Runs those that have work left. Returns the cause of each failure, by the trial's folder."""
    waiting, free = [trial for trial in trials if trial.outcome() is None], list(devices)
    running: dict[subprocess.Popen[bytes], tuple[Trial, str]] = {}
    failures = {}
    with stop_requests() as stop, progress("sweep", len(trials), len(trials) - len(waiting), "trial") as bar:
        try:
            while (waiting or running) and not stop.is_set():
                while waiting and free:
                    seated = waiting.pop(0), free.pop(0)
                    running[_start(*seated)] = seated
                time.sleep(0.1)
                for process in [process for process in running if process.poll() is not None]:
                    trial, device = running.pop(process)
                    process.communicate()
                    free.append(device)
                    if trial.outcome() is None and not stop.is_set():
                        failures[trial.folder] = _cause(trial, process.returncode)
                        log.warning("%s failed: %s", trial.directory.name, failures[trial.folder])
                    bar.update()
        finally:
            # A trial takes the end of its input as the sign to save and stop.
            for process in running:
                assert process.stdin
                process.stdin.close()
            for process in running:
                process.wait()
    if stop.is_set():
        raise Interrupted("The sweep has stopped, and its trials have saved. Repeat the command to continue.")
    return failures


def _log_of(trial: Trial) -> Path:
    return trial.directory.with_name("logs") / f"{trial.directory.name}.log"


def _start(trial: Trial, device: str) -> "subprocess.Popen[bytes]":
    # A trial finds modules where this process does, and with -P nowhere else.
    imports = {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", sweep_trial.__name__, json.dumps(asdict(trial)), device]
    _log_of(trial).parent.mkdir(exist_ok=True)
    with _log_of(trial).open("ab") as output:
        environment = os.environ | ONE_THREAD | imports | {"PYTHONUNBUFFERED": "1"}
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)


def _cause(trial: Trial, status: int) -> str:
    if status != 1:
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return f"Its process {how}; see {_log_of(trial)}."
    return _log_of(trial).read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
