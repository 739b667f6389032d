"""Comparing mixtures. Their rewards are on different scales, so only figures of `evaluate` are used."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rejoinder.errors import RejoinderError, unknown
from rejoinder.evaluation.glossary import SECTIONS
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.sweep import SweepSettings

LOWER_IS_BETTER = ("perplexity", "reuse", "dull_rate", "phrase_share_sampled", "phrase_share_beam")
NEITHER_IS_BETTER = ("unknown_rate", "tokens", "tokens_sampled", "tokens_beam")
SECTION_OF = {figure.key: section for section, figures in SECTIONS.items() for figure in figures}
FIGURES = {f.key: f for figures in SECTIONS.values() for f in figures if f.key not in NEITHER_IS_BETTER}

Entry = dict[str, Any]


def objectives(asked: Sequence[str], env: str, labelled: bool) -> list[str]:
    """By default one figure of what the training is for, and guards against the usual ways to fake it."""
    for key in asked:
        if key not in FIGURES:
            raise unknown("figure to rank by", key, FIGURES)
        if SECTION_OF[key] == "Control" and not labelled:
            raise RejoinderError(f"--rank-by {key} needs a model that takes labels.")
    if asked:
        return list(dict.fromkeys(asked))
    if env == "dialogue":
        return ["turns_strict", "context_match", "distinct_2"]
    guards = ["context_match_sampled", "distinct_2_sampled"]
    return ["control_any", *guards] if labelled else [*guards, "perplexity"]


def measuring(keys: Sequence[str], settings: SweepSettings) -> EvaluateSettings:
    """The cheapest evaluation of the validation split that gives `keys`."""
    parts = {
        "dialogues" if SECTION_OF[key] == "Greedy self-play" else "replies"
        for key in set(keys) - {"perplexity"}
    }
    return EvaluateSettings(split="validation").changed(
        measure="all" if len(parts) == 2 else next(iter(parts), "perplexity"),
        beam=None if any(key.endswith("_beam") for key in keys) else 1,
        runs=settings.runs,
        pairs=settings.pairs,
        openers=settings.openers,
    )


def ranked(mixtures: Sequence[Entry], keys: Sequence[str]) -> list[Entry]:
    """The mixtures, best first, each with its "figures" over seeds, its "mean_rank" and whether it is on the
    Pareto "front". One with any trial that failed or collapsed has none of these, and comes last."""
    sound = [mixture for mixture in mixtures if all(t["status"] == "finished" for t in mixture["trials"])]
    figures = [_over_seeds([trial["figures"] for trial in mixture["trials"]]) for mixture in sound]
    signs = np.array([-1 if key in LOWER_IS_BETTER else 1 for key in keys])
    scores = signs * np.array([[own[key]["mean"] for key in keys] for own in figures]).reshape(-1, len(keys))
    entries = []
    for mixture, own, score in zip(sound, figures, scores, strict=True):
        # Ties share places. Whatever beats a mixture outright ranks above it, so the first is on the front.
        places = (scores > score).sum(0) + ((scores == score).sum(0) + 1) / 2
        beaten = ((scores >= score).all(1) & (scores > score).any(1)).any()
        entry = mixture | {"figures": own, "mean_rank": float(places.mean()), "front": not beaten}
        entries.append(((places.mean(), *places), entry))
    unranked: Entry = {"figures": {}, "mean_rank": None, "front": False}
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])] + [
        mixture | unranked for mixture in mixtures if mixture not in sound
    ]


def _over_seeds(trials: Sequence[Mapping[str, float]]) -> dict[str, dict[str, float]]:
    columns = {key: [trial[key] for trial in trials] for key in trials[0]}
    return {key: {"mean": fmean(v), "low": min(v), "high": max(v)} for key, v in columns.items()}


def ranking_rows(results: Entry) -> list[list[str]]:
    """A sweep as a table: a heading, the starting model, and then the mixtures in order."""
    keys, varied = list(results["start"]), list(results["mixtures"][0]["weights"])
    heading = [f"{key} {'↓' if key in LOWER_IS_BETTER else '↑'}" for key in keys]
    start = [f"{results['start'][key]:.{FIGURES[key].digits}f}" for key in keys]
    rows = [["", *varied, *heading, "mean rank"], ["start", *["-"] * len(varied), *start, "-"]]
    for place, mixture in enumerate(results["mixtures"], 1):
        weights = [f"{weight:g}" for weight in mixture["weights"].values()]
        if mixture["mean_rank"] is None:
            fault = next(trial["status"] for trial in mixture["trials"] if trial["status"] != "finished")
            rows.append([fault, *weights, *["-"] * (len(keys) + 1)])
            continue
        cells = []
        for key in keys:
            figure, digits = mixture["figures"][key], FIGURES[key].digits
            spread = f" ({figure['low']:.{digits}f}-{figure['high']:.{digits}f})"
            cells.append(f"{figure['mean']:.{digits}f}" + spread * (len(mixture["trials"]) > 1))
        mark = " chosen" if place == 1 else " front" if mixture["front"] else ""
        rows.append([f"{place}{mark}", *weights, *cells, f"{mixture['mean_rank']:.2f}"])
    return rows
