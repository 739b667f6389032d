"""The `pretrain` job."""

from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import torch

from rejoinder.agents.policy import Policy
from rejoinder.agents.recurrent.policy import RecurrentPolicy
from rejoinder.corpora.encoded import EncodedCorpus, natural_size, no_labels, open_corpus, training_labels
from rejoinder.corpora.vocabulary import WordVocabulary
from rejoinder.errors import RejoinderError
from rejoinder.evaluation.samples import showcase
from rejoinder.reports.dashboard import log_model
from rejoinder.runtime import ranks
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.fingerprints import value_fingerprint
from rejoinder.runtime.outputs import CARD, refuse_inside
from rejoinder.runtime.seeds import seed_for
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import workspace
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.model import MOST_CONTEXT_TURNS, Architecture
from rejoinder.settings.pretrain import ANY_POLICY, PretrainSettings
from rejoinder.storage.model import Card, Model, ModelSource, PolicyClass, load_model, save_model
from rejoinder.storage.provenance import CorpusSource, corpus_path, origin_of, trained_elsewhere, trained_on
from rejoinder.trainers.batches import BatchSampler
from rejoinder.trainers.objectives import likelihood
from rejoinder.trainers.supervised import SupervisedTrainer

ADAPTING = 0.25
"""A model that is being adapted learns at this share of the usual rate."""
FREE_ON_INIT = ("dropout", *ANY_POLICY)


@checks_arguments
def pretrain(
    corpus: CorpusSource,
    out: str | Path,
    settings: PretrainSettings | None = None,
    *,
    reading: CorpusSettings | None = None,
    init: ModelSource | None = None,
    policy: PolicyClass | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    reuse: bool = False,
) -> Model:
    """Trains a model on a corpus by maximum likelihood, or resumes doing so, and saves it in `out`.

    `init` is a model to adapt, adding the corpus's words and labels to its own. `policy` is a class of your
    own, called with the corpus's words and labels. With `reuse`, a finished result of the same job is
    returned as it is.
    """
    out, settings = Path(out).expanduser(), (settings or PretrainSettings()).changed()
    ranks.join(where := choose_device(str(device)))
    start = load_model(init, where, policy=policy) if isinstance(init, str | Path) else init
    if start and start.directory.resolve() == out.resolve():
        raise RejoinderError(f"--out must differ from the model being adapted, {start.directory}.")
    own, corpus = (
        policy or (start.policy_class if start else None),
        open_corpus(corpus, reading or CorpusSettings()),
    )
    refuse_inside(out, [corpus_path(corpus.name)])
    label_set, labels = training_labels(corpus, corpus.reading.label if reading is None else reading.label)
    size = settings.size or (start.card.size if start else natural_size(corpus))
    shape, schedule = settings.resolve(size, labelled=bool(labels))
    if start:
        shape = shape if own else _inherited(start, settings)
        schedule = replace(
            schedule, learning_rate=settings.learning_rate or schedule.learning_rate * ADAPTING
        )
        label_set = label_set or start.card.label_set
        labels = start.labels if own else tuple(dict.fromkeys([*start.labels, *labels]))
    if own:
        replace(settings, epochs=None, max_steps=None).refuse_idle(built_in=False)
    elif shape.policy == "ncm" and not labels:
        raise no_labels(corpus, "The policy ncm")
    settings.warn_idle(labelled=shape.policy == "ncm")
    words = WordVocabulary.fit(
        corpus, 0 if own and start else settings.max_words, start.words.words if start else ()
    )
    torch.manual_seed(seed_for(settings.seed, "weights"))
    network = own(words, labels) if own else RecurrentPolicy(shape, words, labels)
    if not isinstance(network, Policy):
        raise RejoinderError(f"`policy` must make a rejoinder.Policy, and made {network!r:.80}.")
    seen = trained_elsewhere(start, corpus) if start else ()
    data = EncodedCorpus(corpus, network.vocabulary, label_set, network.labels, where, seen)
    train, (validation, turns) = data.split("train"), data.held_out
    chosen = {name: getattr(settings, name) for name in ANY_POLICY}
    job = {
        "command": "pretrain",
        "corpus": corpus.fingerprint,
        "label": label_set if network.labels else None,
        "init": start and start.fingerprint(),
        "seed": settings.seed,
        "max_words": settings.max_words,
        "settings": (chosen | {"policy": value_fingerprint(own)} if own else shape.record())
        | asdict(schedule),
    }
    with workspace(out, CARD, job, overwrite, reuse) as needed:
        if needed:
            network.initialise(train.counts(), start.policy if start else None)
            weights = sum(weight.numel() for weight in network.parameters())
            kind = type(network).__name__ if own else f"{size} {shape.policy}"
            log.info(
                "Pretraining a %s (%.1fM weights, %s words) on %s, on %s.",
                *(kind, weights / 1e6, f"{len(words.words):,}", corpus.name, where),
            )
            slots = (settings.context_turns or MOST_CONTEXT_TURNS) if own else shape.context_turns
            batches = BatchSampler(train, train.turns, schedule.batch_tokens, slots, settings.seed)
            show = partial(showcase, network, validation.context(turns))
            trainer = SupervisedTrainer(
                network.to(where), likelihood, batches, data.held_out, schedule, show, settings.micro_batches
            )
            trainer.train(out, out.name)
            earlier = (*start.card.earlier_jobs, start.card.job) if start else ()
            card = Card(
                None if own else shape, size, origin_of(data), label_set, network.labels, job, earlier
            )
            card = replace(card, steps_kept=trainer.validator.step, max_tokens=settings.max_tokens)
            model = Model(out, card, network, words)
            ranks.first_only(lambda: save_model(model, trained_on(start, train)))
            ranks.first_only(lambda: log_model(model))
    return load_model(out, where, policy=own)


def _inherited(start: Model, settings: PretrainSettings) -> Architecture:
    shape = start.card.architecture
    assert shape
    for name in (field.name for field in fields(shape) if field.name not in FREE_ON_INIT):
        if getattr(settings, name) not in (None, getattr(shape, name)):
            raise RejoinderError(
                f"--init keeps the model's {name}, which is {getattr(shape, name)}; leave it out."
            )
    free = {name: getattr(settings, name) for name in FREE_ON_INIT}
    return shape.changed(max_tokens=start.policy.max_tokens).changed(**free)
