"""The `train` job."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rejoinder.agents.decoding import generate
from rejoinder.agents.partners import script_of
from rejoinder.corpora.examples import Batch, Examples
from rejoinder.envs.checked_task import CheckedTask
from rejoinder.envs.game_env import GameEnv, Scenarios
from rejoinder.envs.prompts import Openers
from rejoinder.errors import Collapsed, RejoinderError
from rejoinder.evaluation.samples import showcase
from rejoinder.jobs.environments import build_env, corpus_prompts, past_selves_of, read_openers, with_outcome
from rejoinder.jobs.games import TaskSource, open_task
from rejoinder.jobs.partners import PartnerSource, Speaker, open_partner, pool_fingerprint
from rejoinder.reports.dashboard import log_model
from rejoinder.rewards.base import Adversary
from rejoinder.rewards.catalogue import Rewards, is_built_in, parse_terms
from rejoinder.rewards.frozen import Frozen
from rejoinder.rewards.mixture import Mixture, Term
from rejoinder.runtime import ranks
from rejoinder.runtime.arguments import checks_arguments, listed
from rejoinder.runtime.devices import choose_device
from rejoinder.runtime.files import checksum, read_record, write_json
from rejoinder.runtime.outputs import CARD, RUN, refuse_foreign, refuse_inside
from rejoinder.runtime.seeds import random_for
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import locked, workspace
from rejoinder.settings.decoding import SAMPLE
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.helper_cache import HelperCache
from rejoinder.storage.mixtures import build_mixture, check_terms
from rejoinder.storage.model import Model, ModelSource, load_model, open_model, save_model
from rejoinder.storage.provenance import CorpusSource, ModelCorpus, Reading, trained_on
from rejoinder.trainers.collapse import PROMPTS, REFERENCES
from rejoinder.trainers.game_guard import GameGuard
from rejoinder.trainers.policy_gradient import PolicyGradientTrainer

SEEDS = "one training, several seeds"
HELD_OUT_OPENERS = 10
"""One opener in so many is kept for validation, where there are enough."""


@checks_arguments
def train(
    model: ModelSource,
    out: str | Path,
    settings: TrainSettings,
    *,
    rewards: Rewards = (),
    partner: PartnerSource | Sequence[PartnerSource] | None = None,
    task: TaskSource | None = None,
    corpus: CorpusSource | None = None,
    reading: Reading = None,
    device: str | torch.device = "auto",
    overwrite: bool = False,
    reuse: bool = False,
) -> Model:
    """Improves a model by policy gradient, or resumes doing so, and saves the result in `out`.

    `rewards`, `partner` and `task` are for Python objects, which `settings` cannot hold. Without any reward,
    a tuned model carries on with its own mixture. With `reuse`, a finished result of the same job is returned
    as it is. If the policy collapses, the best healthy checkpoint is saved and `Collapsed` is raised.
    """
    out, settings = Path(out).expanduser(), settings.changed()
    ranks.join(where := choose_device(str(device)))
    start = open_model(model, where)
    if start is model:
        start = replace(start, policy=start.policy.frozen().to(where))  # the caller's stays as it is
    task = task or settings.task
    start = (source := ModelCorpus(start, corpus, reading, None if task else settings.role)).model
    game = open_task(task, source) if task else None
    settings = _completed(settings, start, game, rewards)
    terms = parse_terms([*settings.reward, *listed(rewards)], settings.standardise)
    named = listed(partner or settings.partner)
    pool = [open_partner(each, where) for each in named]
    check_training(settings, terms, start.labels)
    _check_inputs(start, out, settings, pool, source)
    check_terms(terms, source, bool(game))
    real = _real_examples(source, settings, terms)
    own_prompts: Openers | Scenarios | None = Scenarios(game, start.vocabulary, where) if game else None
    if settings.prompts_file:
        own_prompts = read_openers(settings.prompts_file, start)
    job = {
        "command": "train",
        "corpus": real and source.origin.fingerprint,
        "model": start.fingerprint(),
        "partner": pool_fingerprint(pool, named),
        "prompts": settings.prompts_file and checksum(Path(settings.prompts_file).expanduser()),
        "terms": {term.name: {"weight": term.weight, "source": term.source} for term in terms},
        "seed": settings.seed,
        "settings": settings.record(),
    } | ({"task": game.fingerprint} if game else {})
    if own_prompts is None:
        source.data.held_out  # noqa: B018 (a corpus without one is refused before `out` is touched)
    with workspace(out, CARD, job, overwrite, reuse) as needed:
        if needed:
            cache, forward = HelperCache([start.directory]), Frozen(start.supervised(), start.words)
            mixture = build_mixture(
                terms, source, cache, forward, settings.env == "dialogue" and not game, own_prompts
            )
            trainer = _trainer(source, settings, mixture, forward, own_prompts, real, pool)
            where_to = f"on {game.name}, for" if game else f"in the {settings.env} environment, on"
            weights = " + ".join(f"{term.weight:g} {term.name}" for term in terms)
            log.info("Training by %s %s %s.", settings.algorithm, where_to, weights)
            before = trainer.validator.shown_games()
            trainer.train(out, out.name)
            card = replace(
                start.card,
                corpus=source.origin if real else start.card.corpus,
                job=job,
                earlier_jobs=(*start.card.earlier_jobs, start.card.job),
                steps_kept=trainer.validator.step if settings.on_collapse == "stop" else settings.steps,
                collapse="; ".join(trainer.validator.faults) or None,
                max_tokens=settings.max_tokens or start.policy.max_tokens,
                role=source.role,
                games={"Before tuning": before, "After": trainer.validator.shown_games()} if game else {},
            )

            def save() -> None:
                cache.hand_on(out)
                save_model(
                    tuned := replace(start, directory=out, card=card), trained_on(start, real), forward.policy
                )
                log_model(tuned)

            ranks.first_only(save)
    return _healthy(load_model(out, where, policy=start.policy_class), settings)


def _completed(
    settings: TrainSettings, start: Model, game: CheckedTask | None, rewards: Rewards
) -> TrainSettings:
    """With the task's name, and the rewards that go without saying."""
    stored = start.card.job
    if not (settings.reward or rewards) and stored.get("terms") and ("task" in stored) == bool(game):
        settings = _with_stored_mixture(settings, start)
    if game is None:
        return settings
    game.role(settings.role), game.scenarios("train"), game.scenarios("validation")
    return with_outcome(settings.changed(task=settings.task or game.name), rewards)


def _real_examples(source: ModelCorpus, settings: TrainSettings, terms: Sequence[Term]) -> Examples | None:
    """The corpus's training split, if anything will read it."""
    adversarial = settings.discriminator_steps and facts_of(terms, ())["adversarial"]
    if settings.task and not source.is_named:
        return None
    if adversarial or settings.supervised or not (settings.prompts_file or settings.task):
        return source.data.split("train")
    return None


def _trainer(
    source: ModelCorpus,
    settings: TrainSettings,
    mixture: Mixture,
    forward: Frozen,
    own_prompts: Openers | Scenarios | None,
    real: Examples | None,
    pool: Sequence[Speaker],
) -> PolicyGradientTrainer:
    start, policy = source.model, source.model.policy
    past, reference = past_selves_of(start, settings, bool(pool)), None if start.is_tuned else forward
    if isinstance(own_prompts, Scenarios):
        env = build_env(policy, forward.policy, mixture, own_prompts, settings, pool, past)
        assert isinstance(env, GameEnv)
        # Of its past selves only the first stands still, so only that can measure progress.
        guard = GameGuard(policy, env, len(pool) + bool(past), _held_out(source) if real else None, settings)
        return PolicyGradientTrainer(policy, env, real, guard, settings, dict, reference, past)
    prompts, held_out = (
        _split(own_prompts, start) if own_prompts else (corpus_prompts(source, settings), _held_out(source))
    )
    env = build_env(policy, forward.policy, mixture, prompts, settings, pool, past)
    show = partial(showcase, policy, held_out.context)
    return PolicyGradientTrainer(policy, env, real, held_out, settings, show, reference, past)


def train_each_seed(
    model: ModelSource, out: Path, settings: TrainSettings, seeds: Sequence[int], **options: Any
) -> list[Model]:
    """A model for each seed, as `out`/seed=N. Finished ones are kept, and a collapse stops no other."""
    names = {f"seed={seed}": settings.changed(seed=seed) for seed in seeds}
    ranks.join(choose_device(options["device"]))
    refuse_inside(out, [ModelCorpus(open_model(model, "cpu"), options["corpus"], options["reading"]).path])
    refuse_foreign(out, RUN)
    if read_record(out / RUN).get("recipe", SEEDS) != SEEDS:
        raise RejoinderError(f"{out} holds the run of a recipe. Choose another --out.")
    with locked(out):
        ranks.first_only(lambda: write_json(out / RUN, {"recipe": SEEDS, "stages": list(names)}))
        for name, seeded in names.items():
            with suppress(Collapsed):
                train(model, out / name, seeded, reuse=True, **options)
    return [_healthy(load_model(out / name, "cpu"), settings) for name in names]


def _with_stored_mixture(settings: TrainSettings, model: Model) -> TrainSettings:
    """A stored model must not make us import a file or call a server, so such terms are named again."""
    job = model.card.job
    specs = job["settings"]["reward"]
    if len(specs) < len(job["terms"]) or not all(map(is_built_in, specs)):
        named = " ".join(f"--reward {shlex.quote(spec)}" for spec in specs)
        raise RejoinderError(
            f"Not all of this model's rewards ({', '.join(job['terms'])}) are built in, "
            f"so name them again: {named}"
        )
    log.info("Carrying on with the mixture that the model was tuned on.")
    return settings.changed(reward=specs, standardise=settings.standardise or job["settings"]["standardise"])


def check_training(
    settings: TrainSettings, terms: Sequence[Term], labels: Sequence[str], named: Sequence[str] = ()
) -> None:
    """All that can be known without the model. `named` are the settings that the user gave."""
    if not any(term.weight for term in terms):
        raise RejoinderError(
            "Give at least one --reward NAME=WEIGHT with a weight other than 0; "
            "`rejoinder rewards` lists them."
        )
    settings.refuse_idle(named, **facts_of(terms, labels))
    script_of(settings.acts, labels)


def facts_of(terms: Sequence[Term], labels: Sequence[str]) -> dict[str, bool]:
    return {
        "adversarial": any(isinstance(term.reward, Adversary) for term in terms),
        "labelled": bool(labels),
    }


def _check_inputs(
    start: Model, out: Path, settings: TrainSettings, pool: Sequence[Speaker], source: ModelCorpus
) -> None:
    for used in (start, *pool):
        if isinstance(used, Model) and used.directory.resolve() == out.resolve():
            raise RejoinderError(f"--out must differ from {used.directory}, which this training reads.")
    refuse_inside(out, [source.path])
    if pool and not settings.takes_turns:
        raise RejoinderError("A partner needs the dialogue environment, or a task.")
    if min(settings.prompts, settings.discriminator_batch) < ranks.count():
        raise RejoinderError(
            f"--prompts and --discriminator-batch must be at least the {ranks.count()} processes."
        )


def _held_out(source: ModelCorpus) -> Batch:
    validation, turns = source.data.held_out
    return validation.batch(validation.at_most(turns, min(REFERENCES, 2 * source.model.policy.batch_rows)))


def _split(openers: Openers, model: Model) -> tuple[Openers, Batch]:
    """Those to train on and the rest. The starting model's replies to these stand in for real ones."""
    random, turns = random_for("held-out openers"), openers.turns
    order = torch.from_numpy(random.permutation(len(turns)))
    kept = len(turns) // HELD_OUT_OPENERS if len(turns) >= 5 * HELD_OUT_OPENERS else 0
    context = (
        Openers(turns[order[: kept or None]], openers.labels)
        .draw(min(PROMPTS, model.policy.batch_rows), random)
        .context
    )
    return Openers(turns[order[kept:]], openers.labels), Batch(
        context, generate(model.policy, context, SAMPLE, random)
    )


def _healthy(model: Model, settings: TrainSettings) -> Model:
    collapse, kept = model.card.collapse, model.card.steps_kept
    if collapse and settings.on_collapse == "stop":
        raise Collapsed(
            f"The policy collapsed: {collapse}. {model.directory} holds the best healthy checkpoint, "
            + (f"from step {kept}." if kept else "which is the starting model.")
            + " `rejoinder audit` shows what the mixture pays for; "
            "a higher --kl or --supervised holds the policy back."
        )
    if collapse:
        log.warning("%s has collapsed: %s.", model.directory, collapse)
    return model
