"""The `run` job: every stage of a recipe, then their evaluation. Finished stages are not repeated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from rejoinder.corpora.corpus import Corpus
from rejoinder.corpora.encoded import (
    check_split,
    natural_size,
    no_labels,
    open_corpus,
    speaker_named,
    training_labels,
)
from rejoinder.corpora.loading import SYNTHETIC
from rejoinder.envs.tasks.negotiation import Negotiation
from rejoinder.errors import Collapsed, RejoinderError
from rejoinder.experiments.report import REPORT, write_report
from rejoinder.jobs.environments import with_outcome
from rejoinder.jobs.evaluate import evaluate
from rejoinder.jobs.games import open_task
from rejoinder.jobs.partners import open_partner
from rejoinder.jobs.pretrain import pretrain
from rejoinder.jobs.train import check_training, facts_of, train
from rejoinder.reports.contents import RESULTS
from rejoinder.reports.dashboard import log_evaluation
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.runtime import ranks
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.files import read_record, write_json
from rejoinder.runtime.outputs import RUN, refuse_foreign, refuse_inside
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import locked
from rejoinder.settings.base import non_defaults
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.pretrain import PretrainSettings, Size
from rejoinder.settings.recipe import Recipe, Stage, load_recipe, recipe_corpus
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.model import WEIGHTS, Model, load_model
from rejoinder.storage.provenance import CorpusSource, corpus_path


@checks_arguments
def run(
    recipe: str | Path | None = None,
    corpus: CorpusSource | None = None,
    out: str | Path | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    reward: str | Sequence[str] = (),
    size: Size | None = None,
    seeds: Sequence[int] = (),
    reading: CorpusSettings | None = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    **shared: Any,
) -> dict[str, Any]:
    """Returns the evaluation, which is also left in `out`/results.json, beside one model for each stage.

    `changes` sets one stage's setting, as in {"tuned.steps": 100}; `shared` ones, such as `seed`, go to
    every stage that has them; `reward` replaces the last stage's mixture. With `seeds`, every stage is
    run with each.
    """
    ranks.join(where := choose_device(str(device)))
    usual, options = recipe_corpus(recipe)
    corpus = open_corpus(
        usual if corpus is None else corpus,
        CorpusSettings(**options | non_defaults(reading or CorpusSettings())),
    )
    reading = replace(corpus.reading, **non_defaults(reading or CorpusSettings()))
    labels = training_labels(corpus, reading.label)[1]
    if recipe is None:
        recipe = "controllable" if labels else "self-play"
        if not labels:
            log.info("%s has no acts, so the recipe is self-play, which needs no labels.", corpus.name)
    shared = {key: value for key, value in (shared | {"size": size}).items() if value is not None}
    plan = load_recipe(recipe, size or natural_size(corpus), shared, changes or {})
    if reward:
        plan = _with_reward(plan, listed(reward))
    plan = _checked(plan, corpus, labels, where)
    if seeds:
        if "seed" in shared:
            raise RejoinderError("Give --seed or --seeds, not both.")
        plan = _for_each_seed(plan, seeds)
    for split in ("train", "validation", plan.evaluate.split):
        check_split(corpus, split)
    out = Path(out or Path("runs") / f"{plan.name}-{Path(corpus.name).name.partition('.')[0]}").expanduser()
    refuse_inside(out, [corpus_path(corpus.name)])
    if corpus.name in SYNTHETIC:
        log.info(
            "The %s corpus is synthetic and model-written: it shows the pipeline, not real quality.",
            corpus.name,
        )
    ranks.first_only(lambda: refuse_foreign(out, RUN))
    with locked(out):
        ranks.first_only(lambda: _claim(out, plan, overwrite))
        models: dict[str, Model] = {}
        failures = []
        for stage in plan.stages:
            common: dict[str, Any] = {
                "reading": reading,
                "device": device,
                "overwrite": overwrite,
                "reuse": True,
            }
            try:
                if isinstance(stage.settings, PretrainSettings):
                    models[stage.name] = pretrain(
                        corpus, out / stage.name, stage.settings, init=stage.source, **common
                    )
                else:
                    pool = [models.get(name, name) for name in stage.settings.partner]
                    models[stage.name] = train(
                        out / str(stage.source),
                        out / stage.name,
                        stage.settings,
                        partner=pool,
                        corpus=corpus,
                        **common,
                    )
            except Collapsed as error:
                failures.append(str(error))
                models[stage.name] = load_model(out / stage.name, where)
        results = ranks.first_only(lambda: _evaluated(out, plan, models, corpus, reading))
        ranks.first_only(lambda: write_report([out], out / REPORT, overwrite=True))
    return results | {"directory": str(out), "failures": failures}


def _with_reward(plan: Recipe, reward: Sequence[str]) -> Recipe:
    last = plan.stages[-1]
    if not isinstance(last.settings, TrainSettings):
        raise RejoinderError(
            f"--reward needs a recipe that ends in tuning, and {plan.name} ends in {last.name}."
        )
    return replace(
        plan, stages=(*plan.stages[:-1], replace(last, settings=last.settings.changed(reward=reward)))
    )


def _for_each_seed(plan: Recipe, seeds: Sequence[int]) -> Recipe:
    def named(name: str, seed: int) -> str:
        return f"{name},seed={seed}" if any(name == stage.name for stage in plan.stages) else name

    stages = []
    for seed, stage in product(dict.fromkeys(seeds), plan.stages):
        source = named(str(stage.source), seed) if isinstance(stage.settings, TrainSettings) else stage.source
        settings = stage.settings.changed(seed=seed + stage.seed_offset)
        if isinstance(settings, TrainSettings):
            settings = settings.changed(partner=[named(partner, seed) for partner in settings.partner])
        stages.append(Stage(named(stage.name, seed), settings, source))
    # Every seed's models meet the same partner.
    partner = plan.evaluate.partner and named(plan.evaluate.partner, seeds[0])
    return replace(plan, stages=tuple(stages), evaluate=plan.evaluate.changed(partner=partner))


def _checked(plan: Recipe, corpus: Corpus, labels: tuple[str, ...], device: torch.device) -> Recipe:
    """Finds now what would otherwise fail after the pretraining. A recipe's own settings that the user's
    changes have left idle are dropped."""
    taken: dict[str, tuple[str, ...]] = {}
    stages: list[Stage] = []
    for stage in plan.stages:
        if isinstance(stage.settings, PretrainSettings):
            shape = stage.settings.resolve("small", bool(labels))[0]
            if shape.policy == "ncm" and not labels:
                raise no_labels(corpus, f"The recipe {plan.name}")
            taken[stage.name] = labels if shape.takes_labels else ()
        else:
            taken[stage.name] = taken[str(stage.source)]
            try:
                stage = replace(
                    stage, settings=(tuning := _checked_tuning(stage, stage.settings, taken[stage.name]))
                )
                _check_play(tuning, tuning.partner, [each.name for each in stages], corpus, device)
            except RejoinderError as error:
                raise RejoinderError(f"{stage.name}: {error}") from error
        stages.append(stage)
    _check_play(plan.evaluate, listed(plan.evaluate.partner or []), list(taken), corpus, device)
    if plan.evaluate.vectors and not Path(plan.evaluate.vectors).expanduser().is_file():
        raise RejoinderError(f"evaluate.vectors: there is no file {plan.evaluate.vectors}.")
    return replace(plan, stages=tuple(stages))


def _check_play(
    settings: TrainSettings | EvaluateSettings,
    partners: Sequence[str],
    stages: Sequence[str],
    corpus: Corpus,
    device: torch.device,
) -> None:
    for partner in (partner for partner in partners if partner not in stages):
        open_partner(partner, device)
    if settings.task == "negotiation" and not Negotiation.is_in(corpus):
        raise RejoinderError(f"{corpus.name} holds no negotiations. Give --corpus dealornodeal, or bargains.")
    if settings.task:
        open_task(settings.task).role(settings.role)
    elif settings.role:
        speaker_named(settings.role, corpus)


def _checked_tuning(stage: Stage, settings: TrainSettings, labels: tuple[str, ...]) -> TrainSettings:
    terms = parse_terms((with_outcome(settings) if settings.task else settings).reward)
    for term in terms:
        if "labels" in term.reward.needs and not labels:
            raise RejoinderError(
                f"The reward {term.name} needs a model that takes labels; {stage.source} must be ncm."
            )
    check_training(settings := settings.without_idle(**facts_of(terms, labels)), terms, labels, stage.named)
    return settings


def _claim(out: Path, plan: Recipe, overwrite: bool) -> None:
    if not overwrite and (made_by := read_record(out / RUN).get("recipe", plan.name)) != plan.name:
        raise RejoinderError(f"{out} holds a run of {made_by}. Choose another --out, or pass --overwrite.")
    if (results := read_record(out / RESULTS)) and "job" not in results:
        raise RejoinderError(
            f"{out / RESULTS} was not written by `run`, which needs that name. Move it away."
        )
    write_json(out / RUN, {"recipe": plan.name, "stages": [stage.name for stage in plan.stages]})


def _evaluated(
    out: Path, plan: Recipe, models: Mapping[str, Model], corpus: Corpus, reading: CorpusSettings
) -> dict[str, Any]:
    job = {
        "weights": {name: model.card.files[WEIGHTS] for name, model in models.items()},
        "settings": plan.evaluate.record(),
        "rewards": [term.source for term in parse_terms(plan.evaluate.reward)],
    } | ({"task": open_task(plan.evaluate.task).fingerprint} if plan.evaluate.task else {})
    if (stored := read_record(out / RESULTS)).get("job") == job:
        log.info("%s is already finished; these are its results.", out)
        return stored
    partner = models.get(str(plan.evaluate.partner))
    results = evaluate(list(models.values()), plan.evaluate, partner=partner, corpus=corpus, reading=reading)
    for name, entry in zip(models, results["models"], strict=True):
        entry |= {"stage": name, "published": plan.published.get(name.partition(",")[0], {})}
    results = {"recipe": plan.name, **results, "job": job}
    # First, because stored results mark the evaluation as done.
    log_evaluation(results)
    write_json(out / RESULTS, results)
    return json.loads(json.dumps(results))
