"""What each CPU kernel gains: how much longer the real jobs take with that kernel off and the others on.

    rejoinder run --corpus path/to/dailydialog --out RUN
    python -m benchmarks.kernels RUN/pretrained --corpus path/to/dailydialog

In each round, every variant does the same update or simulation, in a shuffled order, so that a machine whose
speed drifts is fair to all of them. Start-up, validation and saving are left out.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import rejoinder
from benchmarks.language_models import MODEL
from rejoinder.agents import kernels
from rejoinder.runtime.memory import keep_freed_memory
from rejoinder.settings.recipe import load_recipe
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer
from rejoinder.trainers.supervised import SupervisedTrainer

Work = Callable[[int], object]
"""Does one round's work, given the round's number."""


class Built(Exception):
    """Stops a job once it has built its trainer, which is the argument."""


def updates(trainer: type, job: Callable[[str], object]) -> Work:
    def stop(self: Any, *_: object) -> None:
        raise Built(self)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(trainer, "train", stop):
        try:
            job(f"{folder}/model")
        except Built as built:
            return built.args[0].update
    raise AssertionError("The job trained nothing.")


def pretraining(cell: str, model: rejoinder.Model, corpus: str) -> Work:
    settings = rejoinder.PretrainSettings(cell=cell, size=model.card.size)
    return updates(SupervisedTrainer, lambda out: rejoinder.pretrain(corpus, out, settings, device="cpu"))


def tuning(recipe: str, model: rejoinder.Model, corpus: str) -> Work:
    # The weights hardly move, so that every variant samples the same replies.
    settings = load_recipe(recipe, model.card.size, {}, {"tuned.learning_rate": 1e-9}).stages[-1].settings
    return updates(
        PolicyGradientTrainer, lambda out: rejoinder.train(model, out, settings, corpus=corpus, device="cpu")
    )


def simulation(decode: str, dialogues: int, model: rejoinder.Model, corpus: str) -> Work:
    loaded, decoding = rejoinder.load_corpus(corpus), rejoinder.Decoding(decode)

    def play(seed: int) -> object:
        settings = rejoinder.SimulateSettings(dialogues=dialogues, seed=seed)
        return list(rejoinder.simulate(model, None, settings, decoding, corpus=loaded, device="cpu"))

    return play


def language_model(_: rejoinder.Model, corpus: str) -> Work:
    return simulation("sample", 24, rejoinder.load_model(f"hf:{MODEL}", "cpu"), corpus)


JOBS = {
    "pretrain": partial(pretraining, "sru"),
    "pretrain-lstm": partial(pretraining, "lstm"),
    "tune": partial(tuning, "controllable"),
    "tune-self-play": partial(tuning, "self-play"),
    "simulate": partial(simulation, "sample", 256),
    "simulate-beam": partial(simulation, "beam", 128),
    "simulate-lm": language_model,
}


def seconds(work: Work, step: int, off: Sequence[str]) -> float:
    with mock.patch.object(kernels, "enabled", set(kernels.NAMES) - set(off)):
        start = time.perf_counter()
        work(step)
        return time.perf_counter() - start


def measure(work: Work, variants: dict[str, Sequence[str]], budget: float) -> dict[str, list[float]]:
    """Each variant's seconds in each round, for about `budget` seconds in all."""
    times: dict[str, list[float]] = {name: [] for name in variants}
    seconds(work, 0, ())  # loads or compiles the kernels
    end, step = time.monotonic() + budget, 0
    while not step or time.monotonic() < end:
        # oneDNN compiles for each new shape, which a long job has stopped paying for.
        seconds(work, step := step + 1, ["products"])
        for name in random.Random(step).sample(list(variants), len(variants)):
            times[name].append(seconds(work, step, variants[name]))
    return times


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a pretrained model that takes labels")
    parser.add_argument("--corpus", default="starter")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--off", nargs="+", default=kernels.NAMES, help="kernels; a+b turns both off")
    parser.add_argument("--seconds", type=float, default=30, help="for each job")
    given = parser.parse_args(arguments)
    variants = {"none": ()} | {name: name.split("+") for name in given.off} | {"all": kernels.NAMES}
    if unknown := {name for off in variants.values() for name in off} - set(kernels.NAMES):
        parser.error(f"no such kernel: {', '.join(unknown)}")
    keep_freed_memory()
    model = rejoinder.load_model(given.model, "cpu")
    print("| Job | Rounds | With all on |", *(f"{name} off |" for name in list(variants)[1:]))
    print("|---" * (len(variants) + 2) + "|")
    for job in given.jobs:
        times = measure(JOBS[job](model, given.corpus), variants, given.seconds)
        base = times.pop("none")
        ratios = [statistics.median(a / b for a, b in zip(t, base, strict=True)) for t in times.values()]
        cells = [
            job,
            len(base),
            f"{statistics.median(base) * 1000:.0f} ms",
            *(f"{r - 1:+.0%}" for r in ratios),
        ]
        print("|", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
