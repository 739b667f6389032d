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
from rejoinder.evaluation.judges import Judges
from rejoinder.metrics.control import confusion, control_report
from rejoinder.metrics.diversity import FEWEST_REPLIES, distinct, variety_by_label
from rejoinder.metrics.embedding import embedding_scores
from rejoinder.metrics.measure import Measure, average, mean_of, ratio_of
from rejoinder.metrics.overlap import bleu, nist
from rejoinder.metrics.vectors import WordVectors
from rejoinder.runtime.devices import mixed_precision
from rejoinder.runtime.seeds import random_for
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.storage.model import Model

ANY_LABEL_REPLIES = 32_000
"""With many labels, any-label control is taken on a sample of the contexts, to stay within this."""


@dataclass
class Figures:
    measures: dict[str, Measure] = field(default_factory=dict)
    """Figures that add up over items, and so have intervals. An item is a whole dialogue, because the
    replies of one dialogue are not independent."""
    plain: dict[str, Any] = field(default_factory=dict)
    unseen: dict[str, Any] = field(default_factory=dict)
    """Both kinds again, on the pairs that do not occur in train."""

    def add(self, more: "Figures") -> None:
        for kind, figures in vars(self).items():
            figures |= vars(more)[kind]


@dataclass
class TestSet:
    """What all the models being compared share."""

    judges: Judges
    examples: Examples
    """In the judges' ids."""
    untrained: np.ndarray
    """[all its turns], false in the dialogues that one of the models was trained on."""
    turns: np.ndarray
    unseen: np.ndarray
    """[turns], true where the pair does not occur in train."""
    vectors: WordVectors | None
    settings: EvaluateSettings

    @property
    def dialogues(self) -> np.ndarray:
        """[turns]"""
        return self.examples.dialogue[self.turns]


def reply_figures(model: Model, examples: Examples, test_set: TestSet) -> Figures:
    settings, figures = test_set.settings, Figures()
    references = test_set.judges.vocabulary.spell(test_set.examples.utterances(test_set.turns))
    context, dialogue = examples.context(test_set.turns), test_set.dialogues
    asked = _in_judges_labels(model, test_set, context.label)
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
            found |= embedding_scores(words, references, test_set.vectors) if test_set.vectors else {}
            found["context_match"] = mean_of(
                test_set.judges.match(context, replies, model.vocabulary, dialogue)
            )
            found["tokens"] = mean_of([len(reply) for reply in words])
            if (asked != ABSENT).any():
                judged.append(test_set.judges.label(context, replies, model.vocabulary))
                found["control"] = ratio_of(judged[-1] == asked, asked != ABSENT)
            for name, measure in found.items():
                measures[name].append(measure)
        figures.measures |= {f"{name}_{way}": average(parts) for name, parts in measures.items()}
        figures.plain |= _variety(way, asked, spelled, references, test_set)
        for target, rows in (
            (figures.plain, np.arange(len(asked))),
            (figures.unseen, np.flatnonzero(test_set.unseen)),
        ):
            for n in (1, 2):
                target[f"distinct_{n}_{way}"] = float(
                    np.mean([distinct([run[row] for row in rows], n) for run in spelled])
                )
            if judged:
                target |= _by_label(
                    way, np.tile(asked[rows], runs), np.concatenate([run[rows] for run in judged]), test_set
                )
    figures.unseen |= {
        name: measure.subset(test_set.unseen).value for name, measure in figures.measures.items()
    }
    figures.measures = {name: measure.grouped(dialogue) for name, measure in figures.measures.items()}
    if (asked != ABSENT).any():
        _any_label(model, context, references, test_set, figures)
    return figures


def _variety(
    way: str, asked: np.ndarray, runs: list[list[list[str]]], real: list[list[str]], test_set: TestSet
) -> dict[str, Any]:
    """Each label's figures, and the worst of them."""
    real_labels = test_set.examples.labels[test_set.turns].tolist()
    found = variety_by_label(test_set.judges.labels, asked.tolist(), runs, real_labels, real)
    if not (
        judged := [
            row for row in found.values() if row["replies"] >= FEWEST_REPLIES and row["real_distinct_2"]
        ]
    ):
        return {f"variety_{way}": found} if found else {}
    return {
        f"variety_{way}": found,
        f"phrase_share_{way}": max(row["phrase_share"] for row in judged),
        f"label_distinct_2_{way}": min(row["distinct_2"] / row["real_distinct_2"] for row in judged),
    }


def _replies(model: Model, context: Context, decoding: Decoding, *seed: int | str) -> Utterances:
    with mixed_precision(context.device):
        return generate(model.policy, context, decoding, random_for(*seed))


def _in_judges_labels(model: Model, test_set: TestSet, labels: torch.Tensor) -> np.ndarray:
    theirs = test_set.judges.labels if model.card.label_set == test_set.judges.data.label_set else ()
    return np.array([*(theirs.index(n) if n in theirs else ABSENT for n in model.labels), ABSENT])[
        labels.cpu().numpy()
    ]


def _by_label(way: str, asked: np.ndarray, judged: np.ndarray, test_set: TestSet) -> dict[str, Any]:
    known, names = asked != ABSENT, test_set.judges.labels
    report = control_report(confusion(asked[known], judged[known], len(names)), names)
    return {f"macro_f1_{way}": report["macro_f1"], f"labels_{way}": report}


def _any_label(
    model: Model, context: Context, real: list[list[str]], test_set: TestSet, figures: Figures
) -> None:
    """Every context with each label in turn, as a user would ask."""
    labels = len(model.labels)
    rows = np.searchsorted(
        test_set.turns, test_set.examples.at_most(test_set.turns, max(1, ANY_LABEL_REPLIES // labels))
    )
    each = context[torch.from_numpy(rows)].repeat(labels).asking(torch.arange(labels).repeat(len(rows)))
    replies = _replies(
        model, each, Decoding(max_tokens=test_set.settings.max_tokens), test_set.settings.seed, "any"
    )
    asked, judged = (
        _in_judges_labels(model, test_set, each.label),
        test_set.judges.label(each, replies, model.vocabulary),
    )
    measure = ratio_of(
        (asked == judged).reshape(-1, labels).sum(1), (asked != ABSENT).reshape(-1, labels).sum(1)
    )
    figures.measures["control_any"] = measure.grouped(test_set.dialogues[rows])
    figures.plain["any_label_replies"] = len(replies)
    figures.plain |= _variety("any", asked, [model.vocabulary.spell(replies)], real, test_set)
    figures.plain |= _by_label("any", asked, judged, test_set)
    unseen = np.repeat(test_set.unseen[rows], labels)
    figures.unseen["control_any"] = measure.subset(test_set.unseen[rows]).value
    figures.unseen |= _by_label("any", asked[unseen], judged[unseen], test_set)
