"""The part of `evaluate` that plays a task: each model against the partner, and against each other."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from rejoinder.envs.checked_task import CheckedTask
from rejoinder.envs.games import Game, game_columns
from rejoinder.evaluation.reply_figures import Figures
from rejoinder.jobs.games import GAMES_AT_ONCE, decoding_for, evenly, play, seated
from rejoinder.jobs.partners import Speaker
from rejoinder.metrics.bootstrap import interval
from rejoinder.metrics.measure import Measure, ratio_of
from rejoinder.runtime.terminal import progress
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.storage.model import Model

SHOWN = 3


def game_figures(
    task: CheckedTask, models: Sequence[Model], partner: Speaker | None, settings: EvaluateSettings
) -> tuple[list[Figures], dict[str, Any]]:
    """Each model's figures, and what the result says under "task". All pairs play the same scenarios."""
    scenarios = task.scenarios(settings.split)
    order = list(evenly(scenarios, min(settings.games, settings.runs * len(scenarios)), settings.seed))
    decoding = decoding_for(task, {"max_tokens": settings.max_tokens})
    pairs = list(product(range(len(models)), repeat=2)) if len(models) > 1 else []
    once = order[: len(scenarios)]

    def games(model: Model, other: Speaker | None, indices: list[int], own: EvaluateSettings) -> list[Game]:
        players, found = seated(task, model, other, own, decoding, own.partner_prompt), []
        for first in range(0, len(indices), GAMES_AT_ONCE):
            chosen = [scenarios[index] for index in indices[first : first + GAMES_AT_ONCE]]
            found += play(task, chosen, model, players, (settings.seed, first))
            bar.update(len(chosen))
        return found

    with progress("games", len(models) * len(order) + len(pairs) * len(once), unit="game") as bar:
        played = [games(model, partner, order, settings) for model in models]
        plain = replace(settings, look_ahead=0, partner_prompt=None)
        crossed = [_measures(games(models[own], models[other], once, plain), once) for own, other in pairs]
    figures = [Figures(_measures(own, order)) for own in played]
    return figures, {
        "name": task.name,
        "role": task.role(settings.role),
        "partner": None
        if partner is None
        else str(getattr(partner, "directory", settings.partner or "a function")),
        "look_ahead": settings.look_ahead,
        "temperature": decoding.temperature,
        "scenarios": len(set(order)),
        "games": len(order),
        "figures": list(dict.fromkeys(key for own in figures for key in own.measures)),
        "samples": [own[:SHOWN] for own in played],
        "cross_play": [
            {"model": own, "partner": other}
            | {key: measure.value for key, measure in measures.items()}
            | {"intervals": {key: interval(measure, settings.seed) for key, measure in measures.items()}}
            for (own, other), measures in zip(pairs, crossed, strict=True)
        ],
    }


def _measures(games: Sequence[Game], scenarios: Sequence[int]) -> dict[str, Measure]:
    """A scenario's games are resampled together. A figure's mean is over the games that have it."""
    return {
        key: ratio_of([value or 0 for value in column], [value is not None for value in column]).grouped(
            np.array(scenarios)
        )
        for key, column in game_columns(games).items()
    }
