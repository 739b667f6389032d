"""The `sweep` job: one model, tuned on every mixture of the given weights, and ranked on validation.

The folder holds a copy of the starting model, the helper models that all trials share, and a model for each
trial. So it is complete in itself, and the original model is only read.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rejoinder.errors import RejoinderError
from rejoinder.evaluation.judges import Judges
from rejoinder.evaluation.ranking import has_a_winner, measuring, objectives, ranked
from rejoinder.experiments.report import REPORT, write_report
from rejoinder.experiments.sweep_grid import Axis, points, read_axes, train_command
from rejoinder.experiments.sweep_trial import EVALUATION, START, Trial
from rejoinder.experiments.sweep_workers import log_of, run_trials, seats
from rejoinder.jobs.games import open_task
from rejoinder.jobs.partners import open_partner, pool_fingerprint
from rejoinder.jobs.train import check_training
from rejoinder.reports.dashboard import PROJECTOR_FILES, remove_summaries
from rejoinder.rewards.catalogue import parse_terms
from rejoinder.runtime.arguments import checks_arguments
from rejoinder.runtime.files import read_record, remove, write_json, write_together
from rejoinder.runtime.outputs import CARD, JOB, RUN, SWEEP, event_files, purpose, refuse_inside
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import CHECKPOINT, LOCK, locked, workspace
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.sweep import SweepSettings
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.helper_cache import HelperCache, copy_helper
from rejoinder.storage.mixtures import build_mixture, check_terms
from rejoinder.storage.model import FILES, WEIGHTS, Model, ModelSource, open_model, read_card, save_model
from rejoinder.storage.provenance import ModelCorpus, Reading, trained_on


@checks_arguments
def sweep(
    model: ModelSource,
    out: str | Path,
    training: TrainSettings,
    settings: SweepSettings | None = None,
    *,
    corpus: str | Path | None = None,
    reading: Reading = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the ranking, which is also left in `out`/sweep.json. Repeat the call to resume or extend it.

    A term of `training.reward` may list several weights, as in "length=0,0.5,1". The result's "chosen" is
    None if every mixture had a trial that failed or collapsed.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RejoinderError("A sweep starts its own processes; run it without torchrun, and set --jobs.")
    out, training, settings = (
        Path(out).expanduser(),
        training.changed(),
        (settings or SweepSettings()).changed(),
    )
    model, corpus = open_model(model, device), None if corpus is None else str(corpus)
    if model.directory.resolve().is_relative_to(out.resolve()):
        raise RejoinderError(f"--out must not hold {model.directory}, which this sweep reads.")
    if model.policy_class:
        raise RejoinderError(
            "A sweep's trials are processes of their own, and cannot load your policy's class."
        )
    source = ModelCorpus(model, corpus, reading, None if training.task else training.role)
    task = open_task(training.task, source) if training.task else None
    if task and not any(re.match(r"\s*outcome\s*(=|$)", spec) for spec in training.reward):
        training = training.changed(reward=("outcome", *training.reward))
    axes = read_axes(training.reward)
    grid, seeds = points(axes), list(dict.fromkeys(settings.seeds or [training.seed]))
    keys = objectives(
        settings.rank_by, training.env, bool(model.labels), task.role(training.role) if task else None
    )
    check_training(training, [replace(axis.term, weight=1.0) for axis in axes], model.labels)
    check_terms([axis.term for axis in axes], source, bool(task))
    refuse_inside(out, [source.path])
    if source.is_named or not task:
        source.data.split("validation")
    job = _job(source, axes, training) | ({"task": task.fingerprint} if task else {})
    _claim(out, job, source.model, overwrite)
    with locked(out):
        measures = measuring(keys, settings, training)
        sources = [term.source for term in parse_terms(measures.reward)]
        start = Trial(str(out / START), None, measures, corpus, source.overrides, sources)
        _share_helpers(out, source, axes, start.measuring)
        start.run(device)
        shown = list(dict.fromkeys([*keys, *["perplexity"] * source.is_named]))
        first = _record(start, shown, {})
        if first["status"] != "finished":
            raise RejoinderError(f"{first['cause']} Choose other figures with --rank-by.")
        trials = {
            (point.reward, seed): replace(
                start,
                folder=str(out / point.trial(seed)),
                training=training.changed(reward=point.reward, seed=seed),
            )
            for seed in seeds
            for point in grid
        }
        devices = seats(device, settings.jobs)[: len(trials)]
        log.info("%d mixtures, %d trials, %d at a time.", len(grid), len(trials), len(devices))
        failures = run_trials(list(trials.values()), devices)
        mixtures: list[dict[str, Any]] = [
            {
                "weights": point.varied,
                "reward": list(point.reward),
                "trials": [_record(trials[point.reward, seed], shown, failures) for seed in seeds],
            }
            for point in grid
        ]
        mixtures, chosen = ranked(mixtures, keys), None
        if (best := mixtures[0])["front"]:
            repeated = training.changed(reward=best["reward"], seed=seeds[0])
            command = train_command(str(model.directory), corpus, repeated, source.overrides)
            chosen = {"reward": best["reward"], "model": best["trials"][0]["name"], "command": command}
        results: dict[str, Any] = {
            "corpus": source.origin.name,
            "split": start.measuring.split,
            "seeds": seeds,
        }
        results |= {"rank_by": keys, "start": first["figures"], "mixtures": mixtures, "chosen": chosen}
        marked = {
            key for mixture in mixtures for trial in mixture["trials"] for key in trial.get("trained_on", ())
        }
        results |= {"start_intervals": first["intervals"], "trained_on": sorted(marked)}
        results["won"] = has_a_winner(results)
        done = [trial.directory for trial in (start, *trials.values()) if trial.outcome()]
        weights = {folder.name: read_card(folder).files[WEIGHTS] for folder in done}
        write_json(out / SWEEP, results | {"job": job, "weights": weights})
        write_report([out], out / REPORT, overwrite=True)
    return results | {"directory": str(out)}


def _job(source: ModelCorpus, axes: Sequence[Axis], training: TrainSettings) -> dict[str, Any]:
    """What all the trials share. More weights or seeds leave it the same, and so extend the sweep."""
    pool = [open_partner(name, source.model.policy.device) for name in training.partner]
    terms = {
        axis.term.name: {
            "term": axis.written,
            "weight": axis.weights[0] if len(axis.weights) == 1 else "swept",
            "source": axis.term.source,
        }
        for axis in axes
    }
    return {
        "command": "sweep",
        "corpus": source.origin.fingerprint,
        "model": source.model.fingerprint(),
        "partner": pool_fingerprint(pool, training.partner),
        "order": list(terms),
        "terms": terms,
        "settings": replace(training, reward=(), seed=0).record(),
    }


def _claim(out: Path, job: dict[str, Any], model: Model, overwrite: bool) -> None:
    with workspace(out, SWEEP, job, overwrite, reuse=True) as fresh:
        if fresh:
            _remove_trials(out)
            if job["model"] == model.card.files.get(WEIGHTS):
                stored = [name for name in FILES if name in (*model.card.files, CARD)]
                write_together({out / START / name: (model.directory / name).read_bytes() for name in stored})
            else:
                supervised = model.supervised() if model.is_tuned else None
                save_model(replace(model, directory=out / START), trained_on(model), supervised)
            write_json(out / RUN, {"recipe": "sweep"})
            write_json(out / SWEEP, {"job": job})


def _remove_trials(out: Path) -> None:
    """Only the files that an earlier sweep wrote there; whatever the user has added stays."""
    start = read_record(out / START / CARD).get("files", {}).get(WEIGHTS)
    for folder in (
        path for path in out.iterdir() if re.fullmatch(rf"{START}|([\w.-]+=[^,]+,)*seed=\d+", path.name)
    ):
        job = read_record(folder / JOB) or read_record(folder / CARD).get("job")
        if purpose(folder) == CARD and (folder.name == START or not job or job.get("model") == start):
            names = (*FILES, *PROJECTOR_FILES, EVALUATION, JOB, CHECKPOINT, LOCK)
            for path in [*(folder / name for name in names), *event_files(folder), log_of(folder)]:
                remove(path)
            remove_summaries(folder)
            for emptied in (folder / "projector", folder):
                with suppress(OSError):
                    emptied.rmdir()


def _share_helpers(out: Path, source: ModelCorpus, axes: Sequence[Axis], measures: EvaluateSettings) -> None:
    """Trains each helper and judge once, on all the cores, unless the starting model has it already."""
    model, homes = source.model, [out / START, source.model.directory]
    terms = [axis.term for axis in axes if "task" not in axis.term.reward.needs]
    build_mixture([*terms, *parse_terms(measures.reward)], source, cache := HelperCache(homes))
    if not source.is_named:
        return
    judges = Judges(source.corpus, model.card.label_set if model.labels else None, homes, model.policy.device)
    if measures.measure != "perplexity":
        _ = judges.ranker
    if measures.measure in ("all", "replies") and model.labels and judges.labels:
        _ = judges.judge
    for path in cache.used | judges.cache.used:
        copy_helper(path, out)


def _record(trial: Trial, keys: Sequence[str], failures: dict[str, str]) -> dict[str, Any]:
    outcome = trial.outcome() or {"status": "failed", "cause": failures[trial.folder]}
    if "figures" in outcome:
        entry = outcome["figures"]
        outcome["figures"] = {key: entry.get(key) for key in keys}
        outcome["intervals"] = {key: entry["intervals"].get(key) for key in keys}
        outcome["trained_on"] = [key for key in keys if key in entry["trained_on"]]
        if missing := [key for key, value in outcome["figures"].items() if value is None]:
            outcome = {"status": "failed", "cause": f"The validation split gives no {missing[0]}."}
    return {"name": trial.directory.name, **outcome}
