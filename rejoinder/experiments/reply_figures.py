"""Figures of single replies to real contexts: control, relevance and diversity."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rejoinder.agents.decoding import choose_labels, generate
from rejoinder.corpora.context import ABSENT, Context
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import Utterances
from rejoinder.experiments.data import at_most
from rejoinder.experiments.judges import Judges
from rejoinder.experiments.model import Model
from rejoinder.metrics.control import confusion, control_report
from rejoinder.metrics.diversity import distinct
from rejoinder.metrics.embedding import embedding_scores
from rejoinder.metrics.measure import Measure, average, mean_of, ratio_of
from rejoinder.metrics.overlap import bleu, nist
from rejoinder.metrics.vectors import WordVectors
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.evaluate import EvaluateSettings

ANY_LABEL_REPLIES = 32_000
"""With many labels, any-label control is taken on a sample of the contexts, to stay within this."""


@dataclass
class Figures:
    measures: dict[str, Measure] = field(default_factory=dict)
    """Figures that add up over items, and so have intervals."""
    plain: dict[str, Any] = field(default_factory=dict)
    unseen: dict[str, Any] = field(default_factory=dict)
    """Both kinds again, on the pairs that do not occur in train."""


@dataclass
class Bench:
    """What all the models being compared share."""

    judges: Judges
    examples: Examples
    """In the judges' ids."""
    turns: np.ndarray
    unseen: np.ndarray
    """[turns], true where the pair does not occur in train."""
    vectors: WordVectors | None
    settings: EvaluateSettings


def reply_figures(model: Model, examples: Examples, bench: Bench) -> Figures:
    settings, figures = bench.settings, Figures()
    references = bench.judges.vocabulary.spell(bench.examples.utterances(bench.turns))
    context, dialogue = (
        examples.context(bench.turns),
        bench.turns - examples.position[bench.turns],
    )
    asked = _in_judges_labels(model, bench, context.label)
    with mixed_precision(context.device):
        context = choose_labels(model.policy, context)
    for way, runs in (("sampled", settings.runs), ("beam", 1)):
        decoding = Decoding(
            "sample" if way == "sampled" else "beam", beam=settings.beam, max_tokens=settings.max_tokens
        )
        measures, spelled, judged = defaultdict(list), [], []
        for run in range(runs):
            replies = _replies(model, context, decoding, settings.seed, run)
            spelled.append(words := model.vocabulary.spell(replies))
            found = {"nist": nist(words, references), "bleu": bleu(words, references)}
            found |= embedding_scores(words, references, bench.vectors) if bench.vectors else {}
            found["context_match"] = mean_of(bench.judges.match(context, replies, model.vocabulary, dialogue))
            found["tokens"] = mean_of([len(reply) for reply in words])
            if (asked != ABSENT).any():
                judged.append(bench.judges.label(context, replies, model.vocabulary))
                found["control"] = ratio_of(judged[-1] == asked, asked != ABSENT)
            for name, measure in found.items():
                measures[name].append(measure)
        figures.measures |= {f"{name}_{way}": average(parts) for name, parts in measures.items()}
        for target, rows in (
            (figures.plain, np.arange(len(asked))),
            (figures.unseen, np.flatnonzero(bench.unseen)),
        ):
            for n in (1, 2):
                target[f"distinct_{n}_{way}"] = float(
                    np.mean([distinct([run[row] for row in rows], n) for run in spelled])
                )
            if judged:
                target |= _by_label(
                    way, np.tile(asked[rows], runs), np.concatenate([run[rows] for run in judged]), bench
                )
    figures.unseen |= {name: measure.subset(bench.unseen).value for name, measure in figures.measures.items()}
    if (asked != ABSENT).any():
        _any_label(model, context, bench, figures)
    return figures


def _replies(model: Model, context: Context, decoding: Decoding, *seed: int | str) -> Utterances:
    with mixed_precision(context.device):
        return generate(model.policy, context, decoding, random_for(*seed))


def _in_judges_labels(model: Model, bench: Bench, labels: torch.Tensor) -> np.ndarray:
    theirs = bench.judges.labels if model.card.label_set == bench.judges.data.label_set else ()
    return np.array([*(theirs.index(n) if n in theirs else ABSENT for n in model.labels), ABSENT])[
        labels.cpu().numpy()
    ]


def _by_label(way: str, asked: np.ndarray, judged: np.ndarray, bench: Bench) -> dict[str, Any]:
    known, names = asked != ABSENT, bench.judges.labels
    report = control_report(confusion(asked[known], judged[known], len(names)), names)
    return {f"macro_f1_{way}": report["macro_f1"], f"labels_{way}": report}


def _any_label(model: Model, context: Context, bench: Bench, figures: Figures) -> None:
    """Every context with each label in turn, as a user would ask."""
    labels = len(model.labels)
    rows = np.searchsorted(
        bench.turns, at_most(bench.examples, bench.turns, max(1, ANY_LABEL_REPLIES // labels))
    )
    each = context[torch.from_numpy(rows)].repeat(labels).asking(torch.arange(labels).repeat(len(rows)))
    replies = _replies(
        model, each, Decoding(max_tokens=bench.settings.max_tokens), bench.settings.seed, "any"
    )
    asked, judged = (
        _in_judges_labels(model, bench, each.label),
        bench.judges.label(each, replies, model.vocabulary),
    )
    measure = ratio_of(
        (asked == judged).reshape(-1, labels).sum(1), (asked != ABSENT).reshape(-1, labels).sum(1)
    )
    figures.measures["control_any"] = measure
    figures.plain |= _by_label("any", asked, judged, bench)
    unseen = np.repeat(bench.unseen[rows], labels)
    figures.unseen["control_any"] = measure.subset(bench.unseen[rows]).value
    figures.unseen |= _by_label("any", asked[unseen], judged[unseen], bench)
