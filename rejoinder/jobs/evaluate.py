"""The `evaluate` job: one or several models, on the same examples, before the same judges."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rejoinder.corpora.context import ABSENT
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.encoded import EncodedCorpus
from rejoinder.corpora.examples import Examples
from rejoinder.corpora.utterances import UNKNOWN
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.envs.games import ROLE, TASK
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.dialogue_figures import dialogue_figures
from rejoinder.evaluation.glossary import FIGURES, REWARD, figure_named
from rejoinder.evaluation.judges import Judges
from rejoinder.evaluation.reply_figures import Figures, TestSet, reply_figures
from rejoinder.evaluation.reward_figures import reward_figures
from rejoinder.evaluation.samples import shown_contexts
from rejoinder.evaluation.seeds import lineage, over_seeds
from rejoinder.jobs.evaluate_games import game_figures
from rejoinder.jobs.games import TaskSource, open_task
from rejoinder.jobs.partners import PartnerSource, open_partner
from rejoinder.metrics.bootstrap import interval, paired_p_value
from rejoinder.metrics.likelihood import perplexity
from rejoinder.metrics.measure import ratio_of
from rejoinder.metrics.vectors import WordVectors, fit_vectors, read_vectors
from rejoinder.rewards.catalogue import Rewards, parse_term, parse_terms
from rejoinder.rewards.mixture import Term
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.terminal import progress
from rejoinder.settings.decoding import Decoding
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.storage.mixtures import build_mixture
from rejoinder.storage.model import Model, ModelSource, open_model
from rejoinder.storage.provenance import (
    CorpusSource,
    ModelCorpus,
    Reading,
    check_traceable,
    trained_elsewhere,
)

SAMPLES = 4
NO_CORPUS: dict[str, Any] = {"corpus": "", "pairs": 0, "unseen_pairs": 0, "samples": []}


@checks_arguments
def evaluate(
    models: ModelSource | Sequence[ModelSource],
    settings: EvaluateSettings | None = None,
    *,
    rewards: Rewards = (),
    task: TaskSource | None = None,
    partner: PartnerSource | None = None,
    corpus: CorpusSource | None = None,
    reading: Reading = None,
    device: str | torch.device = "auto",
) -> dict[str, Any]:
    """JSON-ready figures for each model, with 95% intervals, and p-values against the first model.

    The corpus is the first model's, unless another is given. Dialogues that any of the models was trained
    on are left out. `rewards`, which are further figures, `task` and `partner` are for Python objects.
    """
    settings = (settings or EvaluateSettings()).changed()
    if not (loaded := [open_model(model, device) for model in listed(models)]):
        raise RejoinderError("Name at least one model to evaluate.")
    task, partner = task or settings.task, partner or settings.partner
    settings = settings.changed(task=task and str(task))
    if not task and (partner or settings.look_ahead):
        raise RejoinderError("--partner and --look-ahead would do nothing: they need --task.")
    terms = parse_terms([*settings.reward, *listed(rewards)])
    source = ModelCorpus(loaded[0], corpus, reading, None if task else settings.role)
    game, other = (
        open_task(task, source) if task else None,
        partner and open_partner(partner, loaded[0].policy.device),
    )
    if game and not (
        source.is_named or terms or settings.measures("replies") or settings.measures("dialogues")
    ):
        found, result = [Figures() for _ in loaded], NO_CORPUS | {"split": settings.split}
    else:
        found, result = _on_the_corpus(loaded, source, terms, settings)
    if game:
        played, result["task"] = game_figures(game, loaded, other or None, settings)
        for figures, more in zip(found, played, strict=True):
            figures.add(more)
    entries = [_entry(*pair, loaded[0], found[0], settings.seed) for pair in zip(loaded, found, strict=True)]
    for entry, model in zip(entries, loaded, strict=True):
        entry |= (
            {"is_partner": True} if isinstance(other, Model) and other.directory == model.directory else {}
        )
    return result | {"models": entries, "over_seeds": over_seeds(entries)}


def _on_the_corpus(
    loaded: Sequence[Model], source: ModelCorpus, terms: Sequence[Term], settings: EvaluateSettings
) -> tuple[list[Figures], dict[str, Any]]:
    """Each model's figures, and what they were measured on."""
    corpus = source.corpus
    for model in loaded if settings.split != "train" else ():
        check_traceable(model, corpus, settings.assume_held_out)
    test_set = _test_set(loaded, corpus, source.role, settings)
    examples, untrained = test_set.examples, test_set.untrained
    result: dict[str, Any] = {
        "corpus": corpus.name,
        "split": settings.split,
        "pairs": len(test_set.turns),
        "pairs_in_split": int(untrained[examples.replies].sum()),
        "unseen_pairs": int(test_set.unseen.sum()),
        "trained_dialogues_left_out": int((~untrained[examples.openers]).sum()),
    }
    replies, dialogues = settings.measures("replies"), settings.measures("dialogues")
    if replies:
        vectors = test_set.vectors and test_set.vectors.description
        result |= {"runs": settings.runs, "beam": settings.beam, "vectors": vectors}
        real = examples.batch(test_set.turns)
        result["real_context_match"] = float(
            test_set.judges.match(*real, examples.vocabulary, test_set.dialogues).mean()
        )
        if any(model.labels for model in loaded):
            result["labels_not_in_train"] = _labels_not_in_train(test_set)
            if (examples.labels[test_set.turns] != ABSENT).any():
                result["judge"] = _judge_figures(test_set)
    if dialogues:
        unseen = examples.unseen_openers(test_set.judges.data.split("train"))
        unseen, everyone = unseen[untrained[unseen]], examples.openers[untrained[examples.openers]]
        openers = examples.at_most(unseen if len(unseen) else everyone, settings.openers)
        result |= {"openers": len(openers), "openers_unseen": bool(len(unseen))}
    if replies or dialogues:
        test_set.judges.ranker  # noqa: B018 (trained now, so that its progress bar does not cut into this one)
    mixture = build_mixture(terms, source) if terms else None
    result |= {"rewards": [term.name for term in terms]} | ({"runs": settings.runs} if terms else {})
    found = [Figures() for _ in loaded]
    with progress("evaluation", len(loaded) * (1 + replies + dialogues), unit="part") as bar:
        for model, figures in zip(loaded, found, strict=True):
            own = Examples(
                corpus,
                settings.split,
                model.vocabulary,
                model.card.label_set,
                model.labels,
                examples.device,
                source.role,
            )
            figures.add(_likelihood(model, own, test_set))
            if mixture:
                figures.add(reward_figures(model, own, test_set, mixture, loaded[0].labels))
            bar.update()
            if replies:
                figures.add(reply_figures(model, own, test_set))
                bar.update()
            if dialogues:
                figures.add(dialogue_figures(model, own.utterances(openers), test_set))
                bar.update()
    return found, result | {"samples": [] if settings.task else _samples(loaded, test_set)}


def _test_set(
    models: Sequence[Model], corpus: Corpus, role: str | None, settings: EvaluateSettings
) -> TestSet:
    label_set, device = next((m.card.label_set for m in models if m.labels), None), models[0].policy.device
    judges = Judges(corpus, label_set, [model.directory for model in models], device)
    trained = [pairs for model in models for pairs in trained_elsewhere(model, corpus)]
    data = judges.data
    if trained or role:  # the judges themselves must not depend on which models are compared
        data = EncodedCorpus(corpus, judges.vocabulary, data.label_set, judges.labels, device, trained, role)
    examples, untrained = data.split(settings.split), data.untrained(settings.split)
    turns = examples.at_most(examples.replies[untrained[examples.replies]], settings.pairs)
    vectors: WordVectors | None = None
    if settings.measures("replies"):
        if settings.vectors:
            needed = {*corpus.words, *(word for model in models for word in model.words.words)}
            vectors = read_vectors(Path(settings.vectors).expanduser(), needed)
        else:
            train = corpus.splits["train"]
            vectors = fit_vectors(train.tokens, train.turn_offsets, corpus.words)
    return TestSet(judges, examples, untrained, turns, data.unseen(settings.split)[turns], vectors, settings)


def _labels_not_in_train(test_set: TestSet) -> dict[str, int]:
    """How many replies have each. Nobody can ask for these labels, so control leaves those replies out."""
    examples, label_set = test_set.examples, test_set.judges.data.label_set
    if label_set is None:
        return {}
    labels = examples.split.labels[label_set][test_set.turns[examples.labels[test_set.turns] == ABSENT]]
    return dict(Counter(examples.corpus.label_names[label_set][label] for label in labels if label != ABSENT))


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
    batch = examples.batch(test_set.turns)
    ids, measure = batch.replies.tokens, perplexity(model.policy, batch)
    unknown = ((ids == UNKNOWN) | (ids >= len(model.vocabulary))).sum(1)
    rate = ratio_of(unknown.cpu().numpy(), batch.replies.lengths.cpu().numpy())
    unseen = {
        "perplexity": measure.subset(test_set.unseen).value,
        "unknown_rate": rate.subset(test_set.unseen).value,
    }
    return Figures({"perplexity": measure.grouped(test_set.dialogues)}, {"unknown_rate": rate.value}, unseen)


def _same_vocabulary(model: Model, other: Model) -> bool:
    if type(model.vocabulary) is not type(other.vocabulary) or len(model.vocabulary) != len(other.vocabulary):
        return False
    return not isinstance(model.vocabulary, WordVocabulary) or set(model.words.words) == set(
        other.words.words
    )


def _entry(model: Model, figures: Figures, first_model: Model, first: Figures, seed: int) -> dict[str, Any]:
    # With fewer words, more of the text is the one unknown word, which is easy to predict.
    same_words = _same_vocabulary(model, first_model)
    comparable = {
        name: (measure, first.measures[name])
        for name, measure in figures.measures.items()
        if figures is not first
        and name in first.measures
        and len(measure.rows) == len(first.measures[name].rows)
        and (same_words or name != "perplexity")
    }
    jobs = (*model.card.earlier_jobs, model.card.job)
    # A reward that is given twice is numbered.
    rewarded = {
        re.sub(r"-\d+$", "", name)
        for job in jobs
        for name, term in job.get("terms", {}).items()
        if term["weight"]
    }
    rewarded |= {key for job in jobs for key in _rewarded_in_games(job)}
    keys = [
        key
        for key in (*figures.measures, *figures.plain)
        if key in FIGURES or key.startswith((REWARD, ROLE, TASK))
    ]
    return {
        "model": str(model.directory),
        **lineage(model.card),
        "trained_on": [
            key for key in keys if rewarded & set(figure_named(re.sub(r"-\d+$", "", key)).rewarded_by)
        ],
        "collapse": model.card.collapse,
        "same_vocabulary": same_words,
        "word_level": isinstance(model.vocabulary, WordVocabulary),
        **{name: measure.value for name, measure in figures.measures.items()},
        **figures.plain,
        "unseen": figures.unseen,
        "intervals": {name: interval(measure, seed) for name, measure in figures.measures.items()},
        "p_values": {name: paired_p_value(*pair, seed) for name, pair in comparable.items()},
    }


def _rewarded_in_games(job: dict[str, Any]) -> list[str]:
    """The task's figures that a stage of training paid for."""
    terms = (parse_term(spec) for spec in job["settings"].get("reward", ()) if spec.startswith("outcome("))
    return [
        TASK + figure for term in terms if term.weight and (figure := getattr(term.reward, "figure", None))
    ]


def _samples(models: Sequence[Model], test_set: TestSet) -> list[dict[str, Any]]:
    """The same few contexts, answered by every model; each label is asked for in turn."""
    histories = shown_contexts(test_set.examples.context(test_set.turns), SAMPLES).texts(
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
