"""The `sweep` job: one model, tuned on every mixture of the given weights, and ranked on validation.

The folder holds a copy of the starting model, the helper models that all trials share, and a model for each
trial. So it is complete in itself, and the original model is only read.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rejoinder.errors import RejoinderError
from rejoinder.evaluation.judges import Judges
from rejoinder.evaluation.ranking import measuring, objectives, ranked
from rejoinder.jobs.environments import open_partner, script_of
from rejoinder.jobs.sweep_grid import Axis, points, read_axes, train_command
from rejoinder.jobs.sweep_trial import START, Trial
from rejoinder.jobs.sweep_workers import run_trials, seats
from rejoinder.reports.contents import SWEEP
from rejoinder.reports.page import REPORT, write_report
from rejoinder.runtime.files import copy_folder, remove, write_json
from rejoinder.runtime.plugins import source_digest
from rejoinder.runtime.terminal import log
from rejoinder.runtime.workspace import locked, workspace
from rejoinder.settings.corpus import CorpusSettings
from rejoinder.settings.evaluate import EvaluateSettings
from rejoinder.settings.sweep import SweepSettings
from rejoinder.settings.train import TrainSettings
from rejoinder.storage.helper_cache import RUN, HelperCache, copy_helper
from rejoinder.storage.model import CARD, WEIGHTS, Model, load_model
from rejoinder.storage.workshop import Workshop


def sweep(
    model: Model | str | Path,
    out: str | Path,
    training: TrainSettings,
    settings: SweepSettings | None = None,
    *,
    corpus: str | Path | None = None,
    reading: CorpusSettings | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the ranking, which is also left in `out`/sweep.json. Repeat the call to resume or extend it.

    A term of `training.reward` may list several weights, as in "length=0,0.5,1". The result's "chosen" is
    None if every mixture had a trial that failed or collapsed.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise RejoinderError("A sweep starts its own processes; run it without torchrun, and set --jobs.")
    out, training, settings = Path(out), training.changed(), (settings or SweepSettings()).changed()
    source = load_model(model.directory if isinstance(model, Model) else model, device)
    if source.directory.resolve().is_relative_to(out.resolve()):
        raise RejoinderError(f"--out must not hold {source.directory}, which this sweep reads.")
    axes, corpus = read_axes(training.reward), None if corpus is None else str(corpus)
    grid, seeds = points(axes), list(dict.fromkeys(settings.seeds or [training.seed]))
    keys = objectives(settings.rank_by, training.env, bool(source.labels))
    workshop = Workshop(source, corpus, reading)
    workshop.check(axis.term for axis in axes)
    workshop.data.split("validation")
    script_of(training.acts, source.labels)
    job = _job(workshop, axes, training)
    _claim(out, job, source, overwrite)
    with locked(out):
        start = Trial(str(out / START), None, measuring(keys, settings), corpus, reading)
        _share_helpers(out, workshop, axes, start.measuring)
        start.run(device)
        shown = list(dict.fromkeys([*keys, "perplexity"]))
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
            command = train_command(str(source.directory), corpus, repeated, reading or CorpusSettings())
            chosen = {"reward": best["reward"], "model": best["trials"][0]["name"], "command": command}
        results: dict[str, Any] = {
            "corpus": workshop.origin.name,
            "split": start.measuring.split,
            "seeds": seeds,
        }
        results |= {"rank_by": keys, "start": first["figures"], "mixtures": mixtures, "chosen": chosen}
        write_json(out / SWEEP, results | {"job": job})
        write_report([out], out / REPORT, overwrite=True)
    return results | {"directory": str(out)}


def _job(workshop: Workshop, axes: Sequence[Axis], training: TrainSettings) -> dict[str, Any]:
    """What all the trials share. More weights or seeds leave it the same, and so extend the sweep."""
    partner = open_partner(training.partner, workshop.device) if training.partner else None
    terms = {
        axis.term.name: {
            "term": axis.written,
            "weight": axis.weights[0] if len(axis.weights) == 1 else "swept",
            "source": axis.term.source,
        }
        for axis in axes
    }
    job = {
        "command": "sweep",
        "corpus": workshop.origin.fingerprint,
        "model": workshop.model.card.files[WEIGHTS],
        "partner": partner.card.files[WEIGHTS] if isinstance(partner, Model) else source_digest(partner),
        "order": list(terms),
        "terms": terms,
        "settings": asdict(replace(training, reward=(), seed=0)),
    }
    return json.loads(json.dumps(job))


def _claim(out: Path, job: dict[str, Any], source: Model, overwrite: bool) -> None:
    with workspace(out, SWEEP, job, overwrite, reuse=True) as fresh:
        if fresh:
            for path in [out / START, out / REPORT, out / "logs", *out.glob("*seed=[0-9]*")]:
                remove(path)
            copy_folder(source.directory, [*source.card.files, CARD], out / START)
            write_json(out / RUN, {"recipe": "sweep"})
            write_json(out / SWEEP, {"job": job})


def _share_helpers(out: Path, workshop: Workshop, axes: Sequence[Axis], measures: EvaluateSettings) -> None:
    """Trains each helper and judge once, on all the cores, unless the starting model has it already."""
    model, homes = workshop.model, [out / START, workshop.model.directory]
    workshop.shelf = HelperCache(homes)
    workshop.mixture(axis.term for axis in axes)
    label_set = model.card.label_set if model.labels else None
    judges = Judges(workshop.data.corpus, label_set, homes, workshop.device)
    if measures.measure != "perplexity":
        _ = judges.ranker
    if measures.measure in ("all", "replies") and model.labels and judges.labels:
        _ = judges.judge
    for path in workshop.shelf.used | judges.shelf.used:
        copy_helper(path, out)


def _record(trial: Trial, keys: Sequence[str], failures: dict[str, str]) -> dict[str, Any]:
    outcome = trial.outcome() or {"status": "failed", "cause": failures[trial.folder]}
    if "figures" in outcome:
        outcome["figures"] = {key: outcome["figures"].get(key) for key in keys}
        if missing := [key for key, value in outcome["figures"].items() if value is None]:
            outcome = {"status": "failed", "cause": f"The validation split gives no {missing[0]}."}
    return {"name": trial.directory.name, **outcome}
