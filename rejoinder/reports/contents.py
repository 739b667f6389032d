"""What the report says about some folders. All text here is plain; the template escapes it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rejoinder.agents.pretrained.base import is_downloaded
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.glossary import FIGURES, caveats
from rejoinder.evaluation.ranking import NOTHING_WON, has_a_winner, ranking_rows
from rejoinder.evaluation.seeds import lineage, over_seeds
from rejoinder.evaluation.tables import cell, cross_play_rows, figure_rows, names_of
from rejoinder.metrics.diversity import variety_rows
from rejoinder.reports import charts
from rejoinder.reports.comparison import comparison
from rejoinder.reports.dashboard import kept_figures
from rejoinder.reports.transcripts import Transcripts, transcripts
from rejoinder.runtime.board import read_curves
from rejoinder.runtime.files import read_json
from rejoinder.runtime.outputs import CARD, RUN, SWEEP, purpose
from rejoinder.settings.base import non_defaults
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.model import WEIGHTS, Card, load_model, read_card

RESULTS = "results.json"
DEPTH = 3
"""A folder of other folders is searched this deep."""
Table = list[list[str]]


@dataclass
class Learning:
    title: str
    legend: dict[str, str]
    """The colour of each name."""
    pictures: dict[str, str]


@dataclass
class Section:
    name: str
    kind: str
    cards: dict[str, Card] = field(default_factory=dict)
    training: dict[str, str] = field(default_factory=dict)
    """How each model was made."""
    validation: Table | None = None
    """The figures that training itself took, for models that have no evaluation."""
    results: dict[str, Any] | None = None
    comparison: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    confusions: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    variety: dict[str, Table] = field(default_factory=dict)
    retrained: list[str] = field(default_factory=list)
    """The models that are no longer those that the stored results measured."""
    sweep: dict[str, Any] | None = None
    learning: list[Learning] = field(default_factory=list)
    talks: dict[str, Transcripts] = field(default_factory=dict)
    games: dict[str, dict[str, list[dict[str, Any]]]] = field(default_factory=dict)
    """Under each heading, columns of games of the same scenarios."""
    cross_play: Table = field(default_factory=list)


def _within(directory: Path, depth: int = DEPTH) -> list[Path]:
    if purpose(directory) in (CARD, RUN, SWEEP) or not directory.is_dir() or not depth:
        return [directory]
    inside = (path for child in sorted(directory.glob("[!.]*/")) for path in _within(child, depth - 1))
    return [path for path in inside if (path / CARD).exists() or purpose(path) in (RUN, SWEEP)] or [directory]


def folders_in(directories: Sequence[Path]) -> list[Path]:
    """Each that is a run, a sweep or a model, and those inside each of the others."""
    return list(dict.fromkeys(path.resolve() for directory in directories for path in _within(directory)))


def sections_of(folders: Sequence[Path]) -> list[Section]:
    """One for each run and sweep, and one for all the lone models, which so share a table and their axes."""
    sections, lone = (
        [],
        [path for path in folders if not any((path / name).exists() for name in (SWEEP, RUN))],
    )
    for directory in (path for path in folders if path not in lone):
        try:
            sections.append(_of_sweep(directory) if (directory / SWEEP).exists() else _of_run(directory))
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise RejoinderError(f"The results in {directory} are damaged: {error!r}.") from error
    if lone:
        names = names_of([{"model": path} for path in lone])
        sections.insert(
            0,
            _of_models(
                Section(", ".join(names), "model" + "s" * (len(lone) > 1)),
                dict(zip(names, lone, strict=True)),
            ),
        )
    return sections


def stored_results(directory: Path) -> tuple[dict[str, Any] | None, list[str]]:
    """A run's evaluation if it still holds, and the models that have been trained again since."""
    if not ((directory / RESULTS).exists() and (directory / RUN).exists()):
        return None, []
    results = read_json(directory / RESULTS)
    if retrained := _retrained(directory, results["job"]["weights"]):
        return None, retrained
    # The folder may have moved since.
    return results | {"models": [m | {"model": str(directory / m["stage"])} for m in results["models"]]}, []


def pooled(evaluations: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Several runs' evaluations as one, if they measured alike."""
    if (
        len(
            {
                (r["corpus"], r["split"], r["pairs"], r.get("beam"), r.get("openers"), _played(r))
                for r in evaluations
            }
        )
        != 1
    ):
        return None
    models = [model for results in evaluations for model in results["models"]]
    rewards = dict.fromkeys(name for results in evaluations for name in results.get("rewards", ()))
    task = {"task": evaluations[0]["task"]} if "task" in evaluations[0] else {}
    return {"models": models, "rewards": list(rewards), "over_seeds": over_seeds(models)} | task


def _played(results: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(results.get("task", {}).get(key) for key in ("name", "role", "games", "look_ahead"))


def seeds_table(sections: Sequence[Section]) -> Table | None:
    results = pooled([section.results for section in sections if section.results])
    return figure_rows(results, results["over_seeds"]) if results and results["over_seeds"] else None


def _of_models(section: Section, models: Mapping[str, Path]) -> Section:
    cards = section.cards = {name: read_card(path) for name, path in models.items()}
    section.training = {name: _training(card) for name, card in cards.items()}
    tuned = [name for name, card in cards.items() if card.job["command"] == "train"]
    for title, names in (("Pretraining", [name for name in cards if name not in tuned]), ("Tuning", tuned)):
        colours = dict(zip(names, charts.palette(len(names)), strict=True))
        section.learning += _learning(title, {name: models[name] for name in names}, colours, colours)
    entries = [
        {"model": name, **lineage(cards[name]), **kept_figures(path, cards[name])}
        for name, path in models.items()
    ]
    # Of several seeds, the first speaks for all.
    firsts = {entry["setup"]: entry["model"] for entry in reversed(entries)}.values()
    talkers = [name for name in tuned or list(cards) if name in firsts and _can_talk(cards[name])]
    if not section.games:
        section.games = {
            f"{name}, on validation scenarios": cards[name].games
            for name in tuned
            if name in firsts and cards[name].games
        }
        section.talks = {
            name: transcripts(load_model(models[name], "cpu")) for name in talkers if not cards[name].games
        }
    if not section.results:
        entries = over_seeds([entry | {"model": models[entry["model"]]} for entry in entries]) or entries
        figures = [
            FIGURES["perplexity"],
            FIGURES["distinct_2"],
            FIGURES["reuse"]._replace(key="reward", title="its own reward", better=0),
        ]
        rows = (
            [name, *(cell(entry, f) for f in figures)]
            for name, entry in zip(names_of(entries), entries, strict=True)
        )
        section.validation = [["", *(figure.title + figure.arrow for figure in figures)], *rows]
    return section


def _training(card: Card) -> str:
    settings, terms = card.job["settings"], card.job.get("terms", {})
    if "objective" in settings:
        return f"{settings['objective']}, on logged conversations"
    if card.job["command"] == "train":
        # As it was written, since a term's options can be all that tells two models apart.
        written = [spec.partition("(")[2].rpartition(")")[0] for spec in settings["reward"]] + [""] * len(
            terms
        )
        mixture = [
            f"{term['weight']:g} × {name}" + f"({options})" * bool(options)
            for (name, term), options in zip(terms.items(), written, strict=False)
        ]
        changed = non_defaults(TrainSettings.of(settings)).items()
        options = ", ".join(
            f"{key} {' '.join(value) if isinstance(value, tuple) else value}"
            for key, value in changed
            if key not in ("reward", "algorithm", "env", "task")
        )
        where = f"at {settings['task']}" if "task" in settings else f"in the {settings['env']} environment"
        return f"{settings['algorithm']} {where}, on {' + '.join(mixture)}" + f"; {options}" * bool(options)
    if base := card.base:
        return f"maximum likelihood; {Path(base.name).name}, " + (
            f"with LoRA of rank {base.lora_rank}" if base.lora_rank else "every weight"
        )
    shape = card.architecture
    return "maximum likelihood; " + (
        f"a {card.size} {shape.policy}" + f" with {shape.cell} cells" * (shape.policy != "transformer")
        if shape
        else "a policy of the user's own"
    )


def _can_talk(card: Card) -> bool:
    """A report imports no policy of the user's, and downloads no base model."""
    return bool(card.architecture or (card.base and is_downloaded(card.base.name, card.base.revision)))


def _learning(
    title: str, models: Mapping[str, Path], colours: Mapping[str, str], legend: dict[str, str]
) -> Iterator[Learning]:
    if figures := charts.learning({name: read_curves(path) for name, path in models.items()}, colours):
        yield Learning(title, legend, {name: charts.svg(figure) for name, figure in figures.items()})


def _of_run(directory: Path) -> Section:
    plan = read_json(directory / RUN)
    # Models that were trained into the folder later are shown too.
    found = {path.parent.name: path.parent for path in sorted(directory.glob(f"*/{CARD}"))}
    models = {name: found[name] for name in [*plan.get("stages", ()), *found] if name in found}
    if not models:
        raise RejoinderError(
            f"{directory} holds no finished model yet. If it was interrupted, repeat that command."
        )
    section = Section(directory.name, plan.get("recipe", "run"))
    section.results, section.retrained = stored_results(directory)
    if results := section.results:
        section.caveats, section.comparison = caveats(results), comparison(results)
        if task := results.get("task"):
            stages = (entry["stage"] for entry in results["models"])
            section.games = {
                f"each as {task['role']}, on {results['split']} scenarios": dict(
                    zip(stages, task["samples"], strict=True)
                )
            }
            section.cross_play = [
                [text.replace(", ", ",\N{NO-BREAK SPACE}") for text in row]
                for row in cross_play_rows(results)
            ]
        for entry in results["models"]:
            if entry.get("labels_any"):
                section.confusions[entry["stage"]] = charts.svg(charts.confusion(entry["labels_any"]))
            for way in (way for way in ("sampled", "beam") if entry.get(f"variety_{way}")):
                section.variety[f"{entry['stage']}, {way}"] = variety_rows(entry[f"variety_{way}"])
    return _of_models(section, models)


def _retrained(directory: Path, measured: Mapping[str, str]) -> list[str]:
    """Of the models named in `measured`, those whose weights are now others."""
    found = {path.parent.name: path.parent for path in directory.glob(f"*/{CARD}")}
    return [
        name for name in measured if name in found and read_card(found[name]).files[WEIGHTS] != measured[name]
    ]


def _of_sweep(directory: Path) -> Section:
    results, section = read_json(directory / SWEEP), Section(directory.name, "a sweep of reward weights")
    if "mixtures" not in results:
        raise RejoinderError(f"The sweep in {directory} has not finished. Repeat its command to continue it.")
    found, section.retrained = (
        {path.name: path for path in directory.iterdir()},
        _retrained(directory, results.get("weights", {})),
    )
    if section.retrained:
        return section
    mixtures, won = results["mixtures"], has_a_winner(results)
    palette = charts.palette(len(mixtures))
    trials = [
        (trial, colour)
        for mixture, colour in zip(mixtures, palette, strict=True)
        for trial in mixture["trials"]
    ]
    colours = {trial["name"]: colour for trial, colour in trials if trial["name"] in found}
    legend = {
        f"{place}: " + ", ".join(f"{name} {weight:g}" for name, weight in mixture["weights"].items()): colour
        for place, (mixture, colour) in enumerate(zip(mixtures, palette, strict=True), 1)
    }
    section.sweep = results | {
        "rows": ranking_rows(results),
        "faults": [trial for trial, _ in trials if trial["status"] != "finished"],
        "front": list(map(charts.svg, charts.front(results, palette))),
        "legend": legend,
        "chosen": results["chosen"] if won else None,
        "verdict": NOTHING_WON if results["chosen"] and not won else None,
    }
    section.learning += _learning("Trials", {name: found[name] for name in colours}, colours, legend)
    if won and (name := results["chosen"]["model"]) in found:
        if (card := read_card(found[name])).games:
            section.games = {f"{name}, on validation scenarios": card.games}
        elif _can_talk(card):
            section.talks[name] = transcripts(load_model(found[name], "cpu"))
    return section
