"""The `evaluate` job: one or several models, on the same examples, before the same judges."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.encoded import EncodedCorpus, at_most
from rejoinder.corpora.examples import Examples
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogue_figures import dialogue_figures
from rejoinder.evaluation.judges import Judges
from rejoinder.evaluation.reply_figures import Figures, TestSet, reply_figures
from rejoinder.evaluation.samples import shown_turns
from rejoinder.metrics.bootstrap import interval, paired_p_value
from rejoinder.metrics.likelihood import perplexity
from rejoinder.metrics.vectors import WordVectors, fit_vectors, read_vectors
from rejoinder.runtime.terminal import progress
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.storage.model import Model, load_model
from rejoinder.storage.workshop import Workshop

SAMPLES = 4


def evaluate(
    models: Model | str | Path | Sequence[Model | str | Path],
    settings: EvaluateSettings | None = None,
    *,
    corpus: Corpus | str | Path | None = None,
    reading: CorpusSettings | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """JSON-ready figures for each model, with 95% intervals, and p-values against the first model.

    The corpus is the first model's, unless another is given.
    """
    settings = (settings or EvaluateSettings()).changed()
    listed = [models] if isinstance(models, Model | str | Path) else models
    loaded = [model if isinstance(model, Model) else load_model(model, device) for model in listed]
    if not loaded:
        raise RejoinderError("Name at least one model to evaluate.")
    data = Workshop(loaded[0], corpus, reading).data
    test_set = _bench(loaded, data, settings)
    train, examples = test_set.judges.data.split("train"), test_set.examples
    result: dict[str, Any] = {
        "corpus": data.corpus.name,
        "split": settings.split,
        "pairs": len(test_set.turns),
        "pairs_in_split": len(examples.replies),
        "unseen_pairs": int(test_set.unseen.sum()),
    }
    replies, dialogues = (settings.measure in ("all", part) for part in ("replies", "dialogues"))
    if replies:
        result |= {
            "runs": settings.runs,
            "beam": settings.beam,
            "vectors": test_set.vectors and test_set.vectors.description,
        }
        if any(model.labels for model in loaded) and (examples.labels[test_set.turns] != ABSENT).any():
            result["judge"] = _judge_figures(test_set)
    if dialogues:
        unseen = examples.unseen_openers(train)
        openers = at_most(examples, unseen if len(unseen) else examples.openers, settings.openers)
        result |= {"openers": len(openers), "openers_unseen": bool(len(unseen))}
    if replies or dialogues:
        test_set.judges.ranker  # noqa: B018 (trained now, so that its progress bar does not cut into this one)
    found = []
    with progress("evaluation", len(loaded) * (1 + replies + dialogues), unit="part") as bar:
        for model in loaded:
            own = Examples(
                data.corpus, settings.split, model.vocabulary, model.card.label_set, model.labels, data.device
            )
            parts = [_likelihood(model, own, test_set)]
            bar.update()
            if replies:
                parts.append(reply_figures(model, own, test_set))
                bar.update()
            if dialogues:
                parts.append(dialogue_figures(model, own.utterances(openers), test_set))
                bar.update()
            found.append(
                Figures(
                    *(
                        {k: v for part in parts for k, v in vars(part)[name].items()}
                        for name in vars(parts[0])
                    )
                )
            )
    result["models"] = [
        _entry(model, figures, found[0], settings.seed) for model, figures in zip(loaded, found, strict=True)
    ]
    result["samples"] = _samples(loaded, test_set)
    return result


def _bench(models: Sequence[Model], data: EncodedCorpus, settings: EvaluateSettings) -> TestSet:
    label_set = next((model.card.label_set for model in models if model.labels), None)
    judges = Judges(data.corpus, label_set, [model.directory for model in models], data.device)
    examples = judges.data.split(settings.split)
    turns = at_most(examples, examples.replies, settings.pairs)
    unseen = np.isin(turns, examples.unseen_replies(judges.data.split("train")))
    vectors: WordVectors | None = None
    if settings.measure in ("all", "replies"):
        if settings.vectors:
            needed = {*data.corpus.words, *(word for model in models for word in model.vocabulary.words)}
            vectors = read_vectors(Path(settings.vectors), needed)
        else:
            train = data.corpus.splits["train"]
            vectors = fit_vectors(train.tokens, train.turn_offsets, data.corpus.words)
    return TestSet(judges, examples, turns, unseen, vectors, settings)


def _judge_figures(test_set: TestSet) -> dict[str, Any]:
    turns = test_set.turns[test_set.examples.labels[test_set.turns] != ABSENT]
    labels = test_set.examples.labels[turns]
    judged = test_set.judges.label(*test_set.examples.batch(turns), test_set.judges.vocabulary)
    return {
        "label_set": test_set.judges.data.label_set,
        "accuracy": float((judged == labels).mean()),
        "majority": float(np.bincount(labels).max() / len(labels)),
        "model_labelled": test_set.judges.data.label_set in test_set.examples.corpus.model_labelled,
    }


def _likelihood(model: Model, examples: Examples, test_set: TestSet) -> Figures:
    replies = examples.utterances(test_set.turns)
    unknown, tokens = (
        (replies.tokens >= len(model.vocabulary)).sum(1).cpu().numpy(),
        replies.lengths.cpu().numpy(),
    )
    measure = perplexity(model.policy, examples, test_set.turns)
    rate = float(unknown[test_set.unseen].sum() / max(1, tokens[test_set.unseen].sum()))
    unseen = {"perplexity": measure.subset(test_set.unseen).value, "unknown_rate": rate}
    return Figures({"perplexity": measure}, {"unknown_rate": float(unknown.sum() / tokens.sum())}, unseen)


def _entry(model: Model, figures: Figures, first: Figures, seed: int) -> dict[str, Any]:
    comparable = {
        name: (measure, first.measures[name])
        for name, measure in figures.measures.items()
        if figures is not first
        and name in first.measures
        and len(measure.rows) == len(first.measures[name].rows)
    }
    return {
        "model": str(model.directory),
        "collapse": model.card.collapse,
        **{name: measure.value for name, measure in figures.measures.items()},
        **figures.plain,
        "unseen": figures.unseen,
        "intervals": {name: interval(measure, seed) for name, measure in figures.measures.items()},
        "p_values": {name: paired_p_value(*pair, seed) for name, pair in comparable.items()},
    }


def _samples(models: Sequence[Model], test_set: TestSet) -> list[dict[str, Any]]:
    """The same few contexts, answered by every model; each label is asked for in turn."""
    histories = test_set.examples.context(shown_turns(test_set.examples, test_set.turns, SAMPLES)).texts(
        test_set.judges.vocabulary
    )
    labels = next((model.labels for model in models if model.labels), (None,))
    acts = [labels[row % len(labels)] for row in range(len(histories))]
    decoding = Decoding("greedy" if test_set.settings.measure == "dialogues" else "sample")
    columns = [
        model.replies(
            histories,
            [act if act in model.labels else None for act in acts],
            decoding,
            test_set.settings.seed,
        )
        for model in models
    ]
    return [
        {"context": history, "act": act, "replies": [column[row][0] for column in columns]}
        for row, (history, act) in enumerate(zip(histories, acts, strict=True))
    ]
