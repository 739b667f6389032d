"""Comparing mixtures. Their rewards are on different scales, so only figures of `evaluate` are used."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rejoinder.envs.games import ROLE, TASK
from rejoinder.errors import RejoinderError, unknown
from rejoinder.evaluation.glossary import FIGURES, REWARD, SECTIONS, SELF_PLAY, Figure, figure_named
from rejoinder.rewards.catalogue import MODEL_REWARDS, REWARDS, parse_terms
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.sweep import SweepSettings
from rejoinder.settings.train import TrainSettings

SECTION_OF = {figure.key: section for section, figures in SECTIONS.items() for figure in figures}
RANKABLE = [key for key, figure in FIGURES.items() if figure.better]

Entry = dict[str, Any]


def rewards_among(asked: Sequence[str]) -> list[str]:
    """A name that is both, as reuse is, means the figure."""
    specs = [key.removeprefix(REWARD) for key in dict.fromkeys(asked) if key not in FIGURES]
    return [spec for spec in specs if ":" in spec or spec.partition("(")[0] in (*REWARDS, *MODEL_REWARDS)]


def objectives(asked: Sequence[str], env: str, labelled: bool, role: str | None = None) -> list[str]:
    """By default one figure of what the training is for, and guards against the usual ways to fake it.
    In a task, `role` is the learner's, "outcome" its reward, and an unknown name one of its figures."""
    if role is not None:
        asked = [_in_a_task(key, role) for key in asked or ["outcome"]]
    rewards = dict(zip(specs := rewards_among(asked), parse_terms(specs), strict=True))
    keys = [
        key
        if key in FIGURES or (spec := key.removeprefix(REWARD)) not in rewards
        else REWARD + rewards[spec].name
        for key in asked
    ]
    for key in keys:
        if not (role and key.startswith((ROLE, TASK))) and key not in (
            *RANKABLE,
            *(REWARD + term.name for term in rewards.values()),
        ):
            raise unknown("figure to rank by", key, [*RANKABLE, *REWARDS])
        if SECTION_OF.get(key) == "Control" and not labelled:
            raise RejoinderError(f"--rank-by {key} needs a model that takes labels.")
    if keys:
        return list(dict.fromkeys(keys))
    if env == "dialogue":
        return ["turns_strict", "context_match", "distinct_2"]
    guards = ["context_match_sampled", "distinct_2_sampled"]
    return ["control_any", *guards] if labelled else [*guards, "perplexity"]


def _in_a_task(key: str, role: str) -> str:
    if key == "outcome":
        return ROLE + role
    return key if key in FIGURES or key.startswith((ROLE, TASK)) or rewards_among([key]) else TASK + key


def measuring(keys: Sequence[str], settings: SweepSettings, training: TrainSettings) -> EvaluateSettings:
    """The cheapest evaluation of the validation split that gives `keys`. A task is played against the first
    partner of the training."""
    parts = {
        "dialogues" if SECTION_OF[key] == SELF_PLAY else "replies"
        for key in SECTION_OF.keys() & set(keys) - {"perplexity"}
    }
    return EvaluateSettings(split="validation").changed(
        measure="all" if len(parts) == 2 else next(iter(parts), "perplexity"),
        beam=None if any(key.endswith("_beam") for key in keys) else 1,
        reward=rewards_among([key for key in settings.rank_by if key != "outcome"]),
        task=training.task,
        role=training.role,
        partner=next(iter(training.partner), None) if training.task else None,
        partner_prompt=training.partner_prompt if training.task else None,
        games=settings.pairs,
        runs=settings.runs,
        pairs=settings.pairs,
        openers=settings.openers,
    )


def ranked(mixtures: Sequence[Entry], keys: Sequence[str]) -> list[Entry]:
    """The mixtures, best first, each with its "figures" over seeds, its "mean_rank" and whether it is on the
    Pareto "front". One with any trial that failed or collapsed has none of these, and comes last."""
    sound = [mixture for mixture in mixtures if all(t["status"] == "finished" for t in mixture["trials"])]
    figures = [_over_seeds(mixture["trials"]) for mixture in sound]
    signs = np.array([figure_named(key).better for key in keys])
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


def _over_seeds(trials: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    """Each figure's mean and range over the seeds, and the mean ends of its 95% intervals if it has any."""
    found = {}
    for key in trials[0]["figures"]:
        values, ends = (
            [trial["figures"][key] for trial in trials],
            [t.get("intervals", {}).get(key) for t in trials],
        )
        interval = np.mean(ends, 0).tolist() if all(ends) else None
        found[key] = {"mean": fmean(values), "low": min(values), "high": max(values), "interval": interval}
    return found


def has_a_winner(results: Mapping[str, Any]) -> bool:
    """Whether any mixture is better than the starting model on a figure that it is ranked by, so clearly
    that their intervals do not overlap. Figures without intervals count only if there are no others."""
    starts = {
        key: ends for key in results["rank_by"] if (ends := results.get("start_intervals", {}).get(key))
    }
    for figures in filter(None, (mixture["figures"] for mixture in results["mixtures"])):
        for key in starts or results["rank_by"]:
            own = figures[key].get("interval") or (figures[key]["low"], figures[key]["high"])
            start = starts.get(key) or [results["start"][key]] * 2
            if own[0] > start[1] if figure_named(key).better > 0 else own[1] < start[0]:
                return True
    return False


NOTHING_WON = (
    "Nothing won: no mixture is clearly better than the starting model on a figure that they are ranked by, "
    "so their order may be chance. Train for more --steps, measure more --pairs, or try other weights."
)


def ranking_rows(results: Entry) -> list[list[str]]:
    """A sweep as a table: a heading, the starting model, and then the mixtures in order."""
    figures, varied = list(map(figure_named, results["start"])), list(results["mixtures"][0]["weights"])

    def cell(figure: Figure, value: float, interval: Sequence[float] | None) -> str:
        return figure.shown(value) + (f" [{', '.join(map(figure.shown, interval))}]" if interval else "")

    start = [cell(f, results["start"][f.key], results.get("start_intervals", {}).get(f.key)) for f in figures]
    heading = [
        figure.key + figure.arrow + "†" * (figure.key in results.get("trained_on", ())) for figure in figures
    ]
    rows, won = (
        [["", *varied, *heading, "mean rank"], ["start", *["-"] * len(varied), *start, "-"]],
        has_a_winner(results),
    )
    for place, mixture in enumerate(results["mixtures"], 1):
        weights = [f"{weight:g}" for weight in mixture["weights"].values()]
        if mixture["mean_rank"] is None:
            fault = next(trial["status"] for trial in mixture["trials"] if trial["status"] != "finished")
            rows.append([fault, *weights, *["-"] * (len(figures) + 1)])
            continue
        cells = []
        for figure, own in ((figure, mixture["figures"][figure.key]) for figure in figures):
            spread = f" ({figure.shown(own['low'])}-{figure.shown(own['high'])})" * (
                len(mixture["trials"]) > 1
            )
            cells.append(cell(figure, own["mean"], own.get("interval")) + spread)
        mark = "" if not won else " chosen" if place == 1 else " front" if mixture["front"] else ""
        rows.append([f"{place}{mark}", *weights, *cells, f"{mixture['mean_rank']:.2f}"])
    return rows
