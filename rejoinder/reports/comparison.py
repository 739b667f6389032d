"""The report's table of a stored evaluation. All text here is plain; the template escapes it."""

from collections.abc import Mapping
from typing import Any

from rejoinder.evaluation.glossary import GAMES, SELF_PLAY, Figure, sections

Entry = Mapping[str, Any]


def comparison(results: Entry) -> dict[str, list[dict[str, Any]]]:
    """Rows by heading. Each has its `figure`, what it was measured `on`, and a cell for each model."""
    models = results["models"]
    found: dict[str, list[dict[str, Any]]] = {}
    for title, figures in sections(results).items():
        rows = [
            {
                "figure": figure,
                "on": _sample(results, title, figure),
                "cells": [_cell(m, models[0], figure) for m in models],
            }
            for figure in figures
            if any(model.get(figure.key) is not None for model in models)
        ]
        found |= {title: rows} if rows else {}
    return found


def _sample(results: Entry, section: str, figure: Figure) -> str:
    if section == GAMES:
        return f"{results['task']['games']:,} games"
    if section == SELF_PLAY:
        return f"{results['openers']:,} dialogues"
    if figure.key == "control_any":
        asked = next(model for model in results["models"] if "control_any" in model)
        return f"{asked['any_label_replies']:,} replies" if "any_label_replies" in asked else "every label"
    runs = results.get("runs", 1) if figure.key.endswith("_sampled") or section == "Rewards" else 1
    return f"{results['pairs']:,} replies" + f" × {runs} runs" * (runs > 1)


def _cell(model: Entry, first: Entry, figure: Figure) -> dict[str, Any]:
    key, value, p = figure.key, model.get(figure.key), model["p_values"].get(figure.key)
    compared = model is not first and value is not None and first.get(key) is not None
    change = (
        value - first[key]
        if compared and (key != "perplexity" or model.get("same_vocabulary", True))
        else None
    )
    significant = change is not None and p is not None and p < 0.05
    return {
        "value": figure.shown(value) + "†" * (key in model.get("trained_on", ())),
        "interval": ", ".join(map(figure.shown, model["intervals"].get(key, ()))),
        "change": None if change is None else figure.shown(change, "+"),
        "stars": ("**" if p < 0.001 else "*") if significant else "",
        "verdict": ("better" if change * figure.better > 0 else "worse")
        if change and (significant or p is None) and figure.better
        else "",
        "unseen": None if model["unseen"].get(key) is None else figure.shown(model["unseen"][key]),
        "published": None if key not in model.get("published", {}) else figure.shown(model["published"][key]),
    }
