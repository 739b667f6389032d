"""The `pretrain` job."""

from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import torch

from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.encoded import EncodedCorpus, natural_size, no_labels, open_corpus, training_labels
from rejoinder.corpora.vocabulary import Vocabulary
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.samples import showcase
from rejoinder.reports.dashboard import log_model
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.seeds import seed_for
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import workspace
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.model import Architecture
from rejoinder.settings.pretrain import PretrainSettings
from rejoinder.storage.model import CARD, WEIGHTS, Card, Model, Origin, load_model, save_model
from rejoinder.trainers.batches import BatchSampler
from rejoinder.trainers.objectives import likelihood
from rejoinder.trainers.supervised import SupervisedTrainer

ADAPTING = 0.25
"""A model that is being adapted learns at this share of the usual rate."""
FREE_ON_INIT = ("dropout", "context_turns", "max_tokens")


def pretrain(
    corpus: Corpus | str | Path,
    out: str | Path,
    settings: PretrainSettings | None = None,
    *,
    reading: CorpusSettings | None = None,
    init: Model | str | Path | None = None,
    device: str = "auto",
    overwrite: bool = False,
    reuse: bool = False,
) -> Model:
    """Trains a model on a corpus by maximum likelihood, or resumes doing so, and saves it in `out`.

    `init` is a model to adapt, adding the corpus's words and labels to its own. With `reuse`, a finished
    result of the same job is returned as it is.
    """
    out, settings, reading = (
        Path(out),
        (settings or PretrainSettings()).changed(),
        reading or CorpusSettings(),
    )
    ranks.join(where := choose_device(device))
    start = load_model(init, where) if isinstance(init, str | Path) else init
    if start and start.directory.resolve() == out.resolve():
        raise RejoinderError(f"--out must differ from the model being adapted, {start.directory}.")
    corpus = open_corpus(corpus, reading)
    label_set, labels = training_labels(corpus, reading.label)
    size = settings.size or (start.card.size if start else natural_size(corpus))
    shape, schedule = settings.resolve(size, labelled=bool(labels))
    if start:
        shape = _inherited(start, settings)
        schedule = replace(
            schedule, learning_rate=settings.learning_rate or schedule.learning_rate * ADAPTING
        )
        label_set, labels = label_set or start.card.label_set, tuple(dict.fromkeys([*start.labels, *labels]))
    if shape.policy == "ncm" and not labels:
        raise no_labels(corpus, "The policy ncm")
    labels = labels if shape.policy == "ncm" else ()
    vocabulary = Vocabulary.fit(corpus, settings.max_words, start.vocabulary.words if start else ())
    data = EncodedCorpus(corpus, vocabulary, label_set, labels, where)
    train, held_out = data.split("train"), data.held_out
    torch.manual_seed(seed_for(settings.seed, "weights"))
    policy = RecurrentPolicy(shape, vocabulary, labels)
    job = {
        "command": "pretrain",
        "corpus": corpus.fingerprint,
        "label": label_set if labels else None,
        "init": start and start.card.files[WEIGHTS],
        "seed": settings.seed,
        "max_words": settings.max_words,
        "settings": shape.record() | asdict(schedule),
    }
    with workspace(out, CARD, job, overwrite, reuse) as needed:
        if needed:
            policy.output.set_prior(torch.from_numpy(train.counts()) + 0.5)
            if start:
                _grow(policy, start.policy)
            weights = sum(weight.numel() for weight in policy.parameters())
            log.info(
                "Pretraining a %s %s (%.1fM weights, %s words) on %s, on %s.",
                *(size, shape.policy, weights / 1e6, f"{len(vocabulary.words):,}", corpus.name, where),
            )
            feed = BatchSampler(train, train.turns, schedule.batch_tokens, shape.context_turns, settings.seed)
            show = partial(showcase, policy, *held_out)
            trainer = SupervisedTrainer(policy.to(where), likelihood, feed, held_out, schedule, show)
            trainer.train(out, out.name)
            origin = Origin(corpus.name, corpus.fingerprint, reading, data.median_words)
            earlier = (*start.card.earlier_jobs, start.card.job) if start else ()
            card = Card(shape, size, origin, label_set, labels, job, earlier, trainer.best.step)
            ranks.first_only(lambda: save_model(out, card, policy))
            ranks.first_only(lambda: log_model(load_model(out, "cpu")))
    return load_model(out, where)


def _inherited(start: Model, settings: PretrainSettings) -> Architecture:
    shape = start.card.architecture
    for name in (field.name for field in fields(shape) if field.name not in FREE_ON_INIT):
        if getattr(settings, name) not in (None, getattr(shape, name)):
            raise RejoinderError(
                f"--init keeps the model's {name}, which is {getattr(shape, name)}; leave it out."
            )
    return shape.changed(**{name: getattr(settings, name) for name in FREE_ON_INIT})


@torch.no_grad()
def _grow(policy: RecurrentPolicy, old: RecurrentPolicy) -> None:
    """New words and labels come after the old ones, so each old tensor is the start of its new one."""
    weights = policy.state_dict()
    for name, value in old.state_dict().items():
        weights[name][: len(value)] = value
