"""Runs each line of its input as a command, in a process forked after the imports, which take seconds.

It prints "started PID", and at last "ended STATUS". In between, before each change to a file and halfway
through each save of tensors, the command prints "change" or "save" and waits for an empty line. So the test
can kill it at any such moment, however busy the machine is.
"""

import os
import shlex
import subprocess
import sys
import traceback
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import torch

from rejoinder.cli.main import main
from rejoinder.experiments import run as _run  # noqa: F401
from rejoinder.experiments import sweep_trial, sweep_workers
from rejoinder.jobs import train
from rejoinder.reports import charts  # noqa: F401
from rejoinder.settings import helper_models
from rejoinder.trainers import loop

helper_models._READERS["tiny"] |= {"width": 16, "embedding": 16, "steps": 4, "batch_tokens": 200}
loop.CHECKPOINT_SECONDS, train.REFERENCES = 0.0, 40
torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports as much again as torch itself
HEARD, SAID = os.dup(0), os.dup(1)


def hear():
    line = b""
    while (byte := os.read(HEARD, 1)) != b"\n":
        if not byte:
            os._exit(0)
        line += byte
    return line.decode()


def say(text):
    os.write(SAID, f"{text}\n".encode())


def pause(moment):
    say(moment)
    hear()


def write_in_halves(path, data):
    with path.open("wb", buffering=0) as handle:
        handle.write(data[: len(data) // 2])
        pause("save")
        handle.write(data[len(data) // 2 :])


class Trial(get_context("fork").Process):
    """Stands in for `Popen`, so that a sweep's trials are forked too."""

    def __init__(self, command, stdout, **_):
        heard, told = os.pipe()
        self.stdin = os.fdopen(told)
        super().__init__(args=(heard, stdout.fileno(), command[-2:]))
        self.start()

    def run(self):
        heard, log, arguments = self._args
        self.stdin.close()
        os.dup2(heard, 0)
        os.dup2(log, 2)
        sweep_trial._main(*arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.join()
        self.poll()

    def poll(self):
        self.returncode = self.exitcode
        return self.returncode


def run(command):
    os.setsid()
    os.dup2(2, 1)
    say(f"started {os.getpid()}")
    Path.write_bytes = write_in_halves
    sweep_workers.subprocess = SimpleNamespace(Popen=Trial, PIPE=subprocess.PIPE)
    sys.addaudithook(lambda event, _: event in ("os.rename", "os.remove") and pause("change"))
    try:
        main(shlex.split(command))
    except SystemExit as stop:
        return stop.code
    except BaseException:
        traceback.print_exc()
        return 2
    return 0


while True:
    if command := hear():
        if not (pid := os.fork()):
            os._exit(run(command))
        say(f"ended {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}")
