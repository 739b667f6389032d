"""An evaluation as tables."""

import textwrap
from collections.abc import Iterator
from typing import Any

from rejoinder.corpora.loading import SYNTHETIC
from rejoinder.envs.games import game_text
from rejoinder.evaluation.glossary import Figure, caveats, sections
from rejoinder.evaluation.tables import cross_play_rows, figure_rows, names_of
from rejoinder.metrics.diversity import variety_rows
from rejoinder.runtime.terminal import table

MATRIX_LABELS = 10

Entry = dict[str, Any]


def comparison(results: dict[str, Any], brief: bool = False) -> str:
    """`brief` keeps the headline figures, unless there are published ones to set the rest beside."""
    models = results["models"]
    names = names_of(models)
    published = any(model.get("published") for model in models)
    parts = ["\n".join([*_heading(results), *caveats(results)]), _figures(results, names, brief, published)]
    if len(models) > 1:
        unit = "scenarios or dialogues" if "task" in results else "dialogues"
        parts[-1] += f"\nAgainst {names[0]}, by paired bootstrap over {unit}: * p < 0.05, ** p < 0.001."
    if published:
        parts[-1] += (
            "\nIn brackets: the published figure, from the paper's own tokeniser, vectors, judge and data."
        )
    if groups := results.get("over_seeds"):
        heading, *rows = figure_rows(results, groups)
        parts.append(table([["Mean ± standard deviation over seeds", *heading[1:]], *rows]))
    if not brief and (rows := cross_play_rows(results)):
        parts.append(table(rows))
    if not brief and results["pairs"]:
        rows = _rows(results, lambda model, figure: figure.shown(model["unseen"].get(figure.key)))
        parts.append(table([[f"On the {results['unseen_pairs']:,} pairs not in train", *names], *rows]))
    for name, model in zip(names, models, strict=True):
        if not brief or "labels_beam" in model.get("published", {}):
            parts += _by_label(name, model)
        for way in ("sampled",) * (model is models[-1]) if brief else ("sampled", "beam"):
            if variety := model.get(f"variety_{way}"):
                heading, *rows = variety_rows(variety)
                parts.append(table([[f"{name}, {way}", *heading[1:]], *rows], left=3))
    parts.append("\n".join(_samples(results["samples"], names)))
    for name, games in zip(names, results.get("task", {}).get("samples", ()), strict=False):
        parts.append(f"{name}:\n" + textwrap.indent(game_text(games[0]), "    "))
    parts += [
        f"{name} COLLAPSED in training: {m['collapse']}."
        for name, m in zip(names, models, strict=True)
        if m["collapse"]
    ]
    return "\n\n".join(filter(None, parts))


def _heading(results: dict[str, Any]) -> Iterator[str]:
    if not (corpus := results["corpus"]):
        return
    corpus += " (synthetic and model-written)" * (corpus in SYNTHETIC)
    sampled = (
        f", sampled from {results['pairs_in_split']:,}"
        if results["pairs"] < results["pairs_in_split"]
        else ""
    )
    yield f"{corpus}, {results['split']} split: {results['pairs']:,} replies{sampled}."
    if judge := results.get("judge"):
        source = "model-labelled" if judge["model_labelled"] else "real"
        yield (
            f"The judge is {judge['accuracy']:.3f} accurate on {source} replies; always giving the commonest "
            f"{judge['label_set']} scores {judge['majority']:.3f}."
        )
    if "real_context_match" in results:
        yield f"Real replies have a context match of {results['real_context_match']:.3f}."
    if "beam" in results:
        yield f"Sampled: the mean of {results['runs']} runs. Beam: {results['beam']} wide."
        yield f"Word vectors: {results['vectors']}."
    if "openers" in results:
        kind = (
            "that open no training dialogue"
            if results["openers_unseen"]
            else "all of which also occur in train"
        )
        yield f"Self-play starts from {results['openers']:,} first turns {kind}."


def _rows(results: dict[str, Any], cell: Any, wanted: Any = lambda figure: True) -> list[list[str]]:
    rows, models = [], results["models"]
    for title, figures in sections(results).items():
        section = [
            [f"  {figure.title}{figure.arrow}", *(cell(model, figure) for model in models)]
            for figure in figures
            if wanted(figure)
        ]
        if section := [row for row in section if any(text.strip() != "-" for text in row[1:])]:
            rows += [[title], *section]
    return rows


def _figures(results: dict[str, Any], names: list[str], brief: bool, published: bool) -> str:
    models = results["models"]

    def cell(model: Entry, figure: Figure) -> str:
        if model.get(figure.key) is None:
            return "-  "
        text, p = figure.shown(model[figure.key]), model["p_values"].get(figure.key, 1)
        if not brief and figure.key in model["intervals"]:
            text += " [{}, {}]".format(*map(figure.shown, model["intervals"][figure.key]))
        if (theirs := model.get("published", {}).get(figure.key)) is not None:
            text += f" ({figure.shown(theirs)})"
        return (
            "†" * (figure.key in model.get("trained_on", ()))
            + text
            + ("**" if p < 0.001 else "* " if p < 0.05 else "  ")
        )

    def wanted(figure: Figure) -> bool:
        return (
            not brief or figure.headline or any(figure.key in model.get("published", {}) for model in models)
        )

    return table(
        [
            ["" if brief else "With 95% intervals", *(f"{name}  " for name in names)],
            *_rows(results, cell, wanted),
        ]
    )


def _by_label(name: str, model: Entry) -> Iterator[str]:
    for way in ("beam", "sampled"):
        if not (report := model.get(f"labels_{way}")):
            continue
        theirs, labels = model.get("published", {}).get(f"labels_{way}", {}), list(report["labels"])
        judged = [f"as {label}" for label in labels] if len(labels) <= MATRIX_LABELS else []
        rows = [[f"{name}, {way}", "share", "precision", "recall", "F1", *judged]]
        for index, (label, figures) in enumerate(report["labels"].items()):
            scores = [
                f"{figures[key]:.3f}"
                + (f" ({theirs[label][key]:.3f})" if key in theirs.get(label, {}) else "")
                for key in ("precision", "recall", "f1")
            ]
            rows.append(
                [
                    f"  {label}",
                    f"{figures['share']:.0%}",
                    *scores,
                    *map(str, report["confusion"][index] if judged else ()),
                ]
            )
        yield table(rows) + f"\nWeighted F1 {report['weighted_f1']:.3f}, macro-F1 {report['macro_f1']:.3f}."


def _samples(samples: list[dict[str, Any]], names: list[str]) -> Iterator[str]:
    width = max(map(len, names))
    for sample in samples:
        yield f"> {textwrap.shorten(sample['context'][-1], 100)}" + (
            f"   [reply as: {sample['act']}]" if sample["act"] else ""
        )
        for name, reply in zip(names, sample["replies"], strict=True):
            yield f"    {name:<{width}}  {reply}"
