"""Plots, for the report and for TensorBoard. They use no global state of pyplot's, and need no screen."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure

from rejoinder.evaluation.glossary import figure_named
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
    "reward/total": "Reward a reply, in training",
    "validation/reward": "Reward, on validation",
    "loss/supervised": "Supervised loss",
    "validation/perplexity": "Validation perplexity",
    "pretraining/perplexity": "Validation perplexity",
    "loss/dpo": "DPO loss",
    "loss/weighted": "Weighted loss",
    "validation/accuracy": "Preferences met, on validation",
    "validation/distinct_2": "Distinct-2, on validation",
    "policy/kl": "KL from the start, nats a reply",
    "length/tokens": "Tokens a reply",
}
FAMILIES = {
    "reward_raw": "{}, unweighted",
    "accuracy": "Accuracy of the {}",
    "validation_role": "Reward of {}, on validation",
    "validation_task": "{}, on validation",
}
POINTS, MOST_LABELS, NUMBERED_LABELS = 100, 30, 12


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


def _panel(size: tuple[float, float], left: float) -> tuple[Figure, Axes]:
    """Each chart is a picture of its own, so that a narrow page stacks them and their text keeps its size.
    Margins are fixed, in inches: a layout engine would draw everything twice."""
    figure, (width, height) = Figure(size), size
    panel = figure.add_axes((left / width, 0.5 / height, 1 - (left + 0.2) / width, 1 - 0.85 / height))
    panel.locator_params(nbins=4)
    panel.grid(color="#e8ebef")
    panel.set_axisbelow(True)
    return figure, panel


def palette(count: int) -> list[str]:
    """All different."""
    hues = np.column_stack([np.arange(count) * 0.618 % 1, np.full((count, 2), 0.7)])
    return [*COLOURS, *map(to_hex, hsv_to_rgb(hues))][:count]


@_styled()
def learning(runs: Mapping[str, Curves], colours: Mapping[str, str]) -> dict[str, Figure]:
    """By title, a chart for each tag, with a line for each run, the first run on top."""
    tags, figures = dict.fromkeys(tag for curves in runs.values() for tag in curves), {}
    titles = {tag: title for tag, title in TITLES.items() if tag in tags}
    for family, title in FAMILIES.items():
        titles |= {tag: title.format(tag.partition("/")[2]) for tag in tags if tag.startswith(f"{family}/")}
    if "policy/kl" in titles:
        titles.pop("loss/supervised", None)
    for tag, title in titles.items():
        figures[title], panel = _panel((2.8, 2.2), 0.62)
        for name, curves in reversed(list(runs.items())):
            if tag in curves:
                points = np.array(sorted(curves[tag].items()))
                means = np.array([part.mean(0) for part in np.array_split(points, min(POINTS, len(points)))])
                marker = "o" if len(points) < 12 else None
                panel.plot(*means.T, color=colours[name], linewidth=1.3, marker=marker, markersize=3)
        if tag.endswith("perplexity") and panel.dataLim.y1 > 20 * panel.dataLim.y0:
            panel.set_yscale("log")
            panel.yaxis.set(major_formatter="{x:.3g}", minor_formatter="")
        panel.set(title=_label(title, 36), xlabel="update")
    return figures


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
def front(results: Mapping[str, Any], colours: Sequence[str]) -> list[Figure]:
    """A sweep's mixtures, by their place in the ranking, for each pair of the first four figures. Bars are
    95% intervals or, for a figure without one, the range over the seeds."""
    keys, figures = results["rank_by"] if len(results["rank_by"]) > 1 else list(results["start"]), []
    ends = results.get("start_intervals", {})
    start = {
        key: {"mean": at, "low": at, "high": at, "interval": ends.get(key)}
        for key, at in results["start"].items()
    }
    marks = [
        (str(place), m["figures"], colours[place - 1])
        for place, m in enumerate(results["mixtures"], 1)
        if m["figures"]
    ]
    for pair in combinations(keys[:4], 2) if marks else ():
        figure, panel = _panel((3.6, 3.2), 0.85)
        for text, own, colour in reversed([("start", start, "#1c2430"), *marks]):
            x, y = (own[key]["mean"] for key in pair)
            across, up = (own[key].get("interval") or (own[key]["low"], own[key]["high"]) for key in pair)
            panel.plot(across, [y, y], [x, x], up, color=colour, linewidth=0.9, alpha=0.6)
            panel.plot(x, y, "s" if own is start else "o", color=colour, markersize=6)
            panel.annotate(text, (x, y), (4, -12 if own is start else 4), textcoords="offset points")
        words = [_label(key, 34) + figure_named(key).arrow for key in pair]
        panel.set(xlabel=words[0], ylabel=words[1])
        panel.margins(0.12)
        figures.append(figure)
    return figures
