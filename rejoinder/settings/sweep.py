"""Settings of a sweep, beside those of the training that it repeats."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from rejoinder.settings.base import Count, Seed, Settings


@dataclass(frozen=True)
class SweepSettings(Settings):
    seeds: tuple[Seed, ...] = ()
    """Each mixture is trained with each of these, and its figures are averaged; by default, just --seed."""
    rank_by: tuple[str, ...] = ()
    """Figures of `evaluate --json` to rank on, such as control_any, or rewards, such as file.py:function;
    with --task, outcome or the task's figures. By default the outcome, or else three that suit the model."""
    jobs: Annotated[int, Ge(1), Le(1024)] | None = None
    """Trials at a time; by default, one for each GPU, or else for each core."""
    pairs: Count = 1000
    """Each trial is measured on at most this many validation replies, or games."""
    openers: Count = 300
    """And, for figures of self-play, on at most this many validation openers."""
    runs: Annotated[int, Ge(1), Le(100)] = 1
    """Sampled figures are the mean of this many runs."""
