"""Plots, for the report and for TensorBoard. They use no global state of pyplot's, and need no screen."""

import base64
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from rejoinder.evaluation.ranking import LOWER_IS_BETTER
from rejoinder.runtime.board import Curves
from rejoinder.runtime.terminal import plain

BLUE, ORANGE, GREY = "#2563b0", "#d9711a", "#9aa3ad"
COLOURS = (BLUE, ORANGE, "#2e8b57", "#a3479f", "#c23b3b", "#1d9aa8", "#8a6d3b", "#555f6b")
STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a label is not TeX
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser sets the text, and has fonts for every script
    "svg.hashsalt": "rejoinder",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
}
TITLES = {
    "reward/total": "Reward, in training",
    "validation/reward": "Reward, on validation",
    "loss/supervised": "Supervised loss",
    "validation/perplexity": "Validation perplexity",
    "validation/distinct_2": "Distinct-2 of greedy replies",
    "policy/kl": "KL from the start, nats a reply",
    "length/tokens": "Tokens a reply",
}
FAMILIES = {"reward_raw": "{}, unweighted", "accuracy": "Accuracy of the {}"}
COLUMNS, POINTS, MOST_LABELS, NUMBERED_LABELS = 4, 100, 30, 12


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


def _label(text: str, width: int) -> str:
    text = " ".join(plain(text).split())
    return text if len(text) <= width else text[: width - 1] + "…"


@_styled()
def svg(figure: Figure) -> str:
    """As a data address. Inside an <img>, an SVG can neither run nor fetch anything."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


@_styled()
def pixels(figure: Figure) -> np.ndarray:
    """[height, width, 3] uint8"""
    figure.set_dpi(90)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _panels(count: int, columns: int, size: tuple[float, float], left: float) -> tuple[Figure, list[Axes]]:
    """Margins are fixed, in inches: a layout engine would draw everything twice."""
    rows = -(-count // columns)
    width, height = columns * size[0], rows * size[1]
    figure, panels = Figure((width, height)), []
    for index in range(count):
        x, y = index % columns * size[0] + left, (rows - 1 - index // columns) * size[1] + 0.5
        box = (x / width, y / height, (size[0] - left - 0.2) / width, (size[1] - 0.85) / height)
        panels.append(figure.add_axes(box))
        panels[-1].locator_params(nbins=4)
        panels[-1].grid(color="#e8ebef")
        panels[-1].set_axisbelow(True)
    return figure, panels


@_styled()
def learning(runs: Mapping[str, Curves], colours: Mapping[str, str]) -> Figure | None:
    """A panel for each tag and a line for each run, the first run on top."""
    tags = dict.fromkeys(tag for curves in runs.values() for tag in curves)
    titles = {tag: title for tag, title in TITLES.items() if tag in tags}
    for family, title in FAMILIES.items():
        titles |= {tag: title.format(tag.partition("/")[2]) for tag in tags if tag.startswith(f"{family}/")}
    if "policy/kl" in titles:
        titles.pop("loss/supervised", None)
    if not titles:
        return None
    figure, panels = _panels(len(titles), COLUMNS, (2.8, 2.2), 0.62)
    for panel, (tag, title) in zip(panels, titles.items(), strict=True):
        for name, curves in reversed(list(runs.items())):
            if tag in curves:
                points = np.array(sorted(curves[tag].items()))
                means = np.array([part.mean(0) for part in np.array_split(points, min(POINTS, len(points)))])
                marker = "o" if len(points) < 12 else None
                panel.plot(*means.T, color=colours[name], linewidth=1.3, marker=marker, markersize=3)
        panel.set(title=_label(title, 36), xlabel="update")
    return figure


@_styled()
def confusion(report: Mapping[str, Any]) -> Figure:
    """Of a `control_report`. Each row shows where the replies that were asked for one label went."""
    counts = np.array(report["confusion"], dtype=float)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:MOST_LABELS])
    listed = report.get("confusion_labels", list(report["labels"]))
    names = [_label(listed[label], 18) for label in shown]
    shares, side = shares[np.ix_(shown, shown)], min(7.0, 2.2 + 0.4 * len(shown))
    figure = Figure((side, side), layout="constrained")
    panel = figure.add_subplot(aspect="equal")
    panel.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
    centres = np.arange(len(shown)) + 0.5
    panel.set_xticks(centres, names, rotation=40, ha="right", rotation_mode="anchor")
    panel.set_yticks(centres, names)
    panel.invert_yaxis()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    part = f" ({len(shown)} of {len(report['labels'])} labels)" if len(shown) < len(counts) else ""
    panel.set(xlabel="judged as", ylabel="asked for" + part)
    if len(shown) <= NUMBERED_LABELS:
        for (row, column), share in np.ndenumerate(shares):
            colour = "white" if share > 0.55 else "#1c2430"
            panel.text(column + 0.5, row + 0.5, f"{share:.0%}", ha="center", va="center", color=colour)
    return figure


@_styled()
def front(results: Mapping[str, Any]) -> Figure | None:
    """A sweep's mixtures, by their place in the ranking, for each pair of the first four figures."""
    keys = results["rank_by"] if len(results["rank_by"]) > 1 else list(results["start"])
    pairs = list(combinations(keys[:4], 2))
    mixtures = [mixture for mixture in results["mixtures"] if mixture["figures"]]
    if not pairs or not mixtures:
        return None
    figure, panels = _panels(len(pairs), 3, (3.73, 3.3), 0.8)
    for panel, pair in zip(panels, pairs, strict=True):
        marks = {"start": [results["start"][key] for key in pair]}
        panel.plot(*marks["start"], "s", color="#1c2430", markersize=5)
        for place, mixture in reversed(list(enumerate(mixtures, 1))):
            x, y = (mixture["figures"][key] for key in pair)
            colour = ORANGE if place == 1 else BLUE if mixture["front"] else GREY
            panel.plot([x["low"], x["high"]], [y["mean"]] * 2, color=colour, linewidth=0.8, alpha=0.5)
            panel.plot([x["mean"]] * 2, [y["low"], y["high"]], color=colour, linewidth=0.8, alpha=0.5)
            panel.plot(x["mean"], y["mean"], "o", color=colour, markersize=6)
            marks[str(place)] = [x["mean"], y["mean"]]
        for text, (across, up) in marks.items():
            panel.annotate(text, (across, up), (4, 4), textcoords="offset points")
        words = [f"{key} ({'lower' if key in LOWER_IS_BETTER else 'higher'} is better)" for key in pair]
        panel.set(xlabel=words[0], ylabel=textwrap.fill(words[1], 42))
        panel.margins(0.12)
    return figure
