"""The `pretrain` job."""

from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

import torch

from rejoinder.agents.policy import Policy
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
from rejoinder.settings.model import MOST_CONTEXT_TURNS, Adaptation, Architecture
from rejoinder.settings.pretrain import ANY_POLICY, EVERY_WEIGHT, WITH_LORA, PretrainSettings, Schedule
from rejoinder.storage.model import (
    Card,
    Model,
    ModelSource,
    PolicyClass,
    hf_name,
    load_model,
    policy_class,
    save_model,
)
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

    `init` is hf:NAME or a model to adapt, adding the corpus's words and labels to its own. `policy` is
    a class of your own, called with the corpus's words and labels. With `reuse`, a finished result of the
    same job is returned as it is.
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
    refuse_inside(out, [corpus_path(corpus.name), start and hf_name(start.directory)])
    label_set, labels = training_labels(corpus, (reading or corpus.reading).label)
    size = settings.size or (start.card.size if start and not start.is_published else natural_size(corpus))
    shape, schedule = _plan(settings, size, bool(labels), start, bool(own))
    if start:
        label_set = label_set or start.card.label_set
        labels = start.labels if own else tuple(dict.fromkeys([*start.labels, *labels]))
    if isinstance(shape, Architecture) and shape.policy == "ncm" and not labels:
        raise no_labels(corpus, "The policy ncm")
    words = WordVocabulary.fit(
        corpus, 0 if own and start else settings.max_words, start.words.words if start else (), private=True
    )
    torch.manual_seed(seed_for(settings.seed, "weights"))
    build = own or policy_class(shape)
    if not isinstance(network := build and build(words, labels), Policy):
        raise RejoinderError(f"`policy` must make a rejoinder.Policy, and made {network!r:.80}.")
    network.max_tokens = settings.max_tokens or (start.policy if start else network).max_tokens
    seen = trained_elsewhere(start, corpus) if start else ()
    data = EncodedCorpus(
        corpus,
        network.vocabulary,
        label_set,
        network.labels,
        where,
        seen,
        settings.role or (start.card.role if start else None),
    )
    train, (validation, turns) = data.split("train"), data.held_out
    turns = validation.at_most(turns, 2 * network.batch_rows)
    if isinstance(shape, Architecture):
        record, slots, kind = shape.record(), shape.context_turns, f"a {size} {shape.policy}"
    else:
        record = (
            asdict(shape)
            if shape
            else {"policy": value_fingerprint(own), "context_turns": settings.context_turns}
        )
        record["max_tokens"], slots = network.max_tokens, record["context_turns"] or MOST_CONTEXT_TURNS
        kind = shape.name if shape else type(network).__name__
    job = {
        "command": "pretrain",
        "corpus": corpus.fingerprint,
        "label": label_set if network.labels else None,
        "init": start and start.fingerprint(),
        "seed": settings.seed,
        "max_words": settings.max_words,
        "settings": record | asdict(schedule) | ({"role": data.role} if data.role else {}),
    }
    with workspace(out, CARD, job, overwrite, reuse) as needed:
        if needed:
            network.initialise(train.counts(), start.policy if start and not start.is_published else None)
            weights = sum(weight.numel() for weight in network.parameters())
            log.info(
                "Pretraining %s (%.1fM weights to learn, %s tokens) on %s, on %s.",
                *(kind, weights / 1e6, f"{len(network.vocabulary):,}", corpus.name, where),
            )
            batches = BatchSampler(
                train, train.turns, schedule.batch_tokens, slots, settings.seed, choices=True
            )
            show = partial(showcase, network, validation.context(turns))
            trainer = SupervisedTrainer(
                network.to(where),
                likelihood,
                batches,
                (validation, turns),
                schedule,
                show,
                settings.micro_batches,
            )
            trainer.train(out, out.name)
            card = Card(
                *(
                    shape if isinstance(shape, Architecture) else None,
                    size,
                    origin_of(data),
                    label_set,
                    network.labels,
                    job,
                ),
                earlier_jobs=(*start.card.earlier_jobs, start.card.job) if start else (),
                steps_kept=trainer.validator.step,
                max_tokens=network.max_tokens,
                base=shape if isinstance(shape, Adaptation) else None,
                role=data.role,
            )
            model = Model(out, card, network, words)
            ranks.first_only(lambda: save_model(model, trained_on(start, train)))
            ranks.first_only(lambda: log_model(model))
    return load_model(out, where, policy=own)


def _plan(
    settings: PretrainSettings, size: str, labelled: bool, start: Model | None, own: bool
) -> tuple[Architecture | Adaptation | None, Schedule]:
    """The shape is None for a policy of the user's `own`."""
    base, published = start.card.base if start else None, bool(start and start.is_published)
    replace(settings, epochs=None, max_steps=None).refuse_idle(
        built_in=not (own or base), published=published
    )
    if base:
        base = base.changed(
            **{name: getattr(settings, name) for name in ("lora_rank", "lora_layers", "context_turns")}
        )
    shape, schedule = settings.resolve(
        size, labelled, **{} if not base else WITH_LORA if base.lora_rank else EVERY_WEIGHT
    )
    if start and not published:
        schedule = replace(
            schedule, learning_rate=settings.learning_rate or schedule.learning_rate * ADAPTING
        )
        shape = _inherited(start.card.architecture, start, settings) if start.card.architecture else shape
    settings.warn_idle(labelled=shape.takes_labels)
    return None if own else base or shape, schedule


def _inherited(shape: Architecture, start: Model, settings: PretrainSettings) -> Architecture:
    for name in (field.name for field in fields(shape) if field.name not in FREE_ON_INIT):
        if getattr(settings, name) not in (None, getattr(shape, name)):
            raise RejoinderError(
                f"--init keeps the model's {name}, which is {getattr(shape, name)}; leave it out."
            )
    free = {name: getattr(settings, name) for name in FREE_ON_INIT}
    return shape.changed(max_tokens=start.policy.max_tokens).changed(**free)
