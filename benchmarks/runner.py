"""The command line that both entries share. A job that fails does not stop the others."""

import argparse
import gc
import platform
import re
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.report import Report
from benchmarks.timing import Clock
from benchmarks.workload import Skipped, Workload
from rejoinder.errors import RejoinderError
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.memory import keep_freed_memory
from rejoinder.settings.pretrain import SIZES

Jobs = Mapping[str, Callable[[Workload], None]]


def options(description: str, jobs: Jobs) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(jobs)}")
    parser.add_argument("--corpus", default="starter", help="a path, dailydialog, or starter (the default)")
    parser.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    parser.add_argument("--size", choices=SIZES, help="of the networks; small, or on CUDA paper")
    parser.add_argument(
        "--precision",
        choices=("auto", "float32"),
        default="auto",
        help="each side's fastest (the default), or float32 for all",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every result here")
    parser.add_argument(
        "--quick", action="store_true", help="small batches, once: a check, not a measurement"
    )
    return parser


def run(jobs: Jobs, names: Sequence[str], given: argparse.Namespace, lstm: bool = False) -> int:
    """The exit status: 1 if a job failed. A missed target is only reported."""
    if strangers := [name for name in names if name not in jobs]:
        raise SystemExit(f"Unknown job {strangers[0]!r}. Choose from: {', '.join(jobs)}.")
    keep_freed_memory()  # as the command line does; the peers gain from it too
    try:
        device, report = choose_device(given.device), Report(given.json)
        clock = Clock(device, rounds=1, turn=0.0) if given.quick else Clock(device)
        size = given.size or ("paper" if device.type == "cuda" else "small")
        load = Workload(given.corpus, size, clock, report, given.quick, lstm, given.precision)
        words = len(load.data.vocabulary)
    except RejoinderError as error:
        raise SystemExit(f"Error: {error}") from None
    report.note(f"{_hardware(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    report.note(
        f"{load.data.corpus.name}, {words:,} words, size {size}, "
        f"precision {given.precision}{', QUICK' * given.quick}"
    )
    failed = []
    for name in names:
        print(f"\n{name}", flush=True)
        report.job, start = name, time.perf_counter()
        try:
            jobs[name](load)
            report.note(f"({time.perf_counter() - start:.0f} s)")
        except Skipped as reason:
            report.note(f"skipped: {reason}")
        except Exception as error:
            traceback.print_exc()
            report.note(f"FAILED: {error}")
            failed.append(name)
        gc.collect()
    report.summary()
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return int(bool(failed))


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return platform.processor() or platform.machine()
