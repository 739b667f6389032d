"""The mixtures of a sweep, from terms written as NAME=WEIGHT,WEIGHT,..."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from rejoinder.errors import RejoinderError
from rejoinder.rewards.catalogue import parse_term, parse_terms
from rejoinder.rewards.mixture import Term
from rejoinder.settings.base import non_defaults
from rejoinder.settings.train import TrainSettings

MOST_MIXTURES = 1000


@dataclass(frozen=True)
class Axis:
    term: Term
    written: str
    """The term as the user wrote it, without weights."""
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Point:
    """One mixture."""

    varied: dict[str, float]
    """The weights that differ between mixtures, by term."""
    reward: tuple[str, ...]

    def trial(self, seed: int) -> str:
        """The name of its folder, and so of its run in TensorBoard."""
        return ",".join([*(f"{name}={weight:.12g}" for name, weight in self.varied.items()), f"seed={seed}"])


def read_axes(specs: Sequence[str]) -> list[Axis]:
    terms, lists = [], []
    for spec in specs:
        written, equals, listed = spec.rpartition("=")
        if not equals or ")" in listed:
            written, listed = spec, "1"
        # A list in a TOML file arrives in brackets.
        each = [parse_term(f"{written}={weight.strip()}") for weight in listed.strip("[] ").split(",")]
        terms.append(each[0])
        lists.append((written.strip(), tuple(dict.fromkeys(float(f"{t.weight:.12g}") for t in each))))
    return [Axis(term, *rest) for term, rest in zip(parse_terms(terms), lists, strict=True)]


def points(axes: Sequence[Axis]) -> list[Point]:
    """Every combination of the weights, but for one that is all zeros."""
    if (count := prod(len(axis.weights) for axis in axes)) > MOST_MIXTURES:
        raise RejoinderError(
            f"These weights make {count:,} mixtures; a sweep takes at most {MOST_MIXTURES:,}."
        )
    found = []
    for weights in filter(any, product(*(axis.weights for axis in axes))):
        pairs = list(zip(axes, weights, strict=True))
        varied = {axis.term.name: weight for axis, weight in pairs if len(axis.weights) > 1}
        found.append(Point(varied, tuple(f"{axis.written}={weight:.12g}" for axis, weight in pairs)))
    if not found:
        raise RejoinderError("Give at least one --reward with weights other than 0, as in length=0,0.5,1.")
    return found


def train_command(model: str, corpus: str | None, training: TrainSettings, reading: Mapping[str, Any]) -> str:
    """The `rejoinder train` line that repeats a trial."""
    options = [*_options(non_defaults(training)), *_options(reading)]
    elsewhere = ["--corpus", corpus] if corpus else []
    return shlex.join(["rejoinder", "train", model, *options, *elsewhere, "--out", "runs/chosen"])


def _options(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            for item in value if isinstance(value, tuple) else [value]:
                yield from (f"--{name}", str(item))
