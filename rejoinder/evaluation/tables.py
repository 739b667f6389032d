"""An evaluation as a table for a paper or a spreadsheet. Names stay text in each format."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rejoinder.evaluation.glossary import GAMES, SELF_PLAY, Figure, sections
from rejoinder.evaluation.sheets import inert

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"} | {
    mark: f"\\{mark}" for mark in "&%$#_{}"
}
_LATEX |= {"±": r"$\pm$", "↑": r"$\uparrow$", "↓": r"$\downarrow$", "†": r"$^\dagger$"}


def names_of(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """As much of the end of each model's path as tells them apart."""
    paths = [Path(entry["model"]).parts for entry in entries]
    depth = next((n for n in range(1, 9) if len({parts[-n:] for parts in paths}) == len(set(paths))), 9)
    names = [str(Path(*parts[-depth:])) for parts in paths]
    return [
        f"{name} ({e['count']} seeds)" if e.get("count", 1) > 1 else name
        for name, e in zip(names, entries, strict=True)
    ]


def cell(entry: Mapping[str, Any], figure: Figure) -> str:
    """With its spread over seeds, or else its 95% interval."""
    text = figure.shown(entry.get(figure.key))
    if (spread := entry.get("spread", {}).get(figure.key)) is not None:
        text += f" ± {figure.shown(spread)}"
    elif ends := entry.get("intervals", {}).get(figure.key):
        text += f" [{figure.shown(ends[0])}, {figure.shown(ends[1])}]"
    return text + "†" * (figure.key in entry.get("trained_on", ()))


def _measured(results: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> list[Figure]:
    return [
        figure._replace(title="self-play: " * (section == SELF_PLAY) + figure.title)
        for section, figures in sections(results).items()
        for figure in figures
        if any(entry.get(figure.key) is not None for entry in entries)
    ]


def figure_rows(results: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    rows = [[f.title + f.arrow, *(cell(entry, f) for entry in entries)] for f in _measured(results, entries)]
    return [["", *names_of(entries)], *rows]


def cross_play_rows(results: Mapping[str, Any]) -> list[list[str]]:
    """A row for each model in its role against each in the others; none for a single model."""
    task, names = results.get("task", {}), names_of(results["models"])
    if not (pairs := task.get("cross_play")):
        return []
    figures = sections(results)[GAMES]
    rows = [
        [f"{names[p['model']]} v {names[p['partner']]}", *(cell(p, figure) for figure in figures)]
        for p in pairs
    ]
    return [[f"Cross-play, the first as {task['role']}", *(figure.title for figure in figures)], *rows]


def exported(results: Mapping[str, Any], kind: str) -> str:
    """ "csv" has a line for each model and figure; "markdown" and "latex" a column for each model."""
    entries = results.get("over_seeds") or results["models"]
    if kind == "csv":
        return _csv(results, entries)
    heading, *rows = ([" ".join(text.split()) for text in row] for row in figure_rows(results, entries))
    if kind == "markdown":
        escaped = [
            [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text) for text in row] for row in (heading, *rows)
        ]
        return "\n".join(
            f"| {' | '.join(row)} |" for row in (escaped[0], ["---"] * len(heading), *escaped[1:])
        )
    lines = [
        " & ".join(text.translate(str.maketrans(_LATEX)) for text in row) + r" \\" for row in (heading, *rows)
    ]
    start = rf"\begin{{tabular}}{{l{'r' * len(entries)}}}"
    return "\n".join([start, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}"])


def _csv(results: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["model", "figure", "value", "low", "high", "p_value", "seeds", "spread", "trained_on"])
    for name, entry in zip(
        names_of([entry | {"count": 1} for entry in map(dict, entries)]), entries, strict=True
    ):
        for key in (
            figure.key for figure in _measured(results, entries) if entry.get(figure.key) is not None
        ):
            ends, p, spread = (entry.get(kind, {}).get(key) for kind in ("intervals", "p_values", "spread"))
            trained = key in entry.get("trained_on", ())
            writer.writerow(
                [
                    inert(name),
                    inert(key),
                    entry[key],
                    *(ends or ("", "")),
                    p,
                    entry.get("count", 1),
                    spread,
                    trained,
                ]
            )
    return text.getvalue().rstrip("\n")
