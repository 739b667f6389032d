"""What the report says about one folder. All text here is plain; the template escapes it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

from rejoinder.agents.pretrained.base import is_downloaded
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.glossary import SECTIONS, Figure, caveats
from rejoinder.evaluation.ranking import ranking_rows
from rejoinder.metrics.diversity import variety_rows
from rejoinder.reports import charts
from rejoinder.reports.transcripts import Transcripts, transcripts
from rejoinder.runtime.board import read_curves
from rejoinder.runtime.files import read_json
from rejoinder.runtime.outputs import CARD, RUN, SWEEP
from rejoinder.storage.model import WEIGHTS, Card, load_model, read_card

RESULTS = "results.json"


@dataclass
class Learning:
    title: str
    legend: dict[str, str]
    """The colour of each name."""
    picture: str


@dataclass
class Section:
    name: str
    kind: str
    cards: dict[str, Card]
    results: dict[str, Any] | None = None
    comparison: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Rows of figures, by heading."""
    confusions: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    variety: dict[str, list[list[str]]] = field(default_factory=dict)
    retrained: list[str] = field(default_factory=list)
    """The models that are no longer those that the stored results measured."""
    sweep: dict[str, Any] | None = None
    learning: list[Learning] = field(default_factory=list)
    talks: dict[str, Transcripts] = field(default_factory=dict)


def section_of(directory: Path) -> Section:
    marker = next((directory / name for name in (SWEEP, RUN) if (directory / name).exists()), None)
    if marker is None:
        return _of_models("model", directory, {directory.resolve().name: directory})
    try:
        return _of_sweep(directory) if marker.name == SWEEP else _of_run(directory)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise RejoinderError(f"The results in {directory} are damaged: {error!r}.") from error


def _of_models(kind: str, directory: Path, models: Mapping[str, Path]) -> Section:
    cards = {name: read_card(path) for name, path in models.items()}
    section = Section(directory.resolve().name, kind, cards)
    tuned = [name for name, card in cards.items() if card.job["command"] == "train"]
    for title, names in (("Pretraining", [name for name in cards if name not in tuned]), ("Tuning", tuned)):
        colours = dict(zip(names, cycle(charts.COLOURS)))
        section.learning += _learning(title, {name: models[name] for name in names}, colours, colours)
    talkers = [name for name in tuned or list(cards)[-1:] if _can_talk(cards[name])]
    section.talks = {name: transcripts(load_model(models[name], "cpu")) for name in talkers}
    return section


def _can_talk(card: Card) -> bool:
    """A report imports no policy of the user's, and downloads no base model."""
    return bool(card.architecture or (card.base and is_downloaded(card.base.name, card.base.revision)))


def _learning(
    title: str, models: Mapping[str, Path], colours: Mapping[str, str], legend: dict[str, str]
) -> Iterator[Learning]:
    if figure := charts.learning({name: read_curves(path) for name, path in models.items()}, colours):
        yield Learning(title, legend, charts.svg(figure))


def _of_run(directory: Path) -> Section:
    plan = read_json(directory / RUN)
    # Models that were trained into the folder later are shown too.
    found = {path.parent.name: path.parent for path in sorted(directory.glob(f"*/{CARD}"))}
    models = {name: found[name] for name in [*plan.get("stages", ()), *found] if name in found}
    if not models:
        raise RejoinderError(
            f"{directory} holds no finished model yet. If it was interrupted, repeat that command."
        )
    section = _of_models(f"recipe: {plan['recipe']}" if "recipe" in plan else "run", directory, models)
    results = read_json(directory / RESULTS) if (directory / RESULTS).exists() else None
    section.retrained = _retrained(directory, results["job"]["weights"]) if results else []
    if results and not section.retrained:
        section.results, section.caveats = results, caveats(results)
        for title, figures in SECTIONS.items():
            if rows := [row for figure in figures if (row := _row(figure, results["models"]))]:
                section.comparison[title] = rows
        for entry in results["models"]:
            if entry.get("labels_any"):
                section.confusions[entry["stage"]] = charts.svg(charts.confusion(entry["labels_any"]))
            for way in (way for way in ("sampled", "beam") if entry.get(f"variety_{way}")):
                section.variety[f"{entry['stage']}, {way}"] = variety_rows(entry[f"variety_{way}"])
    return section


def _retrained(directory: Path, measured: Mapping[str, str]) -> list[str]:
    """Of the models named in `measured`, those whose weights are now others."""
    found = {path.parent.name: path.parent for path in directory.glob(f"*/{CARD}")}
    return [
        name for name in measured if name in found and read_card(found[name]).files[WEIGHTS] != measured[name]
    ]


def _row(figure: Figure, entries: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    key = figure.key
    cells = [
        {
            "value": entry.get(key),
            "interval": entry["intervals"].get(key),
            "p": entry["p_values"].get(key),
            "published": entry.get("published", {}).get(key),
        }
        for entry in entries
    ]
    return {"figure": figure, "cells": cells} if any(cell["value"] is not None for cell in cells) else None


def _of_sweep(directory: Path) -> Section:
    results = read_json(directory / SWEEP)
    if "mixtures" not in results:
        raise RejoinderError(f"The sweep in {directory} has not finished. Repeat its command to continue it.")
    found = {path.name: path for path in directory.iterdir()}
    if retrained := _retrained(directory, results.get("weights", {})):
        return Section(directory.resolve().name, "a sweep of reward weights", {}, retrained=retrained)
    colours: dict[str, str] = {}
    faults = []
    for place, mixture in enumerate(results["mixtures"]):
        colour = charts.GREY if not mixture["front"] else charts.BLUE if place else charts.ORANGE
        colours |= {trial["name"]: colour for trial in mixture["trials"] if trial["name"] in found}
        faults += [trial for trial in mixture["trials"] if trial["status"] != "finished"]
    front = charts.front(results)
    section = Section(directory.resolve().name, "a sweep of reward weights", {})
    section.sweep = results | {
        "rows": ranking_rows(results),
        "faults": faults,
        "front": front and charts.svg(front),
        "legend": {"chosen": charts.ORANGE, "on the front": charts.BLUE, "the rest": charts.GREY},
    }
    trials = {name: found[name] for name in colours}
    section.learning += _learning("Trials", trials, colours, section.sweep["legend"])
    if (
        results["chosen"]
        and (name := results["chosen"]["model"]) in found
        and _can_talk(read_card(found[name]))
    ):
        section.talks[name] = transcripts(load_model(found[name], "cpu"))
    return section
