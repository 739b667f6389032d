"""The `train` job."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from rejoinder.corpora.corpus import Corpus
from rejoinder.errors import Collapsed, RejoinderError
from rejoinder.evaluation.samples import showcase
from rejoinder.jobs.environments import PartnerSource, build_env, open_partner, script_of
from rejoinder.reports.dashboard import log_model
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.rewards.mixture import Term
from rejoinder.runtime import ranks
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.plugins import source_digest
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import workspace
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.model import CARD, WEIGHTS, Model, load_model, save_model
from rejoinder.storage.workshop import Workshop
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer


def train(
    model: Model | str | Path,
    out: str | Path,
    settings: TrainSettings,
    *,
    rewards: Sequence[str | Term] = (),
    partner: PartnerSource | None = None,
    corpus: Corpus | str | Path | None = None,
    reading: CorpusSettings | None = None,
    device: str = "auto",
    overwrite: bool = False,
    reuse: bool = False,
) -> Model:
    """Improves a model by policy gradient, or resumes doing so, and saves the result in `out`.

    `rewards` and `partner` are for Python objects, which `settings` cannot hold. With `reuse`, a finished
    result of the same job is returned as it is. If the policy collapses, the best healthy checkpoint is
    saved and `Collapsed` is raised.
    """
    out, settings = Path(out), settings.changed()
    ranks.join(where := choose_device(device))
    start = load_model(model.directory if isinstance(model, Model) else model, where)
    terms = parse_terms([*settings.reward, *rewards], settings.standardise)
    other = open_partner(partner or settings.partner, where) if partner or settings.partner else None  # type: ignore[arg-type]
    _check(start, out, settings, terms, other)
    workshop = Workshop(start, corpus, reading)
    workshop.check(terms)
    held_out = workshop.data.held_out
    job = {
        "command": "train",
        "corpus": workshop.origin.fingerprint,
        "model": start.card.files[WEIGHTS],
        "partner": other.card.files[WEIGHTS] if isinstance(other, Model) else other and source_digest(other),
        "terms": {term.name: {"weight": term.weight, "source": term.source} for term in terms},
        "seed": settings.seed,
        "settings": json.loads(json.dumps(asdict(settings))),
    }
    with workspace(out, CARD, job, overwrite, reuse) as needed:
        if needed:
            env = build_env(
                workshop, workshop.mixture(terms, floor=settings.env == "dialogue"), settings, other
            )
            mixture = " + ".join(f"{term.weight:g} {term.name}" for term in terms)
            log.info(
                "Training by %s in the %s environment, on %s.", settings.algorithm, settings.env, mixture
            )
            show = partial(showcase, start.policy, *held_out)
            untuned = workshop.frozen("forward").policy if start.supervised_file == WEIGHTS else None
            trainer = PolicyGradientTrainer(
                start.policy, env, workshop.train, held_out, settings, show, untuned
            )
            trainer.train(out, out.name)
            kept = trainer.watch.best.step if settings.on_collapse == "stop" else settings.steps
            card = replace(
                start.card,
                architecture=start.card.architecture.changed(max_tokens=settings.max_tokens),
                corpus=workshop.origin,
                job=job,
                earlier_jobs=(*start.card.earlier_jobs, start.card.job),
                steps_kept=kept,
                collapse="; ".join(trainer.watch.faults) or None,
            )

            def save() -> None:
                workshop.shelf.hand_on(out)
                save_model(out, card, start.policy, workshop.frozen("forward").policy)
                log_model(load_model(out, "cpu"))

            ranks.first_only(save)
    result = load_model(out, where)
    if result.card.collapse and settings.on_collapse == "stop":
        kept = result.card.steps_kept
        raise Collapsed(
            f"The policy collapsed: {result.card.collapse}. {out} holds the best healthy checkpoint, "
            + (f"from step {kept}." if kept else "which is the starting model.")
            + " `rejoinder audit` shows what the mixture pays for; "
            "a higher --kl or --supervised holds the policy back."
        )
    if result.card.collapse:
        log.warning("%s has collapsed: %s.", out, result.card.collapse)
    return result


def _check(start: Model, out: Path, settings: TrainSettings, terms: Sequence[Term], partner: object) -> None:
    if not any(term.weight for term in terms):
        raise RejoinderError(
            "Give at least one --reward NAME=WEIGHT with a weight other than 0; "
            "`rejoinder rewards` lists them."
        )
    for used in (start, partner):
        if isinstance(used, Model) and used.directory.resolve() == out.resolve():
            raise RejoinderError(f"--out must differ from {used.directory}, which this training reads.")
    if partner is not None and settings.env != "dialogue":
        raise RejoinderError("A partner needs the dialogue environment.")
    if min(settings.prompts, settings.discriminator_batch) < ranks.count():
        raise RejoinderError(
            f"--prompts and --discriminator-batch must be at least the {ranks.count()} processes."
        )
    script_of(settings.acts, start.labels)
